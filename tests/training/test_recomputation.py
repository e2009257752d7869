"""Recomputing less, and compiling, change the work and never the result."""

import json
import os
from collections import Counter

import pytest
import torch
from torch.profiler import profile

from tests.gpu import recipes
from tests.training.ranks import Ranks
from tests.training.support import arguments, assert_same_training, run
from trainer.engine import budget
from trainer.engine.plan import Cluster
from trainer.recipes.ursa.distill.update import Distiller

CHECKPOINTED = {"training.activation_checkpointing": True}
AMPLE = CHECKPOINTED | {"training.memory_budget_gib": 8}
ATTENTION, SILU = "aten::_scaled_dot_product_flash_attention_for_cpu", "aten::silu"


def last_update(folder, changes, monkeypatch):
    """How often it ran each operator's kernel. Kept outputs take a call that does no work."""
    calls, update = Counter(), Distiller.update

    def profiled(distiller, step, prompt_ids):
        if step < 2:
            return update(distiller, step, prompt_ids)
        with torch.compiler.set_stance("fail_on_recompile"), profile() as profiler:
            update(distiller, step, prompt_ids)
        for event in profiler.events():
            if not any(child.name.startswith("PythonDispatch") for child in event.cpu_children):
                calls[event.name] += 1

    monkeypatch.setattr(Distiller, "update", profiled)
    run(folder, changes)
    return calls


@pytest.mark.parametrize(
    ("mode", "spare_blocks", "recomputed", "attention_too"),
    [(True, -9, 2, True), (True, 9, 2, False), ("auto", 0.5, 1, False), ("auto", 9, 0, False)],
)
def test_the_budget_decides(
    mode, spare_blocks, recomputed, attention_too, tmp_path, baseline, command, monkeypatch
):
    def planned(changes):
        given = arguments(tmp_path, changes | {"training.device": "cpu"})
        return json.loads(command("plan", *given, "--gpus=1", "--json"))["total_gib"]

    least, most = planned(AMPLE), planned({})
    gib = max(1e-9, least + spare_blocks * (most - least))
    changes = {"training.activation_checkpointing": mode, "training.memory_budget_gib": gib}
    calls = last_update(tmp_path, changes, monkeypatch)
    assert_same_training(tmp_path, baseline)
    # Of two blocks, in six calls of a network, four of which have a backward pass.
    assert calls[f"{ATTENTION}_backward"] == 2 * 4
    assert calls[SILU] == 2 * 6 + 4 * recomputed
    assert calls[ATTENTION] == 2 * 6 + 4 * recomputed * attention_too


def test_sharded_blocks_keep_their_attention_too(tmp_path, baseline):
    output = Ranks(arguments(tmp_path, AMPLE | {"distill.batch_size_per_gpu": 2}), 2).succeed()
    assert "2 of 2 blocks are recomputed; attention outputs are kept." in output
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize("sharding", ["zero3", "replicated"])
def test_gradients_that_wait_for_the_last_round_train_alike(sharding, tmp_path, baseline):
    rounds = {"distill.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 2}
    changes = AMPLE | rounds | {"parallel.sharding": sharding}
    assert "reduced in the last round only" in Ranks(arguments(tmp_path, changes), 2).succeed()
    assert_same_training(tmp_path, baseline)


def have_gpus_of_two_sizes():
    memory = (8, 1e-6)[int(os.environ["RANK"])]
    budget.cluster_of = lambda world: Cluster(world.size, memory, world.ranks_per_node)


def test_the_smallest_gpu_decides_for_all(tmp_path):
    rounds = {"distill.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 2}
    given = arguments(tmp_path, CHECKPOINTED | rounds | {"training.max_train_steps": 1})
    output = Ranks(given, 2, have_gpus_of_two_sizes).succeed()
    assert "recomputed, with attention. That is planned" in output


@pytest.mark.parametrize(
    ("backend", "changes", "attention_calls"),
    [
        ("aot_eager", CHECKPOINTED, 20),
        ("aot_eager", AMPLE, 12),
        pytest.param("inductor", AMPLE, 12, marks=pytest.mark.slow),
    ],
)
def test_compiled_blocks_match_and_settle(
    backend, changes, attention_calls, tmp_path, baseline, monkeypatch
):
    graphs, compile_with = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda f: compile_with(f, backend=counting, fullgraph=True)
    )
    calls = last_update(tmp_path, changes | {"training.compile": True}, monkeypatch)
    assert graphs
    assert calls[ATTENTION] == attention_calls
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize("recipe", [recipes.tts, recipes.science_lm])
def test_a_budget_does_not_keep_other_blocks_from_compiling(recipe, tmp_path, monkeypatch):
    compile_with = torch.compile

    class Compiled(BaseException):
        """Ends the run."""

    def interrupting(graph, inputs):
        raise Compiled

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f: compile_with(f, backend=interrupting))
    changes = AMPLE | {"training.compile": True, "training.device": "cpu"}
    with pytest.raises(Compiled):
        run(tmp_path / "run", changes, recipe(tmp_path))
    torch.compiler.reset()


def test_a_budget_with_nothing_to_decide_is_warned_of(tmp_path, caplog):
    run(tmp_path, {"training.memory_budget_gib": 8, "training.max_train_steps": 1})
    assert "memory_budget_gib applies only with" in caplog.text

"""The recipe that trains teachers."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

from tests.training.ranks import Ranks
from tests.training.support import DATA, TEACHER, arguments, metrics, run
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import _Backbone

FOX = {"caption": "a fox", "codes": list(range(12)), "shape": [2, 2, 3]}
BOAT = {"caption": "a boat", "codes": list(range(40, 52)), "shape": [2, 2, 3]}


def settings(tmp_path, rows=(FOX, BOAT) * 4):
    pq.write_table(pa.Table.from_pylist(list(rows)), tmp_path / "grids.parquet")
    return {
        "config": DATA / "training/denoise.yaml",
        "denoise.model": TEACHER,
        "denoise.data": tmp_path / "grids.parquet",
        "denoise.from_scratch": False,
        "denoise.batch_size_per_gpu": 4,
        "training.max_train_steps": 3,
        "optimizer.params.eps": 0.001,
        "lr_scheduler.params.warmup_steps": 0,
        "lr_scheduler.params.max_steps": 300,
        "experiment.log_every": 1,
        "experiment.sample_every": 0,
        "experiment.tensorboard": False,
    }


def weights(folder):
    return URSA.from_pretrained(folder / "checkpoints/final").state_dict()


@pytest.mark.parametrize(("dropout", "per_frame"), [(0, True), (1, False)])
def test_the_loss_is_cross_entropy_to_the_clean_codes(dropout, per_frame, tmp_path, monkeypatch):
    inputs, times, forward, corrupt = [], [], _Backbone.forward, MetricPath.corrupt
    monkeypatch.setattr(_Backbone, "forward", lambda *a: inputs.append(a[1:3]) or forward(*a))
    monkeypatch.setattr(MetricPath, "corrupt", lambda *a: times.append(a[2]) or corrupt(*a))
    changes = {"denoise.prompt_dropout": dropout, "denoise.time_per_frame": per_frame}
    run(tmp_path / "run", changes, settings(tmp_path, [FOX]))
    prompt_ids, noisy = inputs[0]
    assert prompt_ids.tolist() == [[25, 25, 25] if dropout else [25, 7, 11]] * 4
    assert len(set(times[0].ravel())) == (8 if per_frame else 4)
    logits = URSA.from_pretrained(TEACHER).visual_logits(prompt_ids, noisy)
    wanted = F.cross_entropy(logits.flatten(0, 1), torch.tensor(FOX["codes"] * 4))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_a_model_learns_its_grids_from_scratch(tmp_path):
    changes = {"denoise.from_scratch": True, "training.max_train_steps": 300}
    changes |= {"optimizer.params.lr": 0.01, "optimizer.params.eps": 1e-8}
    run(tmp_path / "run", changes | {"experiment.sample_every": 300}, settings(tmp_path))
    network = URSA.from_pretrained(tmp_path / "run/checkpoints/final")
    noise = torch.randint(64, (2, 2, 2, 3), generator=torch.Generator().manual_seed(0))
    predicted = network.visual_logits(torch.tensor([[25, 7, 11], [25, 7, 12]]), noise).argmax(-1)
    assert (predicted == torch.tensor([FOX["codes"], BOAT["codes"]])).float().mean() > 0.9
    assert (tmp_path / "run/samples/step-000300.png").exists()


def test_two_ranks_and_a_resume_match_one_process(tmp_path):
    base = settings(tmp_path) | {"denoise.from_scratch": True}
    run(tmp_path / "one", base=base)
    halved = {"denoise.batch_size_per_gpu": 2}
    Ranks(arguments(tmp_path / "two", halved | {"training.max_train_steps": 2}, base), 2).succeed()
    run(tmp_path / "two", halved | {"training.gradient_accumulation_steps": 2}, base)
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"codes": [64] * 12}, "code 64 is outside the model's 0 to 63"),
        ({"codes": [1] * 11}, r"11 codes do not fill the shape \[2, 2, 3\]"),
        ({"shape": [12]}, "`shape` must be"),
        ({"shape": [4, 3]}, "Mixed shapes need"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(UserError, match=rf"grids\.parquet.*row \d.*{message}"):
        run(tmp_path / "run", base=settings(tmp_path, [FOX, FOX | row]))


def test_adapters_change_only_the_layers_and_are_merged(tmp_path, monkeypatch):
    inputs, forward = [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: inputs.append(a[1:3]) or forward(*a))
    base = settings(tmp_path, [FOX]) | {"denoise.lora_rank": 4, "denoise.lora_alpha": 12}
    run(tmp_path / "two", {"training.max_train_steps": 2}, base)
    run(tmp_path / "three", base=base)
    # The third loss was that of the adapted network after two updates.
    merged = URSA.from_pretrained(tmp_path / "two/checkpoints/final")
    logits = merged.visual_logits(*inputs[-1]).flatten(0, 1)
    wanted = F.cross_entropy(logits, torch.tensor(FOX["codes"] * 4)).item()
    assert metrics(tmp_path / "three")[2]["loss"] == pytest.approx(wanted, rel=1e-5)
    for name, before in URSA.from_pretrained(TEACHER).state_dict().items():
        assert torch.equal(before, merged.state_dict()[name]) != ("_proj" in name)


def test_muon_orthogonalises_the_layers_steps_and_resumes_on_other_ranks(tmp_path):
    base = settings(tmp_path) | {"optimizer.target": "torch.optim.Muon"}
    base |= {"optimizer.params.weight_decay": 0}
    run(tmp_path / "one", {"training.max_train_steps": 1}, base)
    name, start = "model.layers.0.mlp.up_proj.weight", URSA.from_pretrained(TEACHER).state_dict()
    singular = torch.linalg.svdvals(weights(tmp_path / "one")[name] - start[name])
    assert singular.median() > 0.5 * singular.max()

    run(tmp_path / "one", base=base)
    halved = {"denoise.batch_size_per_gpu": 2, "training.max_train_steps": 2}
    Ranks(arguments(tmp_path / "two", halved, base), 2).succeed()
    run(tmp_path / "two", base=base)
    for name, wanted in weights(tmp_path / "one").items():
        # Muon works in bf16.
        difference = weights(tmp_path / "two")[name] - wanted
        assert difference.norm() < 0.1 * (wanted - start[name]).norm()

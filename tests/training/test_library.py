"""A transformers model on the engine, against the same model as transformers loads it."""

import copy
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
from peft import inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaPreTrainedModel,
    PreTrainedModel,
)

from tests.training.ranks import Ranks
from trainer.compute.placement import Placement
from trainer.compute.recomputation import Recomputation
from trainer.compute.world import World
from trainer.config.settings import ParallelSettings, PeftSettings, TrainingSettings
from trainer.errors import UserError
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights
from trainer.models.library import LibraryNetwork, blueprint
from trainer.models.lora.library import add_lora, lora_config, with_fresh_adapter, without_adapter

IDS = torch.arange(12).view(2, 6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=15,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        tie_word_embeddings=True,
    )
    folder = tmp_path_factory.mktemp("llama")
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size=2000)
    return folder


def place(folder, lora=None, precision="no", kind=AutoModelForCausalLM, **changes):
    config = AutoConfig.from_pretrained(folder, use_cache=False, **changes)
    network = LibraryNetwork(blueprint(lambda: kind.from_config(config)))
    read = network.reader(StoredWeights(folder, TRANSFORMERS_FILE))
    if lora:
        add_lora(network, lora)
        read = with_fresh_adapter(network, read, seed=0)
    training = TrainingSettings(max_train_steps=1, mixed_precision=precision)
    world = World.from_environment("cpu")
    return Placement(
        world, ParallelSettings(sharding="zero3"), training, Recomputation.plain(training)
    ).place(network, read)


def loss_of(model):
    logits = F.linear(model.model(IDS).last_hidden_state, model.lm_head.weight)
    return F.cross_entropy(logits.flatten(0, 1), IDS.flatten())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(network, reference):
    loss_of(reference).backward()
    wanted = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    torch.testing.assert_close({n: whole(p.grad) for n, p in network.trained().items()}, wanted)


def check_tied_model(folder):
    network = place(folder)
    assert len(network.blocks()) == 2
    network(loss_of).backward()
    assert_same_gradients(network, AutoModelForCausalLM.from_pretrained(folder))


def check_reference_pass_inside_a_live_graph(folder):
    lora = lora_config(PeftSettings(lora_rank=2), ["q_proj", "down_proj"])
    network, reference = place(folder, lora), AutoModelForCausalLM.from_pretrained(folder)
    before = loss_of(reference)
    inject_adapter_in_model(copy.deepcopy(lora), reference)
    with torch.no_grad():
        for name, weight in network.trained().items():
            reference.get_parameter(name).copy_(whole(weight.add_(0.3)))
    loss = network(loss_of)
    with without_adapter(network):
        torch.testing.assert_close(network(loss_of), before)
    assert not torch.isclose(loss, before)
    loss.backward()
    assert_same_gradients(network, reference)


CHECKS = [check_tied_model, check_reference_pass_inside_a_live_graph]


@pytest.mark.parametrize("check", CHECKS)
def test_one_rank(folder, check):
    check(folder)


def run_checks(folder):
    with World.from_environment("cpu").connected(timedelta(minutes=1)):
        for check in CHECKS:
            check(folder)
    sys.exit(0)


def test_two_ranks(folder):
    Ranks([], 2, prepare=partial(run_checks, folder)).succeed()


def test_an_adapter_stays_in_fp32_and_starts_without_effect(folder):
    network = place(folder, lora_config(PeftSettings(lora_rank=2), "all-linear"), "bf16")
    types = {(p.requires_grad, p.dtype) for p in network.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    loss = network(loss_of)
    with without_adapter(network):
        assert network(loss_of) == loss


def test_the_reference_rests_on_no_private_name_of_peft(folder, monkeypatch):
    def enable_adapters(layer, enabled):
        layer.renamed = not enabled

    monkeypatch.setattr(LoraLayer, "enable_adapters", enable_adapters)
    is_disabled = property(lambda layer: getattr(layer, "renamed", False))
    monkeypatch.setattr(LoraLayer, "disable_adapters", is_disabled)
    check_reference_pass_inside_a_live_graph(folder)


def test_a_private_name_that_is_gone_is_no_silent_default(folder, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for owner in (model.model, LlamaPreTrainedModel, PreTrainedModel):
        monkeypatch.delattr(owner, "_no_split_modules")
    with pytest.raises(AttributeError, match="_no_split_modules"):
        LibraryNetwork(model)


def test_a_backbone_loads_from_files_that_were_saved_with_a_head(folder):
    hidden = place(folder, kind=AutoModel)(lambda model: model(IDS)[0])
    torch.testing.assert_close(hidden, AutoModel.from_pretrained(folder)(IDS)[0])


def test_mismatches_are_named(folder, said):
    with pytest.raises(UserError, match=r"layers\.2\..* is absent in the weights"):
        place(folder, num_hidden_layers=3)
    with pytest.raises(UserError, match="'q_prj' names no module"):
        place(folder, lora_config(PeftSettings(lora_rank=2), ["k_proj", "q_prj"]))
    place(folder, num_hidden_layers=1)
    assert "no place for 9 of the stored tensors" in said()

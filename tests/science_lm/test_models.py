"""Many architectures, against transformers' own forward pass on one document at a time."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.science_lm.support import END, Bench, own_loss, write_model
from trainer.errors import UserError
from trainer.models.causal_lm.origin import FreshWeights, Origin, TextTokenizer
from trainer.models.causal_lm.probe import LogitRule
from trainer.models.library import LibraryNetwork
from trainer.models.lora.library import merged_state

TEXTS = ["Energy is $E=mc^2$ [1].", "Short.", "A longer one, of 42 µm and more words.", "x"]
GEMMA = {"head_dim": 16, "sliding_window": 4, "final_logit_softcapping": 2.0}
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "qwen3": ({"head_dim": 16}, LogitRule(), True),
    "gpt2": ({}, LogitRule(), True),
    "gemma2": (GEMMA | {"attn_logit_softcapping": 0.5}, LogitRule(softcap=2.0), True),
    "phi": ({}, LogitRule(), True),  # Its head has a bias.
    "cohere": ({"logit_scale": 0.25}, LogitRule(scale=0.25), True),
    "granite": ({"logits_scaling": 8.0}, LogitRule(scale=0.125), True),
    "mixtral": (EXPERTS, LogitRule(), True),  # Its files hold each expert apart.
    "biogpt": ({}, LogitRule(), True),  # It does not list its blocks.
    "gpt_neox": ({}, LogitRule(), True),
    "bloom": ({}, LogitRule(), False),  # It takes no positions.
    "opt": ({"ffn_dim": 64, "word_embed_proj_dim": 16}, LogitRule(), True),
    "mamba": ({"state_size": 4}, LogitRule(), False),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_gradients_and_export_are_transformers_own(kind, tmp_path):
    options, rule, packs = ARCHITECTURES[kind]
    model = write_model(tmp_path / "model", kind, **options)
    bench = Bench(tmp_path / "model")
    assert (bench.behaviour.logits, bench.behaviour.packs) == (rule, packs)
    assert len(bench.network.blocks()) == 2
    documents = [bench.document(text) for text in TEXTS]
    ours, theirs = bench.terms(documents[:3], documents[3:])["lm_loss"], own_loss(model, documents)
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    gradients = [
        {name: weight.grad for name, weight in network.named_parameters()}
        for network in (bench.network.model, model)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)

    Origin(tmp_path / "model").write(tmp_path / "export", merged_state(bench.network))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    write_model(tmp_path, "bert")
    with pytest.raises(UserError, match="is not causal"):
        Bench(tmp_path)


def test_logits_that_the_fused_loss_would_get_wrong_are_refused(llama, monkeypatch):
    forward = LlamaForCausalLM.forward

    def clamped(self, **inputs):
        outputs = forward(self, **inputs)
        outputs.logits = outputs.logits.clamp(max=20)
        return outputs

    monkeypatch.setattr(LlamaForCausalLM, "forward", clamped)
    with pytest.raises(UserError, match="does more to its logits"):
        Bench(llama)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "describes no causal language model"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "describes no causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised already"),
        ({"intermediate_size": 48}, r"gate_proj.weight is \[64, 32\] in the weights"),
    ],
)
def test_unusable_models_are_named(llama, tmp_path, change, message):
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Bench(config.parent)


def test_a_folder_without_a_tokenizer_is_refused(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="has no tokenizer"):
        Bench(tmp_path / "model")


def test_a_special_token_in_a_record_is_text(llama):
    tokenizer = Origin(llama).tokenizer
    ids, _ = tokenizer.document(f"a{END}b")
    assert list(ids).index(tokenizer.end) == len(ids) - 1 == len(END) + 2
    assert tokenizer.lengths([f"a{END}b"]) == [len(ids)]


def test_a_tokenizer_that_merges_and_opens_with_a_token(tmp_path):
    texts = ["Let µ = 1024 be so.", "So be it, so be it. " * 300, "<s> 7"]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(texts[:2], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    library = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    library.save_pretrained(tmp_path)
    ours = TextTokenizer(tmp_path)
    wanted = library(texts, split_special_tokens=True).input_ids
    assert [ours.document(text)[0].tolist() for text in texts] == wanted
    assert ours.lengths(texts) == list(map(len, wanted))
    words = [texts[0][start:end] for start, end in ours.document(texts[0])[1]]
    assert words == ["", "Let", " µ", " =", " 1024", " be", " so.", ""]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral"])
def test_a_random_start_has_the_models_own_statistics_in_any_order(kind, tmp_path):
    model = write_model(tmp_path, kind, **ARCHITECTURES[kind][0])
    first, second, other = (FreshWeights(Origin(tmp_path).outline(), seed) for seed in (1, 1, 2))
    weights = dict(LibraryNetwork(model).named_parameters())
    drawn = {name: first.read(name, slice(None)) for name in weights}
    for name, weight in reversed(weights.items()):
        assert torch.equal(second.read(name, slice(1, 3)), drawn[name][1:3])
        if weight.std() == 0:
            assert torch.equal(drawn[name], weight)
        else:
            assert drawn[name].std().item() == pytest.approx(weight.std().item(), rel=0.2)
            assert not torch.equal(other.read(name, slice(None)), drawn[name])

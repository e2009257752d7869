"""`sample` above temperature 0."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.training.shared_sampling import assert_ranks_share_sampling

WARM = ["sampler.max_new_tokens=8", "sampler.temperature=1.5", "sampler.top_p=0.8"]


def test_ranks_share_the_samples_and_the_first_is_transformers_own(baseline, tmp_path):
    assert_ranks_share_sampling(tmp_path, ".json", baseline, *WARM, "--seed=3")
    final = baseline / "checkpoints/final"
    model, tokenizer = (c.from_pretrained(final) for c in (AutoModelForCausalLM, AutoTokenizer))
    ids = tokenizer("owl", return_tensors="pt").input_ids
    torch.manual_seed(3)
    made = model.generate(
        ids, max_new_tokens=8, do_sample=True, temperature=1.5, top_p=0.8, top_k=0
    )
    wanted = tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)
    assert json.loads((tmp_path / "1/0000.json").read_text())["text"] == wanted

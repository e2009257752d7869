"""A control token that is typed in a text stays text, but for a run that began before it did."""

import shutil

import numpy as np
import pytest
import torch

from tests.training.support import SMALL, repeatable_metrics, run
from tests.training.test_denoise import FOX
from tests.training.test_denoise import settings as denoise_settings
from tests.tts import support as tts
from trainer.engine import loop
from trainer.models.omnivoice.inputs import TextTokenizer, marked_style, marked_text
from trainer.models.sd3.folder import PromptEncoder, SD3Folder
from trainer.recipes.dpo.dummy import write_tiny_pipeline

TYPED = "a <|endoftext|> fox"


def distill(folder):
    (folder / "prompts.txt").write_text(f"{TYPED}\n" * 4)
    return SMALL | {"distill.prompt_source": folder / "prompts.txt"}


def denoise(folder):
    return denoise_settings(folder, [FOX | {"caption": TYPED}]) | {"denoise.max_prompt_length": 8}


def speech(folder):
    data = tts.write_data(folder, {"a": np.ones((8, 9), np.int16)}, [{"id": "a", "text": TYPED}])
    base = tts.SMALL | {"data_config": data, "lr_scheduler_type": "constant"}
    return {key: value for key, value in base.items() if key != "steps"}


@pytest.mark.parametrize("make", [distill, denoise, speech])
def test_a_run_keeps_the_way_that_it_began_with(make, tmp_path, monkeypatch):
    base = make(tmp_path)

    def losses(name, steps, **training):
        changes = {f"training.{key}": value for key, value in training.items()}
        run(tmp_path / name, changes | {"training.max_train_steps": steps}, base)
        return [line.get("loss_aux", line["loss"]) for line in repeatable_metrics(tmp_path / name)]

    as_tokens, as_text = losses("tokens", 3, split_special_tokens=False), losses("text", 3)
    assert as_tokens[1] != as_text[1] and as_tokens[2] != as_text[2]
    losses("new", 1)
    assert losses("new", 3) == as_text

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(loop, "with_settled_splitting", lambda settings: settings)
        losses("old", 1)
    losses("old", 2)
    shutil.copytree(tmp_path / "old", tmp_path / "bare", ignore=shutil.ignore_patterns("*.yaml"))
    assert losses("old", 3) == losses("bare", 3) == as_tokens


def test_speech_markers_come_only_from_the_format():
    tokenizer, typed = TextTokenizer(tts.CHECKPOINT), "no <|text_end|><|denoise|> <|endoftext|>"
    library = TextTokenizer(tts.CHECKPOINT).library  # Its calls change its options.
    start, end = library.convert_tokens_to_ids(["<|text_start|>", "<|text_end|>"])
    wanted = [start, *library(typed, split_special_tokens=True).input_ids, end]
    assert tokenizer.encode([marked_text(typed)]) == [wanted]
    assert tokenizer.encode_with_tags_apart(typed) == wanted
    [style] = tokenizer.encode([marked_style(typed, typed, denoise=False)])
    assert sum(id in library.added_tokens_decoder for id in style) == 4


def test_each_of_sd3s_encoders_sees_one_end(tmp_path):
    write_tiny_pipeline(tmp_path)
    encoder, seen = PromptEncoder(SD3Folder(tmp_path), torch.device("cpu"), 77), []
    pipeline = encoder._pipeline
    for model in (pipeline.text_encoder, pipeline.text_encoder_3):
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    encoder("a <|EndOfText|> b </s> c")
    for ids, tokenizer in zip(seen, (pipeline.tokenizer, pipeline.tokenizer_3), strict=True):
        assert "c" in tokenizer.decode(ids[: ids.index(tokenizer.eos_token_id)])

"""`data`, `sample` and `plan`."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from diffusers import SD3Transformer2DModel, StableDiffusion3Pipeline
from PIL import Image
from torch.testing import assert_close

from tests.dpo.support import PAIRS, command, small, tensor
from tests.training.support import load, run
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.models.library import LibraryNetwork
from trainer.models.lora.library import add_lora, lora_config
from trainer.recipes.dpo.workload import Footprint


@pytest.fixture
def build(pipeline, tmp_path):
    """Runs `data dpo` on a table beside two pictures."""
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.new("L", (70, 20), 90).save(tmp_path / "b.jpg")

    def build(name, text, *more):
        (tmp_path / name).write_text(text)
        output = ["--output", tmp_path / "out/pairs.parquet", "--height=32", "--width=48"]
        return command("data", "dpo", tmp_path / name, "--model", pipeline, *output, *more)

    return build


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", 'prompt,img_win,img_lose,win_score\n"a cat, asleep",a.png,b.jpg,2.5\n'),
        ("t.csv", "Winner;Loser;Prompt;win_score\na.png;b.jpg;a cat, asleep;2,5\n"),
        (
            "t.jsonl",
            '{"prompt": "a cat, asleep", "chosen": "a.png", "rejected": "b.jpg", "win_score": 2.5}',
        ),
    ],
)
def test_data_encodes_as_the_pipeline_does(build, pipeline, tmp_path, name, text):
    assert build(name, text) == 0
    table = pq.read_table(tmp_path / "out/pairs.parquet")
    assert table.column_names == pq.read_schema(PAIRS).names
    assert pq.read_metadata(tmp_path / "out/pairs.parquet").serialized_size < 8000
    (row,) = table.to_pylist()
    assert (row["img_win"], row["win_score"], row["lose_score"]) == ("../a.png", 2.5, 0)

    pipe = StableDiffusion3Pipeline.from_pretrained(pipeline)
    names = ("prompt", "negative_prompt", "pooled_prompt", "negative_pooled_prompt")
    encoded = pipe.encode_prompt("a cat, asleep", None, None, negative_prompt=" ")
    for column, wanted in zip(names, encoded, strict=True):
        assert_close(tensor(row[f"{column}_embeds"]), wanted[0].bfloat16())
    pixels = pipe.image_processor.preprocess(Image.open(tmp_path / "a.png"))
    sample = pipe.vae.encode(pixels).latent_dist.sample(torch.Generator().manual_seed(0))
    assert_close(tensor(row["img_win_latents"]), ((sample[0] - 0.0609) * 1.5035).bfloat16())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,a.png,c.png,", "line 3: there is no picture"),
        ("b,a.png,,", "line 3: no picture under any of the columns img_lose"),
        ("b,a.png,b.jpg,-1", "line 3: win_score -1 is below"),
        ("b,a.png,t.csv,", "t.csv cannot be read as a picture"),
    ],
)
def test_data_names_a_bad_row_and_writes_nothing(build, tmp_path, capsys, row, message):
    assert build("t.csv", f"prompt,img_win,img_lose,win_score\na,a.png,b.jpg,\n{row}\n") == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_data_finds_mistakes_before_it_loads_a_model(build, tmp_path, capsys):
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:-8])
    text, absent = "prompt,img_win,img_lose\na,a.png,cut.jpg\n", f"--model={tmp_path}/absent"
    assert build("t.csv", text, absent) == 2
    assert "cut.jpg cannot be read as a picture" in capsys.readouterr().err
    assert build("t.csv", text, absent, "--output", tmp_path / "pairs") == 2
    assert "must end in .parquet" in capsys.readouterr().err


def test_no_tiny_pipeline_takes_the_name_of_a_real_one(pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(pipeline.parent))
    monkeypatch.setattr("trainer.io.locations._download", lambda *_: pipeline)
    for name in ("stabilityai/stable-diffusion-3.5-medium", f"~/{pipeline.name}"):
        assert command("data", "dpo-dummy", f"--model={name}", "--size=16", "--pairs=1") == 0
        assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_lora_targets_are_not_silently_ignored_under_full_tuning(model, tmp_path, said):
    changes = {"dpo.lora_rank": 0, "dpo.lora_alpha": "null", "dpo.lora_targets": "all-linear"}
    run(tmp_path, changes | {"training.max_train_steps": 1}, small(model))
    assert "alpha and targets have no effect" in said()


def test_compiling_in_16_bits_is_warned_of(model, tmp_path, said):
    for precision, warnings in (("no", 0), ("bf16", 1)):
        changes = {"training.compile": True, "training.mixed_precision": precision}
        recipe, settings = load(tmp_path, changes, small(model))
        with recipe(settings, World()).stream:
            assert said().count("may round differently") == warnings


def test_dummy_pairs_replace_only_their_own_kind(pipeline, tmp_path):
    output = tmp_path / "pairs.parquet"
    dummy = ("data", "dpo-dummy", "--model", pipeline, "--output", output, "--size=16")
    for pairs in (1, 3):
        assert command(*dummy, "--pairs", pairs) == 0
        assert pq.read_metadata(output).num_rows == pairs
    output.write_bytes(PAIRS.read_bytes())
    assert command(*dummy) == 0
    assert output.read_bytes() == PAIRS.read_bytes()


def test_sample_shows_the_pipeline_without_and_with_the_lora(pipeline, tmp_path):
    changes = {"experiment.sample_every": 2, "optimizer.params.lr": 0.2}
    run(tmp_path, changes, small(pipeline))
    assert Image.open(tmp_path / "samples/step-000002.png").size == (130, 130)
    options = ("--prompt=a", "--prompt=a cat", "--batch-size=2", "--prompt-length=9", "--width=32")
    final = tmp_path / "checkpoints/final"
    assert command("sample", final, "--output", tmp_path / "out", *options) == 0
    sheet = np.asarray(Image.open(tmp_path / "out/0001.png")).astype(int)

    pipe = StableDiffusion3Pipeline.from_pretrained(pipeline)
    noise = Draws(0, 0, range(1, 2)).normal("sample", 16, 8, 4)
    same = {"num_inference_steps": 2, "guidance_scale": 4, "max_sequence_length": 9}
    before = pipe("a cat", negative_prompt=" ", latents=noise, **same).images[0]
    pipe.load_lora_weights(final)
    after = pipe("a cat", negative_prompt=" ", latents=noise, **same).images[0]
    assert abs(sheet[:, :32] - before).max() <= 1 and abs(sheet[:, -32:] - after).max() <= 1
    assert abs(sheet[:, :32] - sheet[:, -32:]).max() > 5


def test_pictures_need_a_decoder_and_training_does_not(model, tmp_path, said):
    with pytest.raises(UserError, match="sample_every needs a decoder"):
        run(tmp_path, {"experiment.sample_every": 1}, small(model))
    assert run(tmp_path, {"experiment.sample_every": "null"}, small(model))
    assert "no sample pictures" in said()


def test_the_shipped_config_is_planned_without_its_model_or_data(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert command("plan", "config=dpo_sd35_medium", "--gpus=1", "--json") == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and 4 < plan["memory_gib"]["actor weights"] < 5
    assert (plan["forward_passes"], plan["backward_passes"]) == (128, 64)


@pytest.mark.parametrize("rank", [2, 0])
@pytest.mark.parametrize(
    "additions", [{}, {"qk_norm": "rms_norm", "dual_attention_layers": [0, 1, 2]}]
)
def test_planned_activations_are_near_what_autograd_keeps(model, tmp_path, rank, additions):
    sizes = {"num_layers": 6, "num_attention_heads": 1, "caption_projection_dim": 64}
    network = LibraryNetwork(SD3Transformer2DModel(joint_attention_dim=8, **sizes, **additions))
    if rank:
        add_lora(network, lora_config(load(tmp_path, {}, small(model))[1].dpo))
    network.to_empty(device="cpu")
    weights, kept = {p.data_ptr() for p in network.parameters()}, {}

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        network.model(
            torch.ones(1, 16, 32, 32), torch.ones(1, 80, 8), torch.ones(1, 2048), torch.ones(1)
        )
    measured = sum(storage.nbytes() for at, storage in kept.items() if at not in weights)
    footprint = Footprint(network.model.config, 32, 32, 80)
    assert footprint.activation_bytes(4, False, not rank) == pytest.approx(measured, rel=0.15)

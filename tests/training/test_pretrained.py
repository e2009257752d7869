"""What every recipe promises of the folder that it starts from."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.dpo import support as dpo
from tests.science_lm import support as science
from tests.text_diffusion import support as text
from tests.training.ranks import Ranks
from tests.training.support import SMALL, TEACHER, arguments, run
from tests.training.test_denoise import settings as denoise_settings
from tests.tts import support as tts
from tests.tts.conftest import codec  # noqa: F401
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io.files import read_json
from trainer.io.weights import finite
from trainer.models.causal_lm.origin import Origin
from trainer.models.completions import write_completions
from trainer.models.family import SampleRequest
from trainer.models.omnivoice.checkpoint import Origin as SpeechOrigin
from trainer.models.omnivoice.codec import Codec
from trainer.models.omnivoice.settings import AudioConfig
from trainer.models.sd3.folder import Autoencoder, PromptEncoder, SD3Folder
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.dpo.dummy import write_tiny_pipeline

CPU = torch.device("cpu")


def distill(model):
    shutil.copytree(TEACHER, model)
    return SMALL | {"distill.teacher_ckpt": model}


def denoise(model):
    shutil.copytree(TEACHER, model)
    return denoise_settings(model.parent) | {"denoise.model": model}


def speech(model):
    shutil.copytree(tts.CHECKPOINT, model)
    return without(tts.SMALL, "steps") | {"init_from_checkpoint": model}


def science_lm(model):
    science.write_model(model)
    corpus = science.write_records(model.with_name("corpus.jsonl"), science.records(20))
    return without(science.SMALL, "max_steps") | {
        "model_name_or_path": model,
        "train_files": corpus,
    }


def text_diffusion(model):
    text.write_uneven_model(model)
    return text.small(model, text.write_lines(model.with_name("train.jsonl"), text.RECORDS))


def preferences(model):
    write_tiny_pipeline(model)
    return dpo.small(model)


WITH_TOKENIZERS = [distill, denoise, speech, science_lm, text_diffusion]


def without(settings, key):
    return {name: value for name, value in settings.items() if name != key}


def edit(path, change):
    content = json.loads(path.read_text(encoding="utf-8"))
    path.write_text(json.dumps(content | change))


def spoil(folder, row=None, value=math.nan):
    """One number of a matrix, by default away from the rows that a fingerprint reads."""
    path = min(folder.glob("*.safetensors"))
    weights = load_file(path)
    matrices = (name for name in sorted(weights) if weights[name].ndim > 1 and "vision" not in name)
    name = max(matrices, key=lambda name: len(weights[name]))
    weights[name][len(weights[name]) // 2 if row is None else row].view(-1)[0] = value
    save_file(weights, path, {"format": "pt"})
    return f"{path}: {name} holds NaN or infinity"


@pytest.mark.parametrize("make", [*WITH_TOKENIZERS, preferences])
def test_a_weight_that_is_not_finite_is_named(make, tmp_path):
    base = make(model := tmp_path / "model")
    message = spoil(model / "transformer" if (model / "transformer").is_dir() else model)
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", {"training.max_train_steps": 4}, base)


def test_a_bad_slice_on_one_rank_stops_both(tmp_path):
    base = distill(tmp_path / "model")
    message = spoil(tmp_path / "model/transformer", row=-1, value=-math.inf)
    assert Ranks(arguments(tmp_path / "run", None, base), 2).refuse().count(message) == 2


def test_sample_names_it_too(tmp_path, command):
    distill(model := tmp_path / "model")
    for part in ("transformer", "vae"):
        options = ["--prompt", "a fox", "--height", 4, "--width", 4, "--output", tmp_path]
        message = spoil(model / part)
        assert message in command("sample", model, *options, status=2)
    codebook = model / "scheduler/scheduler_model.pth"
    torch.save({"path.emb": torch.load(codebook)["path.emb"] * math.inf}, codebook)
    with pytest.raises(UserError, match=r"scheduler_model.pth: path.emb holds NaN"):
        URSACheckpoint(model, CPU)


def test_encoders_that_a_library_loads_are_checked(tmp_path, codec):  # noqa: F811
    write_tiny_pipeline(model := tmp_path / "model")
    with pytest.raises(UserError, match=spoil(model / "vae")):
        Autoencoder(SD3Folder(model), CPU)
    with pytest.raises(UserError, match=spoil(model / "text_encoder_2")):
        PromptEncoder(SD3Folder(model), CPU, 8)
    with pytest.raises(UserError, match=spoil(shutil.copytree(codec, tmp_path / "codec"))):
        Codec(tmp_path / "codec", CPU)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_the_largest_numbers_of_a_type_are_finite(dtype, tmp_path):
    values = torch.full([1000], torch.finfo(dtype).max)
    finite(values.to(dtype), tmp_path, "weight")
    for bad in (math.nan, math.inf, -math.inf):
        values[501] = bad
        with pytest.raises(UserError, match="weight holds NaN"):
            finite(values.to(dtype), tmp_path, "weight")


@pytest.mark.parametrize("make", WITH_TOKENIZERS)
def test_a_resume_with_another_tokenizer_is_refused(make, tmp_path):
    base = make(model := tmp_path / "model") | {"training.max_train_steps": 4}
    run(tmp_path / "run", None, base)
    path = next(model.rglob("tokenizer.json"))
    edit(path, {})  # The same, written in another way.
    run(tmp_path / "run", None, base)
    stored = json.loads(path.read_text(encoding="utf-8"))["model"]
    a_to_e = {"type": "Replace", "pattern": {"String": "a"}, "content": "e"}
    merges = {"model": stored | {"merges": stored.get("merges", [])[:-1]}}
    edit(path, merges if stored.get("merges") else {"normalizer": a_to_e})
    with pytest.raises(UserError, match="'s tokenizer now holds"):
        run(tmp_path / "run", None, base)


def test_code_in_a_folder_is_neither_run_nor_asked_about(tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    monkeypatch.setattr("builtins.input", lambda *_: mark.touch() or "y")
    science.write_model(language := tmp_path / "language")
    write_tiny_pipeline(pictures := tmp_path / "pictures")
    for folder in (language, pictures / "tokenizer"):
        (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')\nclass Own: ...\n")
        own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
        edit(folder / "tokenizer_config.json", own)
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "own.Own")
    edit(language / "config.json", {"model_type": "own", "auto_map": classes})
    for load in (
        lambda: Origin(language).outline(),
        lambda: Origin(language).tokenizer,
        lambda: SpeechOrigin(language, AudioConfig()).outline(),
        lambda: SpeechOrigin(language, AudioConfig()).tokenizer,
        lambda: PromptEncoder(SD3Folder(pictures), CPU, 8),
    ):
        with pytest.raises(UserError):
            load()
        assert not mark.exists()


def test_a_completion_cannot_steer_the_terminal(tmp_path, capsys):
    completion = "a\x1b]0;title\x07b\x9b2J\rc\né"
    request = SampleRequest(prompts=["prompt"], output=tmp_path, world=World())
    write_completions(request, lambda _: [completion])
    assert "".join(capsys.readouterr()).endswith(r"a\x1b]0;title\x07b\x9b2J\rc" + "\né\n")
    assert read_json(tmp_path / "0000.json")["text"] == completion


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"train": [{"repeat": 1, "repeat": 2}]}', "has the key 'repeat' twice, as 1 and 2"),
        ('{"a": ' + "[" * 100_000, "is nested too deeply"),
    ],
    ids=["repeated", "deep"],
)
def test_json_that_has_no_one_meaning_is_refused(content, message, tmp_path):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=f"a.json {message}"):
        read_json(tmp_path / "a.json")

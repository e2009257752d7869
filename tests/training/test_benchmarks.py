"""`sample --layout`: the folders that VBench and GenEval read."""

import json
import os
import shutil
import signal

import av
import numpy as np
import pytest
from PIL import Image

from tests.training.ranks import Ranks
from tests.training.support import DATA, REAL_PROMPTS, TEACHER
from trainer.commands.prompts import PromptSources
from trainer.compute.world import World
from trainer.config.load import PACKAGE
from trainer.errors import UserError
from trainer.io import media
from trainer.io.benchmarks import VBench
from trainer.models.benchmark_folder import BenchmarkFolder
from trainer.models.family import SampleRequest
from trainer.pipeline import URSAPipeline

SHAPES = PACKAGE / "demo/video_teacher"
# A repeat, and names that a shell, a glob, a suffix or FFmpeg might trip over.
NAMES = ["red square", "..", "red square", "file:狐 [1] 100%d.v2"]


def vbench(folder, *options, names=NAMES, model=SHAPES):
    typed = [f"--prompt={name}" for name in names]
    return ["sample", model, "--layout=vbench", "--steps=2", f"--output={folder}", *typed, *options]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _die_in_the_fourth_file():
    write, calls = media._write_mp4, []

    def dying(path, *rest):
        calls.append(write(path, *rest))
        if len(calls) == 4:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    media._write_mp4 = dying


def test_vbench_survives_a_kill_and_goes_on_with_more_ranks(tmp_path, command):
    whole, folder = tmp_path / "whole", tmp_path / "killed"
    assert "Left out 1 prompts" in command(*vbench(whole))
    assert set(contents(whole)) == {f"{name}-{n}.mp4" for name in NAMES for n in range(5)}
    assert len(set(contents(whole).values())) == 15
    with av.open(whole / "..-4.mp4") as video:
        assert len(list(video.decode())) == 3

    assert Ranks(vbench(folder), prepare=_die_in_the_fourth_file).wait() == [-signal.SIGKILL]
    done = {path: path.stat().st_ino for path in folder.glob("*.mp4")}
    assert len(done) == 3
    assert list(folder.glob(".*.mp4.partial"))
    assert "12 samples are new" in Ranks(vbench(folder, "--batch-size=3"), 2).succeed()
    assert contents(folder) == contents(whole)
    assert done == {path: path.stat().st_ino for path in done}


def test_a_folder_grows_but_does_not_mix_settings(tmp_path, command):
    folder, one = tmp_path / "videos", "--samples-per-prompt=1"
    command(*vbench(folder, one, names=["red"]))
    assert "1 samples are new" in command(*vbench(folder, one, names=["red", "blue"]))
    assert "1 samples are new" in command(*vbench(folder, "--samples-per-prompt=2", names=["red"]))
    before = contents(folder)
    other = shutil.copytree(SHAPES, tmp_path / "other")
    assert "0 samples are new" in command(*vbench(folder, one, names=["red"], model=other))
    weights = other / "transformer/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    (tmp_path / "longer.txt").write_text("red square\n")
    for options, changes, message in [
        (["--seed=1"], {}, "seed was 0 and is now 1"),
        (["--guidance=2"], {}, "guidance_scale was 7.0"),
        (["--fps=8"], {}, "fps was 12"),
        ([f"--rewritten={tmp_path / 'longer.txt'}"], {}, "prompt 1 was"),
        ([], {"names": ["red", "green"]}, "prompt 2 was"),
        ([], {"model": other}, "model was"),
    ]:
        assert message in command(
            *vbench(folder, *options, **{"names": ["red"]} | changes), status=2
        )
    (tmp_path / "videos.sampling.json").unlink()
    assert "is not empty" in command(*vbench(folder, names=["red"]), status=2)
    assert contents(folder) == before


def test_a_stored_record_is_continued(tmp_path, command):
    shutil.copy(DATA / "training/benchmark-v1.sampling.json", tmp_path / "videos.sampling.json")
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/red-0.mp4").touch()
    assert "4 samples are new" in command(*vbench(tmp_path / "videos", names=["red"]))


def test_one_command_at_a_time_fills_a_folder(tmp_path, command):
    request = SampleRequest(world=World(), prompts=["red"], output=tmp_path / "videos")
    with BenchmarkFolder(request, VBench(["red"], 1)).missing({}):
        assert "Another command" in command(*vbench(request.output), status=2)


def test_geneval_gets_its_own_lines_and_pictures_of_the_rewritten_prompts(tmp_path, command):
    lines = [
        '{"tag": "counting", "include": [{"class": "fox", "count": 2}],  "prompt": "two foxes"}',
        '{"prompt": "a/b \\u00e9", "tag": "colors", "include": [], "exclude": []}',
    ] * 2
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines) + "\n")
    longer = ["red square", "blue cross", "red square", "unused"]
    (tmp_path / "longer.txt").write_text("\n".join(longer))
    options = [f"--prompts={tmp_path / 'metadata.jsonl'}", f"--rewritten={tmp_path / 'longer.txt'}"]
    options += ["--layout=geneval", "--limit=3", "--steps=2", f"--output={tmp_path / 'out'}"]
    assert "takes png files" in command("sample", SHAPES, *options, status=2)
    command("sample", SHAPES, *options, "--frames=1")
    output = URSAPipeline.from_pretrained(SHAPES)(
        longer[:3], num_inference_steps=2, num_frames=1, samples_per_prompt=4
    )
    wanted = [f"{place:05d}/samples/{n:05d}.png" for place in range(3) for n in range(4)]
    pictures = [np.asarray(Image.open(tmp_path / "out" / name)) for name in wanted]
    assert np.array_equal(pictures, output.frames[:, 0])
    assert len(list((tmp_path / "out").rglob("*.*"))) == 12 + 3
    for place, line in enumerate(lines[:3]):
        assert (tmp_path / f"out/{place:05d}/metadata.jsonl").read_text() == f"{line}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt=../up"], "Prompt 2, '../up', cannot name a file for VBench: it contains '/'"),
        (["--prompt= "], "it is blank"),
        (["--prompt=" + "狐" * 81], "3 bytes too long"),
        (["--format=gif"], "--format does not apply"),
        (["--rewritten=two.txt"], "has 2 texts for 1 prompts"),
        (["--layout=geneval"], "takes --prompts evaluation_metadata.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_any_work(options, message, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.txt").write_text("a\nb\n")
    assert message in command(*vbench("out", *options, names=["red"], model="absent"), status=2)
    assert list(contents(tmp_path)) == ["two.txt"]


def test_geneval_names_a_line_that_is_not_its_own(tmp_path, command):
    (tmp_path / "list.jsonl").write_text(json.dumps({"prompt": "a fox"}))
    options = ["--layout=geneval", f"--prompts={tmp_path / 'list.jsonl'}"]
    assert "line 1: not a JSON object with tag" in command("sample", TEACHER, *options, status=2)


def test_the_longest_name_can_be_written(tmp_path, command):
    command(*vbench(tmp_path / "out", "--samples-per-prompt=1", names=["狐" * 80]))
    assert list(contents(tmp_path / "out")) == ["狐" * 80 + "-0.mp4"]


@pytest.mark.skipif(not REAL_PROMPTS.is_dir(), reason="needs VBench's prompts")
def test_vbenchs_own_lists(tmp_path):
    short, longer = (REAL_PROMPTS / f"vbench_all_dimension{end}.txt" for end in ("", "_longer"))
    sources = PromptSources([], str(short), "caption", None, str(longer), "caption")
    texts, layout, samples = sources.read("vbench", None)
    assert texts == longer.read_text().splitlines()
    request = SampleRequest(
        world=World(), prompts=texts, output=tmp_path / "out", samples_per_prompt=samples
    )
    with BenchmarkFolder(request, layout).missing({}) as files:
        names = [path.name for path in files.values()]
    assert len(names) == 944 * 5
    assert set(names) == {f"{p}-{n}.mp4" for p in short.read_text().splitlines() for n in range(5)}


def test_vbenchs_names_lack_the_spaces_that_end_a_line(tmp_path, command):
    folder, options = tmp_path / "out", ("--samples-per-prompt=1",)
    command(*vbench(folder, *options, names=["red  "]))
    assert list(contents(folder)) == ["red-0.mp4"]
    (folder / "red-0.mp4").rename(folder / "red  -0.mp4")  # As release 0.1 named it.
    assert "0 samples are new" in command(*vbench(folder, *options, names=["red  "]))
    assert list(contents(folder)) == ["red-0.mp4"]


def test_only_vbench_2_cuts_a_name():
    def read(layout, *prompts):
        return PromptSources([*prompts], None, "caption", None, None, "caption").read(layout, None)

    prompt = "x" * 179 + "yz"
    assert read("vbench", prompt)[1].file(0, 0).name == f"{prompt}-0.mp4"
    texts, layout, _ = read("vbench2", prompt * 2)
    assert (texts, layout.file(0, 0).name) == ([prompt * 2], "x" * 179 + "y-0.mp4")
    with pytest.raises(UserError, match="same first 180 characters"):
        read("vbench2", prompt, prompt * 2)


def test_blank_cells_do_not_shift_the_rewritten_texts(tmp_path):
    def read(rows):
        (table := tmp_path / "table.csv").write_text("n,caption,long\n" + rows)
        return PromptSources([], str(table), "caption", None, str(table), "long").read("vbench", 1)

    assert read("1,,\n2,ring,a ring\n")[0] == ["a ring"]
    with pytest.raises(UserError, match="Row 1 is blank in only one"):
        read("1,,a dot\n2,ring,a ring\n3,cross,\n")


def test_advice_on_a_prompt_file_names_only_options_of_sample(tmp_path, command):
    (tmp_path / "list.csv").write_text("title,n\nred,1\n")
    options = ["--layout=vbench", "--prompt=red", f"--rewritten={tmp_path / 'list.csv'}"]
    said = command("sample", SHAPES, *options, status=2)
    assert "with --rewritten-column" in said and "format=" not in said

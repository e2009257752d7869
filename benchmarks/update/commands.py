"""The commands around training, each beside the floor of its own decoding, passes or writes.

Everything runs in this process, so the seconds that Python takes to import PyTorch are left out.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch
from trial import write_random_teacher

import trainer
from trainer.cli import application
from trainer.io.files import flush, write_json
from trainer.io.media import write_clip
from trainer.io.terminal import print_table
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import URSA
from trainer.runs.checkpoint_format import Checkpoint, Snapshot, State, manifest
from trainer.runs.folder import MANIFEST

# It is given a path at which nothing exists yet.
Job = Callable[[Path], object]
Case = tuple[str, Job, Job]

CPU = torch.device("cpu")
DEMO = Path(trainer.__file__).parent / "demo/garment_teacher"
# 170 million weights, with the real vocabulary and decoder.
MEDIUM = TransformerConfig(
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=2,
)
STEPS, PROMPT_LENGTH = 8, 6


def command(*arguments: object) -> Job:
    def job(output: Path) -> None:
        application()([*map(str, arguments), f"--output={output}"], standalone_mode=False)

    return job


def sampling(title: str, model: Path, size: tuple[int, int, int], clips: int) -> Case:
    frames, height, width = size

    @torch.no_grad()
    def passes(_: Path) -> None:
        vae = URSACheckpoint(model, CPU).decoder
        network, decoder = URSA.from_pretrained(model), vae.load(CPU)
        codes = torch.zeros(1, *vae.config.grid(*size), dtype=torch.long)
        prompt = torch.zeros(1, PROMPT_LENGTH, dtype=torch.long)
        for _clip in range(clips):
            for _step in range(1, STEPS):
                network.visual_logits(prompt, codes)
            decoder.clip(codes[0])

    options = [f"--frames={frames}", f"--height={height}", f"--width={width}", f"--steps={STEPS}"]
    options += [f"--prompt-length={PROMPT_LENGTH}", f"--samples-per-prompt={clips}", "--guidance=1"]
    return title, command("sample", model, "--prompt=small", *options), passes


def encoding(folder: Path, clips: int, height: int, width: int) -> Case:
    """With the demo's encoder, which costs little, so that all else shows."""
    folder.mkdir()
    picture = np.random.default_rng(0).integers(256, size=(height // 8, width // 8, 3), dtype="u1")
    picture = picture.repeat(8, 0).repeat(8, 1)
    write_clip(folder / "0.mp4", np.stack([np.roll(picture, n, 1) for n in range(49)]), fps=12)
    for number in range(clips):
        (folder / f"{number}.txt").write_text("small", encoding="utf-8")
        if number:
            shutil.copyfile(folder / "0.mp4", folder / f"{number}.mp4")

    def decode(path: Path) -> np.ndarray:
        with av.open(path) as video:
            frames = video.decode(video=0)
            return np.stack([f.to_ndarray(format="rgb24", width=28, height=28) for f in frames])

    def decode_and_encode(_: Path) -> None:
        encoder = URSACheckpoint(DEMO, CPU).decoder.load_encoder(CPU)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for clip in pool.map(decode, folder.glob("*.mp4")):
                encoder.codes(clip)

    ours = command("data", "encode", folder, f"--model={DEMO}", "--frames=49")
    return f"data encode, {clips} clips at {height}p", ours, decode_and_encode


def write_plainly(tensors: dict[str, torch.Tensor], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(tensor.numpy().data for tensor in tensors.values())
    flush(path)


def checkpoints(folder: Path, tensors: dict[str, torch.Tensor]) -> Iterator[Case]:
    def save(output: Path) -> None:
        snapshot = Snapshot.take({"model": State(tensors)}, rank=0)
        write_json(output / MANIFEST, manifest(1, snapshot.values, [snapshot.write(output)]))

    def load(_: Path) -> None:
        checkpoint = Checkpoint.open(folder)
        checkpoint.verify()
        for name, tensor in tensors.items():
            checkpoint.within("model").read_into(name, tensor)

    def read_plainly(_: Path) -> None:
        with folder.with_suffix(".bin").open("rb") as file:
            for tensor in tensors.values():
                file.readinto(tensor.numpy().data)

    save(folder)
    write_plainly(tensors, folder.with_suffix(".bin"))
    size = f"{sum(tensor.nbytes for tensor in tensors.values()) / 1e6:,.0f} MB"
    yield f"saving a checkpoint, {size}", save, partial(write_plainly, tensors)
    yield f"loading it, {size}", load, read_plainly


def cases(scratch: Path) -> Iterator[Case]:
    medium = scratch / "medium"
    write_random_teacher(medium, MEDIUM)
    yield encoding(scratch / "small", 200, 128, 128)
    yield encoding(scratch / "large", 20, 720, 1280)
    yield sampling("sample, 64 clips of 98 codes", DEMO, (2, 28, 28), 64)
    yield sampling("sample, a clip of 768 codes from 64,000", medium, (9, 128, 128), 1)
    for model in (DEMO, medium):
        weights = {f"weights/{k}": v for k, v in URSA.from_pretrained(model).state_dict().items()}
        yield from checkpoints(scratch / f"{model.name}-checkpoint", weights)

    def copy(output: Path) -> None:
        for path in Path(shutil.copytree(medium, output)).rglob("*.*"):
            flush(path)

    yield "export", command("export", medium, f"--weights={medium / 'transformer'}"), copy


def seconds(job: Job, scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        job(Path(folder, "output"))
        return time.perf_counter() - start


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for title, *jobs in cases(Path(scratch)):
            rounds = [[seconds(job, Path(scratch)) for job in jobs] for _ in range(3)]
            ours, floor = np.median(rounds, axis=0)
            rows.append([title, f"{ours:.3f}", f"{floor:.3f}", f"{ours / floor:.1f}"])
    print_table(["", "seconds", "floor", "ratio"], rows)


if __name__ == "__main__":
    main()

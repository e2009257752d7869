"""The trainer's own commands, from prompts to a student's video, on a random teacher of real size.

It takes the trainer's arguments. `distill.teacher_ckpt` only gives the sizes, and need not exist:

    python benchmarks/update/trial.py config=ursa_1.7b_video_1step distill.target_samples=2 ...
"""

import dataclasses
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import trainer
from trainer.config.load import request_from_arguments
from trainer.io.files import write_json
from trainer.io.terminal import print_table
from trainer.io.weights import WEIGHTS_FILE, write_safetensors
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.decoders.cosmos import CosmosConfig, CosmosDecoder, fsq_vectors
from trainer.models.ursa.sizes import read_sizes
from trainer.models.ursa.transformer import URSA
from trainer.recipes import load_recipe

_DEMO = Path(trainer.__file__).parent / "demo"


def write_random_teacher(folder: Path, config: TransformerConfig) -> None:
    shutil.copytree(_DEMO / "video_teacher/tokenizer", folder / "tokenizer")
    for part in ("transformer", "vae", "scheduler"):
        (folder / part).mkdir()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = {
        name: torch.empty_like(weight, device=device, dtype=torch.bfloat16)
        .normal_(mean=float(weight.ndim == 1), std=0.02)
        .cpu()
        for name, weight in URSA(config).named_parameters()
    }
    write_safetensors(folder / "transformer" / WEIGHTS_FILE, weights)
    write_json(folder / "transformer/config.json", dataclasses.asdict(config))

    write_safetensors(folder / "vae" / WEIGHTS_FILE, CosmosDecoder(CosmosConfig()).state_dict())
    write_json(folder / "vae/config.json", {"_class_name": "AutoencoderVQCosmos3D"})

    codebook = fsq_vectors(torch.arange(config.lm_head_size))
    torch.save({"path.emb": codebook}, folder / "scheduler/scheduler_model.pth")
    write_json(folder / "scheduler/scheduler_config.json", {"alpha": 1, "c": 5, "shift": 4})


def measure(command: list[str], output: Path) -> list[str]:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "trainer", *command], check=True)
    written = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return [command[0], f"{time.monotonic() - start:.0f}", f"{written / 1e9:.1f}"]


def main() -> None:
    torch.manual_seed(0)
    _, settings = load_recipe(request_from_arguments(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as scratch:
        teacher, run, student, videos = (
            Path(scratch, name) for name in ("teacher", "run", "student", "videos")
        )
        write_random_teacher(teacher, read_sizes(settings.distill.teacher_ckpt)[0])
        inputs = [
            f"distill.teacher_ckpt={teacher}",
            f"distill.prompt_source={_DEMO / 'shapes_training.txt'}",
        ]
        # A GIF needs no video encoder, which a bare machine lacks.
        sampling = ["--prompt", "red square", "--format", "gif"]
        rows = [
            measure(["train", *sys.argv[1:], *inputs, f"experiment.output_dir={run}"], run),
            measure(["export", str(run), "--output", str(student)], student),
            measure(["sample", str(student), *sampling, "--output", str(videos)], videos),
        ]
    print_table(["command", "seconds", "GB written"], rows)


if __name__ == "__main__":
    main()

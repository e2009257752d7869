"""Time and peak memory of one whole distillation update, beside plain PyTorch."""

import argparse
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from plain import Draw, PlainDistiller, multinomial
from torch import Tensor

from fusedloss import guided_sample
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.config.load import Request
from trainer.engine.engine import Engine
from trainer.io.terminal import print_table
from trainer.models.ursa.config import Grid, TransformerConfig
from trainer.models.ursa.path import MetricPath, PathConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.update import Distiller, Teacher

VOCABULARY, GRID = 64_000, (2, 32, 32)
_PROMPT_IDS = torch.arange(2, 18)[None]
_OURS, _PLAIN = "trainer", "plain PyTorch"
# Every term is on in every update, so that we can skip no pass.
_SETTINGS = {
    "recipe": "distill",
    "training": {"max_train_steps": 1, "activation_checkpointing": False},
    "distill": {"teacher_ckpt": "-", "prompt_source": "-", "teacher_cfg_trunc": 1, "kd_min_t": 0},
    "optimizer_student": {"params": {"lr": 0.01, "eps": 0.001}},
    "optimizer_aux": {"params": {"lr": 0.01, "eps": 0.001}},
    "lr_scheduler": {"params": {"lr_max": 1, "lr_min": 1}},
}


def random_teacher(vocabulary: int, grid: Grid, device: torch.device) -> Teacher:
    config = TransformerConfig(
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=1,
        num_key_value_heads=1,
        lm_vocab_size=32,
        lm_head_size=vocabulary,
        vocab_size=32 + vocabulary,
        bov_token_id=1,
    )
    shapes = {name: weight.shape for name, weight in URSA(config).named_parameters()}

    def weights(name: str, rows: slice) -> Tensor:
        noise = torch.randn(shapes[name], generator=torch.manual_seed(list(shapes).index(name)))
        return (torch.ones_like(noise) if noise.ndim == 1 else 0.05 * noise)[rows]

    codebook = torch.randn(vocabulary, 6, generator=torch.manual_seed(0)).to(device)
    path = MetricPath(codebook, PathConfig(alpha=1.0, c=5.0, shift=4.0))
    negative_ids = torch.zeros_like(_PROMPT_IDS)
    return Teacher(config=config, weights=weights, path=path, grid=grid, negative_ids=negative_ids)


def build(name: str, teacher: Teacher, draw: Draw = multinomial) -> Distiller | PlainDistiller:
    settings = Request(Path(__file__), _SETTINGS, {}).settings(DistillSettings)
    if name == _PLAIN:
        return PlainDistiller(settings, teacher, draw)
    return Distiller(settings, Engine(settings, World(device=teacher.path.vectors.device)), teacher)


def check_same_maths() -> None:
    """On a small case and with the same noise, both must arrive at the same student."""

    def keyed(logits: Tensor, draws: Draws, purpose: str) -> Tensor:
        return guided_sample(logits, torch.eye(logits.shape[-1]), key=draws.key(purpose))

    teacher = random_teacher(100, (2, 4, 4), torch.device("cpu"))
    ours, plain = build(_OURS, teacher), build(_PLAIN, teacher, keyed)
    for step in range(2):
        ours.update(step, _PROMPT_IDS)
        plain.update(step, _PROMPT_IDS)
    students = ours.student.network.state_dict(), plain.student.state_dict()
    torch.testing.assert_close(*students, rtol=0, atol=2e-5)


def measure(name: str, device: torch.device, updates: int) -> tuple[list[float], int]:
    """The seconds of each update after the first, and the peak bytes, networks included."""
    check_same_maths()  # Which also loads the libraries, whose memory is neither side's.
    idle = _memory(device, "VmRSS")
    distiller = build(name, random_teacher(VOCABULARY, GRID, device))
    seconds = []
    for step in range(1 + updates):
        started = time.perf_counter()
        distiller.update(step, _PROMPT_IDS)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[1:], _memory(device, "VmHWM") - idle


def _memory(device: torch.device, field: str) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu (Linux) or cuda")
    parser.add_argument("--updates", type=int, default=3, help="to time, after one to warm up")
    options = parser.parse_args()

    seconds, peak = {}, {}
    for name in (_PLAIN, _OURS):
        # A process each, since a peak cannot be lowered.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(measure, name, options.device, options.updates)
            seconds[name], peak[name] = job.result()
    median = {name: statistics.median(times) for name, times in seconds.items()}
    print_table(
        [f"One update on {options.device}", "median s", "range", "peak MiB"],
        (
            [name, f"{median[name]:.3g}", f"{min(s):.3g}–{max(s):.3g}", f"{peak[name] >> 20:,}"]
            for name, s in seconds.items()
        ),
    )
    print(
        f"{median[_PLAIN] / median[_OURS]:.1f}× faster, "
        f"in {peak[_OURS] / peak[_PLAIN]:.0%} of the memory."
    )


if __name__ == "__main__":
    main()

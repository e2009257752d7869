"""What the distance sees: a sampler's own samples, spoilt in seven ways, against a second set.

`shapes` is the moving shapes' teacher. `photos` pans over scikit-learn's two photographs, at the
size of a real video and with a codebook like URSA's.
"""

import argparse
import time
from collections.abc import Callable
from statistics import fmean, median

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn import functional as F

from trainer.compute.draws import Draws
from trainer.config.load import PACKAGE
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring.distance import Distance, Estimate, features_of
from trainer.models.ursa.settings import ScoreSettings
from trainer.recipes.ursa.toys.shapes import SUBJECTS

PROMPTS, SAMPLES = ScoreSettings.max_prompts, ScoreSettings.samples_per_prompt


class Shapes:
    def __init__(self) -> None:
        self._teacher = teacher = URSACheckpoint(
            PACKAGE / "demo/video_teacher", torch.device("cpu")
        )
        self._sampler = Sampler.of(teacher, teacher.load(), teacher.sampling)
        self.vectors = teacher.path.vectors

    def draw(self, seed: int, prompts: int, samples: int) -> Tensor:
        """Return codes [prompts, samples, *grid]."""
        chosen = torch.randperm(len(SUBJECTS), generator=torch.Generator().manual_seed(seed))
        captions = [SUBJECTS[n].caption for n in chosen[:prompts].repeat_interleave(samples)]
        ids = self._teacher.tokenizer.encode(captions, self._teacher.sampling.max_prompt_length)
        codes = torch.stack([*self._sampler.in_batches(ids, Draws(seed, 0, range(len(ids))), 64)])
        return codes.unflatten(0, (prompts, samples))

    def nearest(self, vectors: Tensor) -> Tensor:
        return torch.cdist(vectors, self.vectors[None]).argmin(-1)


class Photos:
    """A prompt is a place in a photograph. Each sample has its own offset, heading and speed."""

    LEVELS = torch.tensor([8, 8, 8, 5, 5, 5])

    def __init__(self, grid: tuple[int, int, int] = (13, 40, 64)) -> None:
        self._grid = grid
        photos = torch.stack([torch.tensor(image) for image in load_sample_images().images])
        colours = F.avg_pool2d(photos.movedim(-1, 1) / 127.5 - 1, 2)
        grey = colours.mean(1, keepdim=True)
        details = [4 * (grey - grey.roll(*shift)) for shift in ((1, 2), (1, 3), ((1, 1), (2, 3)))]
        self._latents = torch.cat([colours, *details], dim=1).clamp(-1, 1).movedim(1, -1)
        self._points = torch.cartesian_prod(*(torch.linspace(-1, 1, n) for n in self.LEVELS))
        self.vectors = F.normalize(self._points, dim=1)

    def draw(self, seed: int, prompts: int, samples: int) -> Tensor:
        random = torch.Generator().manual_seed(seed)
        frames, rows, columns = self._grid
        room = torch.tensor([213 - rows, 320 - columns]) - 2 * (8 + 2 * frames)
        clips = []
        for prompt in range(prompts):
            place = 8 + 2 * frames + torch.rand(2, generator=random) * room
            for _ in range(samples):
                offset, speed = 2 * torch.rand(2, 2, generator=random) - 1
                path = (place + 8 * offset + 2 * speed * torch.arange(frames)[:, None]).long()
                photo = self._latents[prompt % 2]
                clip = torch.stack([photo[y : y + rows, x : x + columns] for y, x in path])
                clips.append(self._quantised(clip))
        return torch.stack(clips).unflatten(0, (prompts, samples))

    def nearest(self, vectors: Tensor) -> Tensor:
        return self._quantised(vectors / vectors.abs().amax(-1, keepdim=True).clamp(min=1e-6))

    def _quantised(self, latents: Tensor) -> Tensor:
        digits = ((latents + 1) / 2 * (self.LEVELS - 1)).round().long()
        return (digits * (self.LEVELS.prod() // self.LEVELS.cumprod(0))).sum(-1)


Task = Shapes | Photos


def stray_codes(codes: Tensor, task: Task) -> Tensor:
    return torch.where(
        torch.rand(codes.shape) < 0.05, torch.randint_like(codes, len(task.vectors)), codes
    )


def shuffled_frames(codes: Tensor, task: Task) -> Tensor:
    order = torch.rand(codes.shape[:3]).argsort(-1)
    return codes.take_along_dim(order[..., None, None], dim=2)


def mixed_frames(codes: Tensor, task: Task) -> Tensor:
    """Take every other frame from another sample of the same prompt."""
    is_odd = torch.arange(codes.shape[2])[:, None, None] % 2 == 1
    return torch.where(is_odd, codes.roll(1, dims=1), codes)


def blurred(codes: Tensor, task: Task) -> Tensor:
    """Replace each code by the nearest to the mean of the 3 × 3 around it."""

    def blur(clip: Tensor) -> Tensor:
        frames = task.vectors[clip].movedim(-1, 1)
        return task.nearest(F.avg_pool2d(frames, 3, 1, 1, count_include_pad=False).movedim(1, -1))

    return torch.stack([blur(clip) for clip in codes.flatten(0, 1)]).view_as(codes)


FRESH = "a fresh set"
SABOTAGES: dict[str, Callable[[Tensor, Task], Tensor]] = {
    FRESH: lambda codes, _: codes,
    "wrong prompts": lambda codes, _: codes.roll(1, dims=0),
    "5% stray codes": stray_codes,
    "frames shuffled": shuffled_frames,
    "frames frozen": lambda codes, _: codes[:, :, :1].expand_as(codes),
    "frames from different samples": mixed_frames,
    "blur": blurred,
    "one sample per prompt": lambda codes, _: codes[:, :1].expand_as(codes),
}


# Those that spoil each sample on its own, so that a bank of them stands for a sampler.
COVERED = (FRESH, "wrong prompts", "5% stray codes", "frames shuffled", "frames frozen", "blur")


def trial(task: Task, bank: Tensor) -> dict[str, dict[str, Estimate]]:
    """Estimate each sabotage, on as many prompts and samples as an evaluation has by default."""
    prompts = torch.randperm(len(bank))[:PROMPTS, None]
    samples = torch.rand(PROMPTS, bank.shape[1]).argsort(1)[:, : 2 * SAMPLES]
    reference, own = bank[prompts, samples].chunk(2, dim=1)
    theirs = features_of(reference.flatten(0, 1), task.vectors)
    spoilt = {name: spoil(own, task).flatten(0, 1) for name, spoil in SABOTAGES.items()}
    return {
        name: Distance.between(features_of(codes, task.vectors), theirs, PROMPTS).estimates()
        for name, codes in spoilt.items()
    }


def coverage(task: Task, bank: Tensor, name: str, trials: int = 400) -> float:
    """Return how often two errors around an estimate hold the value of the whole `bank`."""
    reference, own = bank.chunk(2, dim=1)
    sides = [
        {
            key: f.unflatten(0, (len(bank), -1))
            for key, f in features_of(codes.flatten(0, 1), task.vectors).items()
        }
        for codes in (SABOTAGES[name](own, task), reference)
    ]

    def estimate(prompts: Tensor, samples: int) -> Estimate:
        drawn = []
        for side in sides:
            chosen = torch.rand(len(prompts), own.shape[1]).argsort(1)[:, :samples]
            drawn.append(
                {key: f[prompts[:, None], chosen].flatten(0, 1) for key, f in side.items()}
            )
        return Distance.between(*drawn, len(prompts)).estimates()["distance"]

    truth = estimate(torch.arange(len(bank)), own.shape[1]).value
    found = (estimate(torch.randint(len(bank), (PROMPTS,)), SAMPLES) for _ in range(trials))
    return fmean(abs(value - truth) < 2 * error for value, error in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["shapes", "photos"])
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    task = Shapes() if options.task == "shapes" else Photos()
    bank = task.draw(0, len(SUBJECTS), 16)
    trials = [trial(task, bank) for _ in range(options.trials)]
    print("| | Distance | In errors: least, median, most | Largest part | Coverage |")
    print("|---|--:|--:|---|--:|")
    for name in SABOTAGES:
        means = {score: fmean(t[name][score].value for t in trials) for score in trials[0][name]}
        errors = [t[name]["distance"].value / t[name]["distance"].error for t in trials]
        spread = ", ".join(f"{figure(errors):.1f}" for figure in (min, median, max))
        distance, part = means.pop("distance"), max(means, key=means.get)
        covered = f"{coverage(task, bank, name):.0%}" if name in COVERED else ""
        print(f"| {name} | {distance:.2f} | {spread} | {part} | {covered} |")

    codes, start = bank[:PROMPTS, :SAMPLES].flatten(0, 1), time.perf_counter()
    features = features_of(codes, task.vectors)
    Distance.between(features, features, PROMPTS).estimates()
    print(f"\nOne set of {codes[0].numel():,} codes a clip: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()

"""The preference demo's result on unseen captions, read from pixels: a table and a GIF."""

import sys
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.io.files import write_json
from trainer.io.media import write_panels
from trainer.io.terminal import console, log
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.settings import SamplingRecord
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.preference.recipe import Preference
from trainer.recipes.ursa.preference.settings import PreferenceSettings
from trainer.recipes.ursa.toys.shapes import Subject, is_bright, read_clip, subjects_in
from trainer.runs.saved import SavedRun

# [samples, frames, height, width, 3]
Clips = NDArray[np.uint8]

_CLIPS_PER_CAPTION, _BATCH = 20, 24
_ROWS_SHOWN, _ZOOM = 4, 2


def report_on_shades(run: SavedRun[PreferenceSettings]) -> None:
    world, seed = World.for_run(run.settings.training), run.settings.training.seed
    if not world.is_leader:
        return
    tuned = Preference.model(run).on(world.device)
    base, record = tuned.checkpoint, tuned.recorded
    unseen = subjects_in("shapes_held_out.txt")
    subjects = unseen * _CLIPS_PER_CAPTION
    log.info(f"Sampling {len(subjects)} clips of unseen captions, before and after the tuning.")
    clips = {
        name: sample_clips(base, network, record, subjects, seed)
        for name, network in (("before", base.load()), ("after", tuned.network))
    }
    scores = {name: judge(sampled, subjects) for name, sampled in clips.items()}
    write_json(run.folder.path / "judged.json", scores)
    panels = {name: _panel(sampled, len(unseen)) for name, sampled in clips.items()}
    picture = write_panels(run.folder.samples / "comparison", panels)
    for name, before in scores["before"].items():
        console.print(f"{name.replace('_', ' '):<14}{before:>6.1%} → {scores['after'][name]:.1%}")
    console.print(f"Picture: {picture}")


def sample_clips(
    base: URSACheckpoint,
    network: URSA,
    record: SamplingRecord,
    subjects: Sequence[Subject],
    seed: int,
) -> Clips:
    captions = [subject.caption for subject in subjects]
    ids = base.tokenizer.encode(captions, record.max_prompt_length, record.motion_score)
    decoder, draws = base.decoder.load(base.device), Draws(seed, 0, range(len(ids)), "judged ")
    grids = Sampler.of(base, network, record).in_batches(ids, draws, _BATCH)
    return np.stack([decoder.clip(codes) for codes in grids])


def judge(clips: Clips, subjects: Sequence[Subject]) -> dict[str, float]:
    readings = [read_clip(clip) for clip in clips]
    return {
        "bright": fmean(map(is_bright, clips)),
        "prompt_match": fmean(r.match(s) for r, s in zip(readings, subjects, strict=True)),
        "flawless": fmean(reading.is_flawless for reading in readings),
    }


def _panel(clips: Clips, captions: int) -> Clips:
    """Arrange clips with a column for every other caption."""
    shown = clips.reshape(-1, captions, *clips.shape[1:])[:_ROWS_SHOWN, ::2]
    return shown.repeat(_ZOOM, axis=3).repeat(_ZOOM, axis=4)


if __name__ == "__main__":
    # Judges any export of the demo's model, such as a student: its folder, then a seed.
    model = URSACheckpoint(sys.argv[1], torch.device("cpu"))
    shown = subjects_in("shapes_held_out.txt") * _CLIPS_PER_CAPTION
    print(judge(sample_clips(model, model.load(), model.sampling, shown, int(sys.argv[2])), shown))

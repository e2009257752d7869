"""Read back the videos and pictures that `sample` wrote, each with its JSON file."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import digest, read_json
from trainer.io.footage import Framing, read_clip
from trainer.io.media import Clip
from trainer.io.pictures import (
    UnusableError,
    animation_frames,
    blaming_file,
    opened_picture,
    read_picture,
)

_MEDIA = (".mp4", ".gif", ".png")
_SIZE = ("num_frames", "height", "width")


@dataclass(frozen=True)
class SampleFile:
    path: Path
    prompt: str
    size: Framing

    @property
    def is_strip(self) -> bool:
        """Whether this is a PNG of a video, with the frames side by side."""
        return self.path.suffix == ".png" and self.size.frames > 1

    def fingerprint(self) -> str:
        """Hash the file's content with its prompt and size."""
        with explaining_os_errors(f"{self.path} cannot be read"):
            content = hashlib.sha256(self.path.read_bytes()).hexdigest()
        return digest([content, self.prompt, self.size.frames, self.size.height, self.size.width])

    def clip(self) -> Clip:
        """Return the frames that were sampled, whatever the format."""
        read = {".mp4": _read_mp4, ".gif": _read_gif, ".png": _read_png}[self.path.suffix]
        try:
            return read(self.path, self.size)
        except UnusableError as error:
            raise UserError(f"{error}. Remove it and its JSON file, to go on without.") from None


def read_samples(folder: Path) -> list[SampleFile]:
    """List a folder's numbered samples in order. Files with other names are not samples."""
    numbered = defaultdict(list)
    with explaining_os_errors(f"{folder} cannot be read as a folder of samples"):
        for path in sorted(folder.iterdir()):
            if path.stem.isdecimal() and path.suffix in (*_MEDIA, ".json"):
                numbered[path.stem].append(path)
    if not numbered:
        raise UserError(
            f"{folder} has no samples, such as 0000.mp4 with 0000.json. "
            "`sample` writes them, unless it is given --layout."
        )
    return [_sample_of(numbered[stem]) for stem in sorted(numbered, key=int)]


def _sample_of(files: list[Path]) -> SampleFile:
    """Make a sample of the files that share a number."""
    record = files[0].with_suffix(".json")
    media = [path for path in files if path != record]
    if not media:
        raise UserError(f"{record} has no MP4, GIF or PNG beside it. Restore that, or remove it.")
    if len(media) > 1:
        raise UserError(f"{record} describes both {media[0].name} and {media[1].name}. Keep one.")
    if record not in files:
        raise UserError(f"{media[0]} has no {record.name} beside it, so its prompt is unknown.")
    content = read_json(record)
    if not isinstance(prompt := content.get("prompt"), str):
        raise UserError(f"{record} has no prompt.")
    for key in _SIZE:
        if not (isinstance(content.get(key), int) and content[key] > 0):
            raise UserError(
                f"{record}: {key} is not a positive whole number, so the frames of "
                f"{media[0].name} are unknown. Only a file of one video or picture can be scored."
            )
    frames, height, width = (content[key] for key in _SIZE)
    return SampleFile(media[0], prompt, Framing(frames=frames, height=height, width=width))


def _read_mp4(path: Path, size: Framing) -> Clip:
    """Read every frame, whatever --fps the video was written at."""
    return read_clip(path, replace(size, frame_stride=1))


def _read_png(path: Path, size: Framing) -> Clip:
    strip = read_picture(path)
    if (strip.height, strip.width) != (size.height, size.frames * size.width):
        why = (
            f"it is {strip.height}×{strip.width}, not the {size.frames} frames of "
            f"{size.height}×{size.width} that were sampled"
        )
        raise UnusableError(path, "damaged", why)
    return np.stack(np.split(np.asarray(strip), size.frames, axis=1))


def _read_gif(path: Path, size: Framing) -> Clip:
    """Read a GIF at even intervals, since it stores a run of equal frames as one longer frame."""
    with blaming_file(path), opened_picture(path) as stored:
        if stored is None:
            raise ValueError("it is not a GIF")
        delays, pictures = zip(*animation_frames(stored), strict=True)
    ends = np.cumsum(delays, dtype=float)
    middles = (np.arange(size.frames) + 0.5) * ends[-1] / size.frames
    return np.stack(pictures)[np.searchsorted(ends, middles)]

"""Video and picture files to clips, as a player shows them: upright, and on white."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from trainer.io.media import Clip

# HEIC is listed so that such a file is reported, not passed over: Pillow cannot read it.
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".heic")
VIDEO_SUFFIXES = (
    *(".mp4", ".mkv", ".webm", ".mov", ".m4v", ".3gp", ".avi", ".gif"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".flv", ".ogv", ".wmv"),
)
# Both libraries go by content, not by name. Pillow would hand PostScript to an interpreter, and
# FFmpeg would follow a playlist to other files and hosts.
_PICTURE_FORMATS = {"JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF"}
_ONLY_THIS_FILE = {
    "protocol_whitelist": "file",
    "format_whitelist": "mov,matroska,avi,gif,mpeg,mpegts,flv,ogg,asf",
}
# Without the last two, in FFmpeg's numbering ACCURATE_RND and FULL_CHR_H_INT, colours drift.
_SCALING = int(Interpolation.BICUBIC) | 0x40000 | 0x2000
# Tables round a frame's time to this.
# The seconds by which a span may outlast its file, as rounded times do.
_OVERRUN = 0.5
_MILLISECOND = Fraction(1, 1000)


@dataclass(frozen=True, kw_only=True)
class Framing:
    """What to take from a file. Of a picture, that is always one frame."""

    frames: int
    height: int
    width: int
    frame_stride: int = 1


class Span(NamedTuple):
    """Seconds from a video's first frame, up to but not including `end`."""

    start: Fraction
    end: Fraction


class UnusableError(Exception):
    def __init__(self, path: Path, cause: Literal["missing", "short", "damaged"], why: str) -> None:
        super().__init__(f"{path}: {why}")
        self.path, self.cause, self.why = path, cause, why


def read_clip(path: Path, framing: Framing, span: Span | None = None, ending: bool = False) -> Clip:
    """The first or last frames of a video or its span, or a picture, scaled to cover, cropped."""
    try:
        if not path.is_file():
            raise UnusableError(path, "missing", "there is no such file")
        if path.suffix.lower() in PICTURE_SUFFIXES:
            return framed(open_picture(path), framing)[None]
        # An absolute path cannot begin with the name of a protocol.
        with av.open(
            str(path.absolute()), container_options=_ONLY_THIS_FILE, metadata_errors="ignore"
        ) as container:
            return _read_video(path, container, framing, span, ending)
    except (
        av.FFmpegError,
        OSError,
        ValueError,
        SyntaxError,
        Image.DecompressionBombError,
    ) as error:
        why = getattr(error, "strerror", None) or error
        raise UnusableError(path, "damaged", f"it cannot be read: {why}") from None


def open_picture(path: Path) -> Image.Image:
    Image.init()
    with Image.open(path, formats=[name for name in Image.ID if name in _PICTURE_FORMATS]) as file:
        return as_shown(file)


def as_shown(stored: Image.Image) -> Image.Image:
    """Upright, and in 8-bit RGB."""
    picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I;16"):  # Converting would clip it, not scale it.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    return _on_white(picture)


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def framed(picture: Image.Image, framing: Framing) -> NDArray[np.uint8]:
    """One frame, scaled to cover and cropped."""
    picture = _on_white(picture)
    height, width = _covering(picture.height, picture.width, framing)
    # Only the part that is kept is scaled: all of a long, thin picture could take gigabytes.
    rows, columns = _centre(height, width, framing)
    box = np.array([columns.start, rows.start, columns.stop, rows.stop])
    left, top, right, bottom = box * (picture.size * 2) / ((width, height) * 2)
    size = framing.width, framing.height
    return np.array(picture.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom)))


def _read_video(
    path: Path, container: InputContainer, framing: Framing, span: Span | None, ending: bool
) -> Clip:
    """Holds only the clip, and stops at its last frame."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise ValueError("it has no video that FFmpeg can decode")
    stream.thread_count = 1  # Callers read several files at once.
    if (
        span
        and container.duration
        and span.end > (ends := container.duration / av.time_base) + _OVERRUN
    ):
        cause = f"it ends at {ends:g} s, and its span at {float(span.end):g} s"
        raise UnusableError(
            path, "short", f"{cause}; if it is cut already, add --ignore-timestamps"
        )
    frames = _within(container, stream, span) if span else container.decode(stream)
    clip = np.empty((framing.frames, framing.height, framing.width, 3), np.uint8)
    needed, seen = (framing.frames - 1) * framing.frame_stride + 1, 0
    for frame in deque(frames, needed) if ending else itertools.islice(frames, needed):
        if frame.is_corrupt:
            raise ValueError(f"frame {seen} of the clip is corrupt")
        if seen == 0:
            view = _View(frame, stream.sample_aspect_ratio or Fraction(1), framing)
        if seen % framing.frame_stride == 0:
            clip[seen // framing.frame_stride] = view.of(frame)
        seen += 1
    if seen < needed:
        where = f" from {float(span.start):g} s to {float(span.end):g} s" if span else ""
        wanted = f"{framing.frames} at a stride of {framing.frame_stride} need {needed}"
        raise UnusableError(path, "short", f"it has {seen} frames{where}, and {wanted}")
    return clip


def _within(
    container: InputContainer, stream: av.VideoStream, span: Span
) -> Iterator[av.VideoFrame]:
    origin, tick = stream.start_time or 0, stream.time_base

    def time_of(frame: av.VideoFrame) -> Fraction:
        if frame.pts is None or tick is None:
            raise ValueError("its frames have no times")
        return (frame.pts - origin) * tick

    # In a container without an index, such as MPEG-TS, a seek can land after its target.
    for lead in (0, 2, 20, span.start + 1):
        try:
            container.seek(origin + int((span.start - lead) / (tick or 1)), stream=stream)
        except av.PermissionError:  # How AVI and FLV refuse a time before their first frame.
            container.seek(origin, stream=stream, backward=False)
        frames = container.decode(stream)
        first = list(itertools.islice(frames, 1))
        if first and time_of(first[0]) <= span.start:
            break
    for frame in itertools.chain(first, frames):
        time = time_of(frame) + _MILLISECOND
        if time >= span.end:
            return
        if time >= span.start:
            yield frame


class _View:
    """Scales a video's frames, turns and mirrors them as its first one says, and crops them."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: Fraction, framing: Framing) -> None:
        # A stored point (x, y) is shown at (ax + cy, bx + dy).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self._is_turned = abs(b) > abs(a)
        down, across = (b, c) if self._is_turned else (d, a)
        self._mirrored = [axis for axis, sign in enumerate((down, across)) if sign < 0]
        self._pixel_aspect, self._framing = pixel_aspect, framing
        self._scaler = VideoReformatter()

    def of(self, frame: av.VideoFrame) -> Clip:
        stored = (frame.height, frame.width * self._pixel_aspect)
        if self._is_turned:
            width, height = _covering(stored[1], stored[0], self._framing)
        else:
            height, width = _covering(*stored, self._framing)
        scaled = self._scaler.reformat(frame, width, height, "rgba", interpolation=_SCALING)
        pixels = scaled.to_ndarray()
        turned = pixels.swapaxes(0, 1) if self._is_turned else pixels
        upright = np.flip(turned, tuple(self._mirrored))
        kept = upright[_centre(len(upright), upright.shape[1], self._framing)]
        return np.asarray(_on_white(Image.fromarray(kept)))


def _covering(height: Fraction | int, width: Fraction | int, framing: Framing) -> tuple[int, int]:
    """The smallest size of the same proportions that covers the framing. Halves round up."""
    scale = max(Fraction(framing.height) / height, Fraction(framing.width) / width)
    return (2 * height * scale + 1) // 2, (2 * width * scale + 1) // 2


def _centre(height: int, width: int, framing: Framing) -> tuple[slice, slice]:
    top, left = (height - framing.height) // 2, (width - framing.width) // 2
    return slice(top, top + framing.height), slice(left, left + framing.width)

"""Read video and picture files as clips of a given size and frame rate."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from trainer.errors import UserError
from trainer.io.limits import MAX_CLIP_PIXELS, MAX_FRAMES, MAX_SIDE
from trainer.io.media import FPS, Clip
from trainer.io.pictures import (
    UnusableError,
    animation_frames,
    as_shown,
    blaming_file,
    is_animation,
    needs_conversion,
    on_white,
    opened_picture,
    to_standard,
)
from trainer.io.videos import Frame, Timed, Video, opened_video

# The last two are FFmpeg's ACCURATE_RND and FULL_CHR_H_INT. Without them, colours drift.
_SCALING = int(Interpolation.BICUBIC) | 0x40000 | 0x2000
# Colour tags, numbered as in ITU-T H.273.
_BT709, _UNSPECIFIED, _RESERVED = 1, 2, 3
# A span may end this many seconds after its file, since tables round their times.
_OVERRUN = Fraction(1, 2)
# Tables round a frame's time to a millisecond, and GIFs to ten.
_TABLE_ROUNDING, _FILE_ROUNDING = Fraction(1, 1000), Fraction(6, 1000)


@dataclass(frozen=True, kw_only=True)
class Framing:
    """The size and frame rate of the clip to read. A picture always gives one frame."""

    frames: int
    height: int
    width: int
    fps: float = FPS
    # Take every Nth frame, ignoring the frames' times and `fps`.
    frame_stride: int | None = None

    def __post_init__(self) -> None:
        frames, height, width = self.frames, self.height, self.width
        is_too_long = frames > MAX_FRAMES or max(height, width) > MAX_SIDE
        if is_too_long or frames * height * width > MAX_CLIP_PIXELS:
            raise UserError(
                f"A clip of {frames:,} frames at {height:,}×{width:,} is too large. The limits are "
                f"{MAX_FRAMES:,} frames, {MAX_SIDE:,} pixels a side and {MAX_CLIP_PIXELS:,} in all."
            )


class Span(NamedTuple):
    """A time range in seconds from a video's first frame, excluding `end`."""

    start: Fraction
    end: Fraction


def is_footage(path: Path) -> bool:
    """Return whether a file's content is that of a picture or a video, whatever its name."""
    try:
        with blaming_file(path, av.FFmpegError), opened_picture(path) as stored:
            if stored is None:
                with opened_video(path):
                    pass
    except UnusableError as error:
        return error.cause != "damaged"
    return True


def read_clip(path: Path, framing: Framing, span: Span | None = None) -> Clip:
    """Read a picture, or the first frames of a video or its span, scaled and cropped."""
    with _opened(path, framing, span) as (frames, pixels):
        if isinstance(frames, Image.Image):
            return pixels(frames)[None]
        if framing.frame_stride:
            chosen = (one.frame for one in itertools.islice(frames, 0, None, framing.frame_stride))
            return _stacked(map(pixels, chosen), path, framing, span)
        return _stacked(map(pixels, _on_screen(frames, framing.fps)), path, framing, span)


def read_ending(path: Path, framing: Framing) -> Clip:
    """Read the clip, at the framing's rate, that ends with a video's last frame."""
    with _opened(path, framing) as (frames, pixels):
        if isinstance(frames, Image.Image):
            return pixels(frames)[None]
        end = max((one.time for one in frames), default=Fraction(0))
    start = max(end - (framing.frames - 1) / Fraction(framing.fps), Fraction(0))
    with _opened(path, framing) as (frames, pixels):
        assert not isinstance(frames, Image.Image)
        return _stacked(map(pixels, _on_screen(frames, framing.fps, start)), path, framing)


@contextmanager
def _opened(
    path: Path, framing: Framing, span: Span | None = None
) -> Iterator[tuple[Image.Image | Iterator[Timed[Any]], Callable[[Any], Clip]]]:
    """Yield the file's picture or its frames, and the function that fits one to the framing."""
    with blaming_file(path, av.FFmpegError), opened_picture(path) as stored:
        if stored:
            frames = _within(_timed(animation_frames(stored)), span)
            content = frames if is_animation(stored) else as_shown(stored)
            yield content, lambda picture: framed(picture, framing)
            return
        with opened_video(path) as video:
            if span and (length := video.length_if_under(span.end - _OVERRUN)):
                why = f"it ends at {float(length):g} s, and its span at {float(span.end):g} s"
                advice = "if it is cut already, add --ignore-timestamps"
                raise UnusableError(path, "short", f"{why}; {advice}")
            decoded = _within(video.frames(span.start if span else Fraction(0)), span)
            yield map(_intact, decoded), _View(video, framing).of


def _stacked(
    frames: Iterable[Clip], path: Path, framing: Framing, span: Span | None = None
) -> Clip:
    clip, count = np.empty((framing.frames, framing.height, framing.width, 3), np.uint8), 0
    for count, frame in enumerate(itertools.islice(frames, framing.frames), 1):
        clip[count - 1] = frame
    if count < framing.frames:
        where = f" from {float(span.start):g} s to {float(span.end):g} s" if span else ""
        stride = framing.frame_stride
        pace = f"a stride of {stride}" if stride else f"{framing.fps:g} a second"
        why = f"it gives {count} frames{where} at {pace}, and the clip needs {framing.frames}"
        raise UnusableError(path, "short", why)
    return clip


def framed(picture: Image.Image, framing: Framing, stretch: Fraction | int = 1) -> Clip:
    """Scale an RGB picture to cover the framing, and crop it. `stretch` first widens it."""
    height, width = _covering(picture.height, picture.width * stretch, framing)
    # Only the part that is kept is scaled: all of a long, thin picture could take gigabytes.
    top, left = (height - framing.height) // 2, (width - framing.width) // 2
    box = np.array([left, top, left + framing.width, top + framing.height], float)
    left, top, right, bottom = box * (picture.size * 2) / np.array((width, height) * 2, float)
    size = framing.width, framing.height
    return np.array(picture.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom)))


def _timed(frames: Iterable[tuple[Fraction, Frame]]) -> Iterator[Timed[Frame]]:
    time = Fraction(0)
    for duration, frame in frames:
        yield Timed(time, duration, frame)
        time += duration


def _intact(timed: Timed[av.VideoFrame]) -> Timed[av.VideoFrame]:
    if timed.frame.is_corrupt:
        raise ValueError(f"its frame at {float(timed.time):g} s is corrupt")
    return timed


def _within(frames: Iterable[Timed[Frame]], span: Span | None) -> Iterator[Timed[Frame]]:
    if span is None:
        yield from frames
        return
    for time, duration, frame in frames:
        if time + _TABLE_ROUNDING >= span.end:
            return
        if time + _TABLE_ROUNDING >= span.start:
            yield Timed(time, min(duration, span.end - time), frame)


def _on_screen(
    frames: Iterable[Timed[Frame]], fps: float, start: Fraction | None = None
) -> Iterator[Frame]:
    """Yield the frame that is shown at each tick of `fps`, from `start` or the first frame."""
    taken = 0
    for timed, following in itertools.pairwise(itertools.chain(frames, [None])):
        assert timed is not None
        start = timed.time if start is None else start
        until = following.time if following else timed.time + timed.duration
        # A frame that is due just after a tick had its time rounded up.
        rounding = min(_FILE_ROUNDING, (until - timed.time) / 2)
        while taken < (until - start - rounding) * Fraction(fps):
            yield timed.frame
            taken += 1


class _View:
    """Converts a video's frames to RGB, upright and on white, and fits them to the framing."""

    def __init__(self, video: Video, framing: Framing) -> None:
        self._video, self._framing, self._scaler = video, framing, VideoReformatter()

    def of(self, frame: av.VideoFrame) -> Clip:
        a, b, c, d = self._video.display_matrix
        is_turned = abs(b) > abs(a)
        sides = Fraction(frame.height), frame.width * self._video.pixel_aspect
        shown = (sides[1], sides[0]) if is_turned else sides
        covering = _covering(*shown, self._framing)
        height, width = reversed(covering) if is_turned else covering
        # FFmpeg scales fastest, but would blend fields, and the colours that alpha hides.
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if has_alpha or frame.interlaced_frame or height * width > frame.height * frame.width:
            height, width = frame.height, frame.width
        pixels = self._rgba(frame, height, width)[:: 2 if frame.interlaced_frame else 1]
        pixels = pixels.swapaxes(0, 1) if is_turned else pixels
        down, across = (b, c) if is_turned else (d, a)
        pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        picture = on_white(Image.fromarray(pixels))
        stretch = shown[1] / shown[0] * picture.height / picture.width
        return framed(picture, self._framing, stretch)

    def _rgba(self, frame: av.VideoFrame, height: int, width: int) -> NDArray[np.uint8]:
        if frame.colorspace in (_UNSPECIFIED, _RESERVED):
            is_hd = frame.width >= 1280 or frame.height > 576
            frame.colorspace = _BT709 if is_hd else _UNSPECIFIED
        tags = frame.color_trc, frame.color_primaries
        is_standard = not needs_conversion(*tags)
        layout = "rgba" if is_standard else "rgba64le"
        scaled = self._scaler.reformat(frame, width, height, layout, interpolation=_SCALING)
        pixels: NDArray[Any] = scaled.to_ndarray()
        return pixels if is_standard else to_standard(pixels, *tags)


def _covering(height: Fraction | int, width: Fraction | int, framing: Framing) -> tuple[int, int]:
    """Return the smallest size of this aspect ratio that covers the framing. Halves round up."""
    scale = max(Fraction(framing.height) / height, Fraction(framing.width) / width)
    return (2 * height * scale + 1) // 2, (2 * width * scale + 1) // 2

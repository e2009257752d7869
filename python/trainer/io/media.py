"""Write clips as videos and pictures. A clip is a uint8 array [frames, height, width, 3]."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from trainer.io.files import atomically

Clip = NDArray[np.uint8]
# The frame rate of URSA's videos.
FPS = 12

_GAP = 2
_FRAMES_IN_A_PREVIEW = 4
_SMALLEST_PREVIEW = 64
_SMALLEST_PANEL_CELL, _LARGEST_PANEL_CELL = 32, 160
# Colour tags, as FFmpeg numbers them.
_BT709, _BT601, _LIMITED_RANGE = 1, 6, 1


def write_clip(path: Path, clip: Clip, fps: int) -> None:
    """Write MP4, GIF, WebP or PNG, by suffix. A PNG has the frames side by side."""
    with atomically(path) as draft:
        if path.suffix == ".mp4":
            _write_mp4(draft, clip, fps)
        elif path.suffix == ".gif":
            first, *rest = map(Image.fromarray, clip)
            # A GIF counts in hundredths of a second, so its delays vary to keep the rate.
            delays = (10 * np.diff((np.arange(len(clip) + 1) * 100 / fps).round())).tolist()
            first.save(draft, "GIF", save_all=True, append_images=rest, duration=delays, loop=0)
        elif path.suffix == ".webp":
            first, *rest = map(Image.fromarray, clip)
            delay = round(1000 / fps)
            first.save(draft, "WEBP", save_all=True, append_images=rest, duration=delay, quality=90)
        else:
            Image.fromarray(np.concatenate(clip, axis=1)).save(draft, "PNG")


def write_preview(path: Path, clips: Sequence[Clip]) -> None:
    """Write one PNG: images side by side, or a row of a few frames for each video."""
    stacked = np.stack(clips)
    frames = stacked.shape[1]
    shown = np.linspace(0, frames - 1, min(frames, _FRAMES_IN_A_PREVIEW)).round().astype(int)
    grid = stacked[:, shown] if frames > 1 else stacked.swapaxes(0, 1)
    with atomically(path) as draft:
        tile(grid, zoom=max(1, _SMALLEST_PREVIEW // stacked.shape[2])).save(draft, "PNG")


def write_panels(stem: Path, panels: Mapping[str, NDArray[np.uint8]]) -> Path:
    """Write titled grids of clips, [rows, columns, *clip], side by side in a GIF or PNG."""
    _, _, frames, height, _, _ = next(iter(panels.values())).shape
    zoom, shrink = max(1, _SMALLEST_PANEL_CELL // height), max(1, height // _LARGEST_PANEL_CELL)
    sheets = [
        _titled(
            {
                title: tile(clips[:, :, frame], zoom).reduce(shrink)
                for title, clips in panels.items()
            }
        )
        for frame in range(frames)
    ]
    path = stem.with_suffix(".gif" if frames > 1 else ".png")
    # A clip of a few frames is slowed down, to last a second.
    write_clip(path, np.stack(sheets), fps=min(frames, FPS))
    return path


def tile(grid: NDArray[np.uint8], zoom: int = 1) -> Image.Image:
    """Join [rows, columns, height, width, 3] into one picture, with white lines between cells."""
    cells = grid.repeat(zoom, axis=2).repeat(zoom, axis=3)
    cells = np.pad(cells, [(0, 0), (0, 0), (0, _GAP), (0, _GAP), (0, 0)], constant_values=255)
    rows, columns, height, width, _ = cells.shape
    sheet = cells.swapaxes(1, 2).reshape(rows * height, columns * width, 3)
    return Image.fromarray(sheet[:-_GAP, :-_GAP])


def _titled(panels: Mapping[str, Image.Image]) -> Clip:
    margin, heading, font = 12, 36, ImageFont.load_default(20)
    width, height = next(iter(panels.values())).size
    width = max(width, *(math.ceil(font.getlength(title)) for title in panels))
    size = (margin + len(panels) * (width + margin), heading + height + margin)
    sheet = Image.new("RGB", size, "white")
    for index, (title, panel) in enumerate(panels.items()):
        left = margin + index * (width + margin)
        ImageDraw.Draw(sheet).text((left, 8), title, "black", font)
        sheet.paste(panel, (left, heading))
    return np.asarray(sheet)


def _write_mp4(path: Path, clip: Clip, fps: int) -> None:
    import av

    # Players want yuv420p, which wants even sides.
    clip = np.pad(clip, [(0, 0), (0, clip.shape[1] % 2), (0, clip.shape[2] % 2), (0, 0)], "edge")
    # An absolute path cannot begin with the name of a protocol.
    name, index_first = str(path.absolute()), {"movflags": "+faststart"}
    with av.open(name, "w", format="mp4", container_options=index_first) as container:
        # Without cpu-independent, the same clip can come out differently from call to call.
        options = {"crf": "18", "x264-params": "cpu-independent=1"}
        video = container.add_stream("libx264", rate=fps, options=options)
        codec = video.codec_context
        codec.height, codec.width, codec.pix_fmt = clip.shape[1], clip.shape[2], "yuv420p"
        # Tagged BT.601, in limited range, suits players and also the readers that ignore tags.
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        codec.color_primaries = codec.color_trc = _BT709
        for pixels in clip:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU601", dst_color_range="MPEG"
            )
            container.mux(video.encode(frame))
        container.mux(video.encode())

"""Reference data, and videos whose every frame can be told apart."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch

import trainer
from trainer.recipes.ursa.toys import shapes

CPU = torch.device("cpu")
GOLDEN = Path(__file__).parents[1] / "data/ursa-media"
DEMO = Path(trainer.__file__).parent / "demo"
VIDEO_TEACHER = DEMO / "video_teacher"


def demo_grid(number):
    return shapes.draw_clip(shapes.SUBJECTS[number], np.random.default_rng(number))


def write_video(path, frames, *, times=None, codec=None, prepare=None, options=None, rate=25):
    """Without loss, unless a codec is named. `times` are in hundredths of a second."""
    has_alpha = frames[0].shape[-1] == 4
    lossless = ("png", "rgba") if has_alpha else ("libx264rgb", "rgb24")
    name, pixel_format = codec or lossless
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        settings = options or ({"crf": "0", "g": "10"} if name == "libx264rgb" else {})
        stream = container.add_stream(name, rate=rate, options=settings)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames[0].shape[:2], pixel_format
        tick = Fraction(1, 100) if times else 1 / Fraction(rate)
        codec.time_base, codec.thread_count = tick, 1
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if has_alpha else "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def counting(count, height=16, width=16):
    """Frame n is grey 5n, counting round."""
    return [np.full((height, width, 3), number % 50 * 5, np.uint8) for number in range(count)]


def numbers(clip):
    return (clip.mean((1, 2, 3)) / 5).round().astype(int).tolist()


def noise(*size, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)

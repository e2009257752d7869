"""Read pictures and animations as a viewer shows them: upright, in sRGB, and on white."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageSequence, UnidentifiedImageError

from trainer.io.limits import MAX_PICTURE_PIXELS

# Pillow knows more, but would hand PostScript to an interpreter.
_FORMATS = {"JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF"}
# The further frames of a JPEG or TIFF are depth maps, thumbnails or pages.
_ANIMATED_FORMATS = {"GIF", "PNG", "WEBP", "AVIF"}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Pillow rejects a PNG whose comments are long or faulty, so it is shown only these chunks.
_USED_PNG_CHUNKS = b"IHDR PLTE IDAT IEND tRNS acTL fcTL fdAT eXIf iCCP".split()
# Pillow does not read the primaries and transfer curve, which mark a PNG or AVIF as HDR.
_COLOUR_TAGS = re.compile(rb"\0\0\0\x04cICP(.)(.)|colrnclx\0(.)\0(.)", re.DOTALL)
_HEAD_BYTES = 2**16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Browsers show a frame for 100 ms if it asks for 10 ms or less.
_NO_DELAY, _USUAL_DELAY = 10, 100
# Pillow's decoders raise all of these.
_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, SyntaxError, struct.error),
    *(LookupError, ArithmeticError, RuntimeError),
)

# We have a limit of our own, and use only one EXIF tag.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")

Cause = Literal["missing", "unreadable", "short", "damaged", "unsupported", "oversized"]
Levels = NDArray[np.floating]

# Transfer curves, numbered as in ITU-T H.273.
_PQ, _HLG = 16, 18
# Matrices from linear light in other primaries, by their H.273 number, to BT.709.
_TO_BT709 = {
    # BT.2020
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    # Display P3
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_SCREEN_GAMMA = 2.4
# In cd/m², by BT.2408: white paper, and the highlight that becomes the screen's white.
_PAPER_WHITE, _PEAK = 203, 1000
# Light up to this share of paper white is kept as it is.
_KNEE = 0.5
# A whole photo in floats would take gigabytes.
_ROWS_AT_ONCE = 128


class UnusableError(Exception):
    """A file cannot be used as a picture or clip."""

    def __init__(self, path: Path, cause: Cause, why: str) -> None:
        super().__init__(f"{path}: {why}")
        self.path, self.cause, self.why = path, cause, why


@contextmanager
def blaming_file(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Turn what Pillow raises for a bad file, and the `damage` given, into an UnusableError."""
    try:
        if not path.is_file():
            raise UnusableError(path, "missing", "there is no such file")
        yield
    except Image.DecompressionBombError:
        why = f"it has more than {MAX_PICTURE_PIXELS:,} pixels, which is the limit"
        raise UnusableError(path, "oversized", why) from None
    except _DAMAGE + damage as error:
        # System errors have an errno and may be temporary. Pillow's have none.
        is_system = isinstance(error, OSError) and error.errno and not isinstance(error, damage)
        why = f"it cannot be read: {getattr(error, 'strerror', None) or error}"
        raise UnusableError(path, "unreadable" if is_system else "damaged", why) from None


def read_picture(path: Path) -> Image.Image:
    """Read a picture, or an animation's first frame, as it is shown."""
    with blaming_file(path), opened_picture(path) as stored:
        if stored is None:
            raise ValueError(f"it is none of {', '.join(sorted(_FORMATS))}")
        return as_shown(stored)


@contextmanager
def opened_picture(path: Path) -> Iterator[Image.Image | None]:
    """Open a picture without decoding it. Yield None if the file is not a picture."""
    Image.init()
    formats, stored = [name for name in Image.ID if name in _FORMATS], None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        with suppress(UnidentifiedImageError):
            is_png = head.startswith(_PNG_SIGNATURE)
            stored = Image.open(_without_comments(file) if is_png else file, formats=formats)
            if stored.format in ("PNG", "AVIF") and (tags := _COLOUR_TAGS.search(head)):
                primaries, transfer = b"".join(filter(None, tags.groups()))
                stored.info["colour_tags"] = transfer, primaries
        if stored and stored.width * stored.height > MAX_PICTURE_PIXELS:
            raise Image.DecompressionBombError
        yield stored


def _without_comments(png: BinaryIO) -> BinaryIO:
    png.seek(len(_PNG_SIGNATURE))
    kept, rest = [memoryview(_PNG_SIGNATURE)], memoryview(png.read())
    # A chunk is its length, its name, its content and a checksum.
    while (name := bytes(rest[4:8])).isalpha():
        end = int.from_bytes(rest[:4]) + 12
        if name in _USED_PNG_CHUNKS:
            kept.append(rest[:end])
        rest = rest[end:]
    return io.BytesIO(b"".join(kept))


def is_animation(stored: Image.Image) -> bool:
    return stored.format in _ANIMATED_FORMATS and getattr(stored, "is_animated", False)


def animation_frames(stored: Image.Image) -> Iterator[tuple[Fraction, Image.Image]]:
    """Yield the seconds for which each frame is shown, and the frame."""
    for number, frame in enumerate(ImageSequence.Iterator(stored)):
        # A PNG may begin with a picture for the viewers that cannot animate.
        if number or not stored.info.get("default_image"):
            shown = as_shown(frame)
            delay = frame.info.get("duration", 0)
            yield Fraction(delay if delay > _NO_DELAY else _USUAL_DELAY) / 1000, shown


def as_shown(stored: Image.Image) -> Image.Image:
    """Return a copy in 8-bit RGB, with the colour profile and orientation applied."""
    stored.load()  # Loading a TIFF applies and removes its orientation tag, so load first.
    picture = stored
    if picture.mode.startswith("I;16"):  # Converting would clip it, not scale it.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    if (tags := stored.info.get("colour_tags")) and needs_conversion(*tags):
        picture = Image.fromarray(to_standard(np.asarray(picture.convert("RGBA")), *tags))
    elif profile := stored.info.get("icc_profile"):
        # Viewers ignore a profile that is faulty.
        with suppress(ImageCms.PyCMSError):
            picture = _in_srgb(picture, profile)
    picture, turn = on_white(picture), None
    # ImageOps.exif_transpose would also rewrite the other tags, and fail on an odd one.
    with suppress(*_DAMAGE):
        turn = _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _in_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
    colours = picture.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB"))
    srgb = ImageCms.createProfile("sRGB")
    converted = ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
    assert converted is not None
    if picture.has_transparency_data:
        converted.putalpha(picture.convert("RGBA").getchannel("A"))
    return converted


def on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_standard(rgba: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """Convert an 8- or 16-bit picture to 8 bits in BT.709, and tone-map it if it is HDR.

    FFmpeg's scaler can do this too, but first spends seconds per file on a lookup table.
    """
    converted = np.empty(rgba.shape, np.uint8)
    for top in range(0, len(rgba), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        levels = rgba[rows] / np.float32(np.iinfo(rgba.dtype).max)
        levels[..., :3] = _standard_levels(levels[..., :3], transfer, primaries)
        converted[rows] = (255 * levels).round()
    return converted


def _standard_levels(levels: Levels, transfer: int, primaries: int) -> Levels:
    is_hdr = transfer in (_PQ, _HLG)
    light: Levels
    if is_hdr:
        light = (_pq_light if transfer == _PQ else _hlg_light)(levels) / _PAPER_WHITE
    else:
        light = levels**_SCREEN_GAMMA
    if primaries in _TO_BT709:
        light = light @ np.array(_TO_BT709[primaries], np.float32).T
    if is_hdr:
        light = _with_soft_highlights(light)
    return light.clip(0, 1) ** (1 / _SCREEN_GAMMA)


def _pq_light(levels: Levels) -> Levels:
    """Convert PQ levels to cd/m², by table 4 of BT.2100."""
    root = levels ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return 10_000 * ratio ** (8192 / 1305)


def _hlg_light(levels: Levels) -> Levels:
    """Convert HLG levels to cd/m² on a screen that reaches the peak, by table 5 of BT.2100."""
    bright = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(levels <= 0.5, levels**2 / 3, bright)
    return _PEAK * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2


def _with_soft_highlights(light: Levels) -> Levels:
    """Compress light between the knee and the peak to below 1, keeping each pixel's hue."""
    brightest = np.maximum(light.max(-1, keepdims=True), _KNEE)
    excess, bend = brightest - _KNEE, 1 / (1 - _KNEE) - 1 / (_PEAK / _PAPER_WHITE - _KNEE)
    return light * (_KNEE + excess / (1 + bend * excess)) / brightest

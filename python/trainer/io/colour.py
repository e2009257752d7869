"""HDR and wide-gamut pixels to the colours of an ordinary screen.

FFmpeg's scaler can do this too, but first spends seconds per file on a lookup table.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Levels = NDArray[np.floating]

# Transfer curves, numbered as in ITU-T H.273.
_PQ, _HLG = 16, 18
# From linear light in a set of primaries, by its number, to that in BT.709's.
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


def needs_conversion(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_standard(rgba: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint8]:
    """Convert an 8- or 16-bit picture to 8 bits in BT.709, and tone-map it if it is HDR."""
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
    """BT.2100, table 4. In cd/m²."""
    root = levels ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    return 10_000 * ratio ** (8192 / 1305)


def _hlg_light(levels: Levels) -> Levels:
    """BT.2100, table 5. In cd/m², on a screen that reaches the peak."""
    bright = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(levels <= 0.5, levels**2 / 3, bright)
    return _PEAK * scene * (scene @ _BT2020_LUMINANCE)[..., None] ** 0.2


def _with_soft_highlights(light: Levels) -> Levels:
    """Fit the light between the knee and the peak below 1. A pixel's channels scale together."""
    brightest = np.maximum(light.max(-1, keepdims=True), _KNEE)
    excess, bend = brightest - _KNEE, 1 / (1 - _KNEE) - 1 / (_PEAK / _PAPER_WHITE - _KNEE)
    return light * (_KNEE + excess / (1 + bend * excess)) / brightest

"""Compute the statistics of barcodes, for both engines. No value depends on the order of the bars."""

import math

import numpy as np

from tda.features.cpu.jit import as_input, as_int, kernel, kernel_helper
from tda.features.packed import TICKS
from tda.features.settings import BARCODE_NAMES

_BAR_DTYPE = np.dtype([("birth", np.float32), ("death", np.float32)])  # a constant stride lets loops vectorize
_BIRTH, _DEATH = 0, 1
_ENTROPY_UNIT = 2.0**-56  # entropy is below log(512**2) < 2**4, so a sum of these units fits in 63 bits


def compute_bar_statistics(bars: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Return float32 [barcodes, 19], in the order of BARCODE_NAMES.

    `bars` is [bars, 2]: births and deaths, each a float32 `1 - w`, of finite bars of positive length. `spans` is
    [barcodes, 2, 2]: the start and end indices in `bars`, for H0 and H1.
    """
    statistics = np.empty((len(spans), len(BARCODE_NAMES)), np.float32)
    _describe_barcodes(as_input(bars, np.float32).view(_BAR_DTYPE).ravel(), as_input(spans, np.int64), statistics)
    return statistics


@kernel_helper
def _scale_to_ticks(distance: np.float32) -> int:
    return as_int(np.int32(distance * np.float32(TICKS)))  # through int32, which the compiler vectorizes


@kernel_helper
def _get_length_ticks(bars: np.ndarray, index: int) -> int:
    return _scale_to_ticks(bars[index].death - bars[index].birth)


@kernel_helper
def _describe_lengths(bars: np.ndarray, out: np.ndarray) -> None:
    """Write the sum, mean, variance, entropy and count to `out`. Integer sums make them independent of bar order."""
    total = 0
    for index in range(len(bars)):
        total += _get_length_ticks(bars, index)
    count = max(len(bars), 1)
    center = total // count
    squares = entropy = 0  # fewer than 2**17 bars with a variance of at most 2**46 ticks
    for index in range(len(bars)):
        length = _get_length_ticks(bars, index)
        squares += (length - center) * (length - center)
    for index in range(len(bars)):  # a separate loop, so that the calls of log do not slow the one above
        fraction = _get_length_ticks(bars, index) / total
        entropy += as_int(-fraction * math.log(fraction) / _ENTROPY_UNIT)
    center_error = (total - center * count) / count
    out[0] = total / TICKS
    out[1] = total / count / TICKS
    out[2] = (squares / count - center_error * center_error) / TICKS / TICKS
    out[3] = entropy * _ENTROPY_UNIT
    out[4] = len(bars)


@kernel_helper
def _find_longest_bar(bars: np.ndarray) -> tuple[float, float]:
    """Return the birth and death of the longest bar. Ties go to the earliest birth."""
    max_key = TICKS  # an empty bar at 0
    for index in range(len(bars)):
        max_key = max(max_key, _get_length_ticks(bars, index) << 32 | TICKS - _scale_to_ticks(bars[index].birth))
    birth = TICKS - (max_key & 0xFFFFFFFF)
    return birth / TICKS, (birth + (max_key >> 32)) / TICKS


@kernel_helper
def _count_between(bars: np.ndarray, endpoint: int, low: float, high: float) -> int:
    """Count the bars whose `endpoint`, _BIRTH or _DEATH, is from `low` to `high`."""
    count = 0
    for index in range(len(bars)):
        time = bars[index].death if endpoint == _DEATH else bars[index].birth
        count += (time >= np.float32(low)) & (time <= np.float32(high))
    return count


@kernel
def _describe_barcodes(bars: np.ndarray, spans: np.ndarray, statistics: np.ndarray) -> None:
    for index in range(len(spans)):
        h0, h1 = bars[spans[index, 0, 0] : spans[index, 0, 1]], bars[spans[index, 1, 0] : spans[index, 1, 1]]
        out = statistics[index]
        _describe_lengths(h0, out[0:5])
        _describe_lengths(h1, out[5:10])
        _, out[10] = _find_longest_bar(h0)
        out[11], out[12] = _find_longest_bar(h1)
        out[13] = _count_between(h0, _DEATH, 0.75, 1.0)
        out[14] = _count_between(h0, _DEATH, 0.5, 1.0)
        out[15] = _count_between(h0, _DEATH, 0.0, 0.25)
        out[16] = _count_between(h1, _BIRTH, 0.25, 1.0)
        out[17] = _count_between(h1, _BIRTH, 0.0, 0.95)
        out[18] = _count_between(h1, _BIRTH, 0.0, 0.7)

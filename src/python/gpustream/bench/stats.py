"""Percentiles, and 95% intervals for ratios between two arms.

Arms see the same arrivals, and neighbouring requests queue behind each other. So the bootstrap
resamples runs of consecutive samples, and takes the same runs from both arms.
"""

from __future__ import annotations

import functools
import math
import operator
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

Interval = tuple[float, float]

#: With fewer, the p99 rests on under five requests, and its interval misses too often.
FEWEST_FOR_P99 = 500
FEWEST_INDEPENDENT = 250

_Z = 1.96
_BLOCKS = 50
_RESAMPLES = 1000


def percentile(values: Iterable[float], percent: float) -> float:
    """The smallest value that at least `percent` of the values do not exceed."""
    ordered = sorted(values)
    return ordered[_rank(len(ordered), percent) - 1]


def count_independent(samples: int, busy_periods: int) -> int:
    """What the samples are worth. A queue's memory lasts the square of its mean busy period."""
    return busy_periods**2 // samples


def are_enough(samples: int, independent: int | None) -> bool:
    return samples >= FEWEST_FOR_P99 and (independent is None or independent >= FEWEST_INDEPENDENT)


def p99_interval(values: Sequence[float], independent: int) -> Interval | None:
    """For the p99 of `values`: two of them, with ranks by Wilson's interval. None if too few."""
    if not are_enough(len(values), independent):
        return None
    widening = _Z**2 / independent
    middle = (0.99 + widening / 2) / (1 + widening)
    half = math.sqrt(0.99 * 0.01 * widening + widening**2 / 4) / (1 + widening)
    ordered = sorted(values)
    return percentile(ordered, 100 * (middle - half)), percentile(ordered, 100 * (middle + half))


def p99_ratio_interval(
    arm: Sequence[float], baseline: Sequence[float], independent: int | None = None
) -> Interval | None:
    """For the p99 of `arm` over that of `baseline`, in order of arrival. None if too few."""
    if not are_enough(len(arm), independent):
        return None
    ratios = map(operator.truediv, _resampled_p99s(arm), _resampled_p99s(baseline))
    return _interval(ratios, percentile(arm, 99) / percentile(baseline, 99))


def sum_ratio_interval(arm: Sequence[float], baseline: Sequence[float]) -> Interval:
    """For the sum of `arm` over that of `baseline`, each in order of time."""
    ratios = map(operator.truediv, _resampled_sums(arm), _resampled_sums(baseline))
    return _interval(ratios, sum(arm) / sum(baseline))


def _rank(count: int, percent: float) -> int:
    return max(1, math.ceil(count * percent / 100))


def _interval(resampled: Iterable[float], estimate: float) -> Interval:
    ordered = sorted(resampled)
    return min(estimate, percentile(ordered, 2.5)), max(estimate, percentile(ordered, 97.5))


def _block_numbers(count: int) -> list[int]:
    blocks = min(count, _BLOCKS)
    return [index * blocks // count for index in range(count)]


@functools.cache
def _draws(blocks: int) -> list[list[int]]:
    """How often each resample takes each block. Fixed, so that the same samples give one answer."""
    generator = random.Random(0)
    drawn = (Counter(generator.choices(range(blocks), k=blocks)) for _ in range(_RESAMPLES))
    return [[counts[block] for block in range(blocks)] for counts in drawn]


def _resampled_p99s(values: Sequence[float]) -> Iterator[float]:
    numbers = _block_numbers(len(values))
    sizes = list(Counter(numbers).values())
    slowest_first = sorted(zip(values, numbers, strict=True), reverse=True)
    for weights in _draws(len(sizes)):
        count = sum(map(operator.mul, weights, sizes))
        slower = count - _rank(count, 99)
        for value, block in slowest_first:
            slower -= weights[block]
            if slower < 0:
                yield value
                break


def _resampled_sums(values: Sequence[float]) -> Iterator[float]:
    sums = [0.0] * min(len(values), _BLOCKS)
    for value, block in zip(values, _block_numbers(len(values)), strict=True):
        sums[block] += value
    return (sum(map(operator.mul, weights, sums)) for weights in _draws(len(sums)))

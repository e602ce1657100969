"""pass@k, and 95% intervals that treat the tasks as the sample."""

import math
import statistics
from collections.abc import Sequence

from scipy import special

_Z = statistics.NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance of a pass among k samples drawn without replacement (Chen et al. 2021)."""
    if not 1 <= k <= samples:
        raise ValueError(f"pass@{k} needs at least {k} samples, not {samples}")
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean_interval(scores: Sequence[float], samples: int = 1) -> Interval:
    """Wilson's interval, at the number of coin flips that would vary as these scores do.

    That number lies between one per task and one per sample. It keeps the interval inside [0, 1],
    and of some width where no task or every task is passed.
    """
    tasks, mean = len(scores), statistics.fmean(scores)
    flips = float(tasks)
    if tasks > 1 and 0 < mean < 1:
        spread = statistics.variance(scores) / (mean * (1 - mean))
        flips = tasks / min(1, max(spread, 1 / samples))
    shrink = 1 + _Z**2 / flips
    centre = (mean + _Z**2 / (2 * flips)) / shrink
    radius = _Z * math.sqrt(mean * (1 - mean) / flips + (_Z / (2 * flips)) ** 2) / shrink
    return max(0.0, min(mean, centre - radius)), min(1.0, max(mean, centre + radius))


def paired_difference(
    before: Sequence[float], after: Sequence[float], samples: int = 1
) -> tuple[float, Interval]:
    """The mean gain on the same tasks, with Student's interval.

    The spread counts one more reply that changed, as Agresti and Min (2005) do, so that the
    interval has some width even where every task gains the same.
    """
    gains = [new - old for old, new in zip(before, after, strict=True)]
    tasks, mean = len(gains), statistics.fmean(gains)
    if tasks < 2:
        return mean, (-1.0, 1.0)
    variance = statistics.variance(gains) + 1 / samples**2 / (tasks - 1)
    radius = float(special.stdtrit(tasks - 1, 0.975)) * math.sqrt(variance / tasks)
    return mean, (max(-1.0, mean - radius), min(1.0, mean + radius))

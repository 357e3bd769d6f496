"""Pass rates over cases that were each tried several times. A case is (passes, trials)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from math import comb, hypot, sqrt
from statistics import NormalDist, fmean

Tally = tuple[int, int]

ALPHA = 0.035  # Below 5%, so that false verdicts stay under that in a finite series too.
Z = 1.959964
T_FEW = (12.706, 4.303, 3.182, 2.776, 2.571)  # Student's t at 97.5%, for 1 to 5 degrees of freedom.
MAX_EXACT = 100  # With more cases that differ, the normal curve is as good as the exact test.


def pass_k(cases: Sequence[Tally], k: int) -> float:
    """The chance that `k` trials of a case all pass, averaged over the cases."""
    return fmean(comb(passes, k) / comb(trials, k) for passes, trials in cases)


def interval(cases: Sequence[Tally]) -> tuple[float, float]:
    """Wilson's 95% interval, for as many independent trials as these clusters are worth."""
    count, total = len(cases), sum(trials for _, trials in cases)
    rate = sum(passes for passes, _ in cases) / total
    squares = sum((passes - rate * trials) ** 2 for passes, trials in cases)
    size = float(count)
    if squares > 1e-9:
        variance = squares / total**2 * count / (count - 1)
        size = max(count, min(total, rate * (1 - rate) / variance) * (Z / _t(count - 1)) ** 2)
    middle = (rate + Z**2 / (2 * size)) / (1 + Z**2 / size)
    half = Z * sqrt(rate * (1 - rate) / size + (Z / (2 * size)) ** 2) / (1 + Z**2 / size)
    return max(0.0, min(rate, middle - half)), min(1.0, max(rate, middle + half))


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean difference. It holds 0 unless an exact test agrees."""
    count = len(differences)
    if count < 2:
        return -1.0, 1.0
    mean = fmean(differences)
    # The added 1 keeps cases that all moved alike from looking certain.
    squares = sum((each - mean) ** 2 for each in differences) + 1
    half = _t(count - 1) * sqrt(squares / (count - 1) / count)
    low, high = max(-1.0, mean - half), min(1.0, mean + half)
    if (low > 0 or high < 0) and _may_be_chance(differences):
        return min(low, 0.0), max(high, 0.0)
    return low, high


def _may_be_chance(differences: Sequence[float]) -> bool:
    """The sign-flip test: between equal systems, each difference was as likely to be negative."""
    steps = [step for each in differences if (step := round(each * 60))]
    if len(steps) > MAX_EXACT:
        return 2 * NormalDist().cdf(-abs(sum(steps)) / hypot(*steps)) > ALPHA
    ways = Counter({0: 1})
    for step in steps:
        before, ways = ways, Counter()
        for total, number in before.items():
            ways[total + step] += number
            ways[total - step] += number
    extreme = sum(number for total, number in ways.items() if abs(total) >= abs(sum(steps)))
    return extreme > ALPHA * (1 << len(steps))


def _t(freedom: int) -> float:
    if freedom <= len(T_FEW):
        return T_FEW[freedom - 1]
    return Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5559 / freedom**3  # Cornish-Fisher.

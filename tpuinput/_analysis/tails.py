"""Chernoff bounds on a partition's load under a shuffle. `run_needs.py` chooses the pools.

A SparseCore draws `r` rows from some pool. If a row gives one owner `x` entries, then for every `t`

    P(load >= L) <= mean(exp(t x)) ** r / exp(t L)

The mean is over the pool's real rows, so it includes long rows, stacks and sequences. Weights
change no count. A `Tail` sums the numerator over pools and owners, for each `t` of a grid, so two
tails merge by addition. `Tail.bound` takes the union over all SparseCores and steps, and solves for
`L`. The best `t` gives the least `L`.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from tpuinput._batch.id_batch import Array

# The best t is near sqrt(2 log(1 / chance) / variance). Missing it by one step costs under 2%.
GRID = 12.0 / 1.5 ** np.arange(32)
_LARGEST_EXPONENT = 600.0  # Past this a term would overflow, and its t is of no use.


@dataclass
class Tail:
    """The logarithm of that sum for each `t`, and the pools that it is over."""

    logs: Array = field(default_factory=lambda: np.full(len(GRID), -np.inf))
    pools: float = 0

    def add(self, growth: Array, rows: int, weights: Array) -> None:
        """Adds pools, from `[t, pool, owner]`: the mean of `exp(t x) - 1` over a pool's rows."""
        logs = (rows * np.log1p(growth) + np.log(weights)[:, None]).reshape(len(GRID), -1)
        top = logs.max(axis=1)
        # A term that would underflow is slow to compute, and too small to change the sum.
        terms = np.exp(np.maximum(logs - top[:, None], -_LARGEST_EXPONENT))
        self.merge(Tail(top + np.log(terms.sum(axis=1)), float(weights.sum())))

    def merge(self, other: "Tail") -> None:
        self.logs, self.pools = np.logaddexp(self.logs, other.logs), self.pools + other.pools

    def bound(self, draws: float, chance: float, exponents: Array = GRID) -> float:
        """Returns a load that `draws` SparseCore-steps pass with at most `chance`."""
        if not self.pools:
            return 0
        passed = (self.logs + math.log(draws / self.pools / chance)) / exponents
        return float(passed.min())


def growth_of(histograms: Array, sizes: Array, rows: Array) -> Array:
    """Returns `[t, pool, owner]`.

    `histograms` is `[bin, pool, owner]`: how many of a pool's `rows` gave the owner `sizes[bin]`.
    """
    terms = np.expm1(np.minimum(GRID[:, None] * sizes, _LARGEST_EXPONENT))
    # Not a matrix product: BLAS would start threads that spin beside the reader's.
    growth: Array = np.einsum("tb,bpo->tpo", terms, histograms / rows[:, None])
    return growth


def usable(largest: int) -> Array:
    """Returns the exponents of `GRID`, with those that `growth_of` had to cut made useless."""
    return np.where(GRID * largest * 1.1 < _LARGEST_EXPONENT, GRID, np.finfo(float).tiny ** 0.5)

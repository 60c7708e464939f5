"""Exact softmax gradient ascent on a contextual bandit: the inner loop of a DynPG stage."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import kernel

_TILE = 64  # states stepped together, in L1 cache and across SIMD lanes
_SMALL = 1 / 16  # up to here the series for exp below is exact to rounding
_REFRESH = 128  # steps between true exponentials, so that rounding cannot build up


@kernel
def ascend(start: int, stop: int, logits: Array, q: Array, rates: Array, steps: int) -> None:
    """Take `steps` steps `logits += rates * pi * advantage`, in place.

    States do not interact, so each tile runs all its steps at once. While steps are small,
    exp(logits) is updated by a short series, which vectorises where `exp` does not.

    Args:
        start: First state.
        stop: One past the last state.
        logits: [S, A].
        q: [S, A], -inf for illegal actions.
        rates: [S], the step size times the state's weight.
        steps: Number of steps.
    """
    actions = q.shape[1]
    for first in range(start, stop, _TILE):
        width = min(_TILE, stop - first)
        theta, odds = np.empty((actions, width)), np.empty((actions, width))
        gain = np.empty((actions, width))
        total, mean = np.empty(width), np.empty(width)
        largest = 0.0
        for i in range(width):
            top = -np.inf
            for a in range(actions):
                top = max(top, q[first + i, a])
            for a in range(actions):
                legal = q[first + i, a] > -np.inf
                theta[a, i] = logits[first + i, a] if legal else -np.inf
                gain[a, i] = rates[first + i] * (q[first + i, a] - top) if legal else 0.0
                largest = max(largest, -gain[a, i] / 4)
        refresh = _REFRESH if largest <= _SMALL else 1

        for done in range(0, steps, refresh):
            for i in range(width):
                top = -np.inf
                for a in range(actions):
                    top = max(top, theta[a, i])
                for a in range(actions):
                    odds[a, i] = np.exp(theta[a, i] - top)
            for _ in range(min(refresh, steps - done)):
                for i in range(width):
                    total[i], mean[i] = odds[0, i], odds[0, i] * gain[0, i]
                for a in range(1, actions):
                    for i in range(width):
                        total[i] += odds[a, i]
                        mean[i] += odds[a, i] * gain[a, i]
                for i in range(width):
                    total[i] = 1.0 / total[i]
                    mean[i] *= total[i]
                for a in range(actions):
                    for i in range(width):
                        d = odds[a, i] * total[i] * (gain[a, i] - mean[i])
                        theta[a, i] += d
                        d2 = d * d
                        low = (1 + d * (1 / 2)) + d2 * (1 / 6 + d * (1 / 24))
                        high = (1 / 120 + d * (1 / 720)) + d2 * (1 / 5040 + d * (1 / 40320))
                        odds[a, i] += odds[a, i] * d * (low + d2 * d2 * high)

        for i in range(width):
            for a in range(actions):
                if q[first + i, a] > -np.inf:
                    logits[first + i, a] = theta[a, i]

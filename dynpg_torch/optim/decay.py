"""Step sizes that fall like n^-q, and the convergence rates they give."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class PowerDecay(LRScheduler):
    """Sets the size of step n = 1, 2, ... to ``lr * n ** -exponent``.

    Call ``step()`` after every optimiser step; in Lightning, use ``"interval": "step"``.

    Args:
        optimizer: The optimiser, whose ``lr`` is the first step size.
        exponent: q. The convergence theorems need it in (1/2, 1); 0 keeps the step constant.
        last_epoch: The number of steps already taken minus one, as in every torch scheduler.
    """

    def __init__(self, optimizer: Optimizer, exponent: float, last_epoch: int = -1) -> None:
        if not 0 <= exponent <= 1:
            raise ValueError(
                f"exponent must lie in [0, 1], got {exponent}: the step size is lr * n ** -exponent"
                ", and a faster decay stops short of the minimum."
            )
        self.exponent = exponent
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        """Return each parameter group's step size for the coming step."""
        return [first * (self.last_epoch + 1) ** -self.exponent for first in self.base_lrs]


def best_step_exponent(beta: float) -> float:
    """Return the decay exponent 2 beta / (4 beta - 1), which maximises `convergence_rate`.

    At beta = 1/2 it is 1, the limit of the exponents that the theorems allow.
    """
    _check_beta(beta)
    return 2 * beta / (4 * beta - 1)


def convergence_rate(beta: float, exponent: float | None = None) -> float:
    """Return r such that the gap of SGD or heavy ball falls almost as fast as n^-r.

    This is Klein 2024, Theorems 6.2 and 6.3.

    Args:
        beta: The gradient-domination exponent, in [1/2, 1].
        exponent: The decay exponent of the step size, in [1/2, 1]. The default is the best one,
            for which r = 1 / (4 beta - 1).
    """
    _check_beta(beta)
    if exponent is None:
        exponent = best_step_exponent(beta)
    if not 0.5 <= exponent <= 1:
        raise ValueError(f"The theorems give a rate for exponents in [1/2, 1], got {exponent}.")
    limit_from_flatness = math.inf if beta == 0.5 else (1 - exponent) / (2 * beta - 1)
    return min(2 * exponent - 1, limit_from_flatness)


def _check_beta(beta: float) -> None:
    if not 0.5 <= beta <= 1:
        raise ValueError(f"beta must lie in [1/2, 1], got {beta}.")

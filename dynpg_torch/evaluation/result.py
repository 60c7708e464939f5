"""The answer of `evaluate`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Evaluation:
    """A policy's expected discounted return from the problem's initial distribution.

    Attributes:
        value: The return.
        stderr: Its standard error; 0 when it is exact.
        gap: The optimal value less `value`, or None without a model.
        episodes: The number of episodes sampled; 0 when it is exact.
    """

    value: float
    stderr: float
    gap: float | None = None
    episodes: int = 0

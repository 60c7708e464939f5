"""The base class for users' own batched problems."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from dynpg_torch.problems.problem import Problem


class Simulator(Problem, ABC):
    """A problem that can be stepped from any state, many states at once.

    A subclass sets `horizon`, `discount`, `observation_space` and `action_space`, and defines
    `reset` and `step`. It holds no episode state, and draws all its randomness from `generator`.

    Attributes:
        stop_action: In a stopping problem with a horizon and two actions, the one that stops.
            Training does not need it; it adds the stopping boundary to TensorBoard.
    """

    stop_action: int | None = None
    # Sums of a few states and rewards under fixed noise, left by `check_simulator`.
    _probe: tuple[float, ...] = ()

    @abstractmethod
    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """Initial states [n, ...]."""

    @abstractmethod
    def step(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take actions [n, ...] at time `t`: next states [n, ...], rewards [n], terminated [n]."""

    def observe(self, state: Tensor, t: int) -> Any:
        """What the policy sees of states [n, ...]; by default, the states themselves."""
        return state

    def action_mask(self, state: Tensor, t: int) -> Tensor | None:
        """Legal actions as bool [n, A], or None if all are legal."""
        return None

    def sample_states(self, n: int, t: int, generator: torch.Generator) -> Tensor | None:
        """States [n, ...] to train time `t` on, or None to find them by rolling in."""
        return None

    def signature(self) -> dict[str, Any]:
        """Plain values that tell this problem from others, for checking a checkpoint."""
        sample = {"sample of states and rewards": list(self._probe)} if self._probe else {}
        return {**super().signature(), **sample}

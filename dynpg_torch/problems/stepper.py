"""Driving a simulator in a policy's terms, with every step counted and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynpg_torch.policies.actions import actions_of
from dynpg_torch.policies.observations import observations_of
from dynpg_torch.problems.simulator import Simulator

# A network's hidden layers stay in the cache at this many rows.
_ROWS_AT_ONCE = 4096


class OutOfStepsError(Exception):
    """The next call to `step` would pass the limit."""


@dataclass
class View:
    """What a policy sees of some states: packed observations [n, ...] and legal actions [n, A]."""

    x: Tensor
    mask: Tensor | None


def joined(views: Sequence[View]) -> View:
    """The rows of several views, of which only some may have masks."""
    x = torch.cat([view.x for view in views])
    some = next((view.mask for view in views if view.mask is not None), None)
    if some is None:
        return View(x, None)
    masks = [some.new_ones(len(v.x), some.shape[1]) if v.mask is None else v.mask for v in views]
    return View(x, torch.cat(masks))


def apply(network: Any, x: Tensor, t: Tensor | int | None = None) -> Tensor:
    """A network's outputs [n, k] on the CPU, without gradients and in bounded memory."""
    first = next(network.parameters(), None)
    device = (next(network.buffers()) if first is None else first).device
    rows = x.to(device).split(_ROWS_AT_ONCE)
    times = t.to(device).split(_ROWS_AT_ONCE) if isinstance(t, Tensor) else [t] * len(rows)
    with torch.no_grad():
        parts = list(map(network, rows, times))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).cpu()


def outputs_of(network: Any, view: View, t: int | None = None) -> Tensor:
    """The action head's outputs [n, k], with -inf for illegal actions."""
    outputs = apply(network, view.x, t)
    return outputs if view.mask is None else outputs.masked_fill(~view.mask, -math.inf)


def select(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` for a condition on the leading dimensions."""
    return torch.where(
        rows.view(*rows.shape, *[1] * (chosen.dim() - rows.dim())), chosen, otherwise
    )


class Stepper:
    """A simulator that takes raw actions and shows packed observations.

    Attributes:
        steps: The number of transitions drawn so far.
        limit: `step` raises `OutOfStepsError` rather than let `steps` pass this.
    """

    def __init__(self, problem: Simulator) -> None:
        self.problem = problem
        self.observations = observations_of(problem.observation_space)
        self.head = actions_of(problem.action_space)
        self.steps, self.limit = 0, math.inf

    def look(self, state: Tensor, t: int) -> View:
        """Observe states [n, ...]."""
        x, _ = self.observations.pack(self.problem.observe(state, t))
        if not _finite(x):
            raise ValueError(
                f"An observation at t={t} holds NaN or infinity. Check what reset, step and "
                "observe return, and that the states cannot grow without bound."
            )
        mask = self.problem.action_mask(state, t)
        if mask is not None and not bool((legal := mask.any(1)).all()):
            raise ValueError(
                f"action_mask leaves no legal action at t={t} in state {state[~legal][0].tolist()}."
                " Allow one action there, or terminate before that state."
            )
        return View(x, mask)

    def step(
        self, state: Tensor, raw: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take raw actions: next states [n, ...], float64 rewards [n], terminated flags [n]."""
        return self.act(state, self.head.to_space(raw), t, generator)

    def act(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Like `step`, for actions in the problem's own space."""
        if self.steps + len(state) > self.limit:
            raise OutOfStepsError
        self.steps += len(state)
        # States and actions are reused, so a `step` that writes in place gets copies.
        with torch.no_grad():
            after, reward, ended = self.problem.step(state.clone(), action.clone(), t, generator)
        if not _finite(reward):
            row = int((~reward.isfinite()).nonzero()[0])
            raise ValueError(
                f"step returned a reward of {float(reward[row])} at t={t}, for state "
                f"{state[row].tolist()} and action {action[row].tolist()}. Rewards must be "
                "finite, never NaN; forbid an action with action_mask."
            )
        return after, reward.double(), ended


def _finite(values: Tensor) -> bool:
    if not values.is_floating_point() or math.isfinite(values.sum()):
        return True
    return bool(values.isfinite().all())

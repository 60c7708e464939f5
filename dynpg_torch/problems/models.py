"""A whole model, over all its time steps, from arrays or from a list of outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.assembly import (
    Names,
    check_matrix,
    check_outcomes,
    with_payouts,
    with_rewards,
)
from dynpg_torch.problems.dynamics import Dynamics
from dynpg_torch.problems.layouts import as_matrix, check_layout, has_time_axis, plain
from dynpg_torch.runtime.memory import require_memory

Model = tuple[list[Dynamics], Names]
Labels = tuple[Sequence[Any] | None, Sequence[Any] | None]


@dataclass(frozen=True)
class Outcomes:
    """A model as parallel columns [n], one row per outcome of a move, in any order.

    States and actions count from 0. A move with no row is illegal, and a successor may repeat.
    """

    state: Array
    action: Array
    next_state: Array
    probability: Array
    reward: Array
    terminated: Array | None = None


def _names(states: int, actions: int, labels: Labels) -> Names:
    named: list[Sequence[Any]] = []
    for count, given, name in zip((states, actions), labels, ("state", "action"), strict=True):
        if given is not None and (len(given) != count or _repeats(given)):
            raise ValueError(f"{name}_names must hold {count} different names.")
        if given is None or isinstance(given, range):
            named.append(range(count) if given is None else given)
        else:
            named.append(given.tolist() if isinstance(given, np.ndarray) else list(given))
    return Names(named[0], named[1])


def _repeats(names: Sequence[Any]) -> bool:
    return not isinstance(names, range) and len(set(names)) < len(names)


def _mask(given: Any, names: Names) -> Array | None:
    if given is None:
        return None
    mask, shape = plain(given, "action_mask"), (len(names.states), len(names.actions))
    if getattr(mask, "shape", None) != shape or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"action_mask must hold True or False in the shape (S, A) = {shape}.")
    return mask.astype(bool)


def require_moves(states: int, actions: int) -> None:
    """Refuse a model whose highest state and action put it past the memory limit."""
    require_memory(
        40 * states * actions,
        f"A model of {states:,} states and {actions:,} actions",
        "Number the states and actions without gaps",
    )


def model_from_outcomes(outcomes: Outcomes, action_mask: Any, labels: Labels) -> Model:
    """Check listed outcomes and sort them into rows."""
    state, action, successor = (
        np.asarray(column, np.int64)
        for column in (outcomes.state, outcomes.action, outcomes.next_state)
    )
    if not len(state) or min(state.min(), action.min(), successor.min()) < 0:
        raise ValueError("A model needs at least one outcome, with states and actions from 0.")
    states = max(int(max(state.max(), successor.max())) + 1, len(labels[0] or ()))
    actions = max(int(action.max()) + 1, len(labels[1] or ()))
    require_moves(states, actions)
    names = _names(states, actions, labels)
    probability = np.asarray(outcomes.probability, np.float64)
    rows = state * actions + action
    listed = np.bincount(rows, minlength=states * actions).reshape(states, actions) > 0
    kept = np.flatnonzero(probability != 0)
    order = kept[np.argsort(rows[kept] * states + successor[kept], kind="stable")]
    starts = np.concatenate([[0], np.bincount(rows[kept], minlength=states * actions).cumsum()])
    ended = None if outcomes.terminated is None else np.asarray(outcomes.terminated, bool)[order]
    checked = check_outcomes(starts, successor[order], probability[order], ended, names)

    reward, mask = np.asarray(outcomes.reward, np.float64), _mask(action_mask, names)
    listed.ravel()[rows[reward == -np.inf]] = False
    mask = listed if mask is None else mask & listed
    return [with_payouts(checked, reward[order], mask, names)], names


def model_from_arrays(
    transitions: Any,
    rewards: Any,
    action_mask: Any,
    terminated: Any,
    horizon: int | None,
    layout: str | None,
    labels: Labels,
) -> Model:
    """Check arrays in any accepted layout. What does not vary with time is stored once."""
    layout = check_layout(layout)
    terminated = None if terminated is None else plain(terminated, "terminated")
    moves = _Timed(transitions, "transitions", horizon, has_time_axis)
    matrix, found = as_matrix(moves.at(0), layout, "transitions")
    shape = matrix.shape
    names = _names(shape[1], shape[0] // shape[1], labels)
    gains = _Timed(rewards, "rewards", horizon, lambda r: _timed_rewards(r, horizon, names))
    masks = _Timed(action_mask, "action_mask", horizon, lambda m: np.ndim(m) == 3)

    timed = moves.timed or gains.timed or masks.timed
    steps = horizon if horizon and timed else 1
    each = 8 * shape[0] + (12 * matrix.size if moves.timed else 0)
    require_memory(steps * each, f"A model of {steps:,} time steps", "Shorten the horizon")
    dynamics = []
    for t in range(steps):
        now = replace(names, t=t) if timed else names
        if t and moves.timed:
            matrix, found = as_matrix(moves.at(t), layout, "transitions")
            if matrix.shape != shape:
                raise ValueError(f"The transitions at time {t} differ in shape from those at 0.")
        if not t or moves.timed:
            checked = check_matrix(matrix, terminated, found, now)
        dynamics.append(with_rewards(checked, gains.at(t), _mask(masks.at(t), now), found, now))
    return dynamics, names


class _Timed:
    """An argument that may be constant, have a time axis, or be a function of time."""

    def __init__(
        self, given: Any, name: str, horizon: int | None, has_axis: Callable[[Any], bool]
    ) -> None:
        self.name = name
        absent = given is None and name == "action_mask"
        self.given = given if absent or callable(given) else plain(given, name)
        self.timed = callable(given) or (not absent and has_axis(self.given))
        if self.timed and horizon is None:
            raise ValueError(f"{name} varies with time, so the problem needs a horizon.")
        if self.timed and not callable(given) and len(self.given) != horizon:
            raise ValueError(f"{name} has {len(self.given)} time steps, but horizon is {horizon}.")

    def at(self, t: int) -> Any:
        if callable(self.given):
            return plain(self.given(t), self.name)
        return self.given[t] if self.timed else self.given


def _timed_rewards(rewards: Any, horizon: int | None, names: Names) -> bool:
    states, actions = len(names.states), len(names.actions)
    if isinstance(rewards, list) or rewards.ndim != 3:
        return has_time_axis(rewards)
    if rewards.shape == (horizon, states, actions) and horizon == states == actions > 1:
        raise ValueError(
            f"rewards has shape {rewards.shape}, which could be (H, S, A) or per transition. "
            "Pass `lambda t: rewards[t]` for the first, `lambda t: rewards` for the second."
        )
    per_transition = ((states, actions, states), (actions, states, states))
    return rewards.shape[1:] == (states, actions) and rewards.shape not in per_transition

"""Q for several actions at once, by rollouts that share their noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dynpg_torch.estimators.critic import Critic
from dynpg_torch.problems.stepper import Stepper, View, apply, select
from dynpg_torch.runtime.seeds import draw_seed

# Real-valued branches count as met once their distance is this share of its peak.
_MET = 1e-3
_COMPACT_BELOW = 0.85


@dataclass(frozen=True)
class Future:
    """What follows a stage's action: frozen networks, a step each, then a critic or nothing."""

    networks: Sequence[nn.Module] = ()
    critic: Critic | None = None


@dataclass(frozen=True)
class Shortcut:
    """Where each row's roll-in went next [n, ...], and the value already sampled from there [n]."""

    states: Tensor
    values: Tensor


def step_branches(
    stepper: Stepper, states: Sequence[Tensor], actions: Sequence[Tensor], t: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Step K batches with the same noise: states [K, n, ...], rewards and endings [K, n]."""
    results = [
        stepper.act(state, action, t, torch.Generator().manual_seed(seed))
        for state, action in zip(states, actions, strict=True)
    ]
    after, rewards, ended = (torch.stack(part) for part in zip(*results, strict=True))
    return after, rewards, ended


def same_rows(states: Tensor, other: Tensor) -> Tensor:
    """Whether states [K, n, ...] equal `other` [n, ...]: bool [K, n]."""
    return (states == other).reshape(*states.shape[:2], -1).all(2)


def action_values(
    stepper: Stepper,
    state: Tensor,
    actions: Tensor,
    t: int,
    future: Future,
    seed: int,
    generator: torch.Generator,
    shortcut: Shortcut | None = None,
) -> tuple[Tensor, bool]:
    """Sample Q for actions [K, n, ...] taken in states [n, ...] at time `t`.

    Args:
        stepper: The simulator.
        state: The states.
        actions: In the problem's own space.
        t: The time step.
        future: What follows.
        seed: The first step's noise.
        generator: Draws the noise of the later steps.
        shortcut: Spares the rollouts of rows where every action ends the episode or lands on
            the roll-in's path. That is all of them in a stopping problem.

    Returns:
        Q [K, n], and whether it is whole. It is not when the branches of some row met and were
        left there: their differences are still right, and those are all that a policy needs.
    """
    after, q, ended = step_branches(stepper, [state] * len(actions), list(actions), t, seed)
    running, discount = ~ended, stepper.problem.discount
    if shortcut is not None:
        settled = (ended | same_rows(after, shortcut.states)).all(0)
        q += discount * shortcut.values * (running & settled)
        running &= ~settled
    if not (future.networks or future.critic) or not bool(running.any()):
        return q, True
    later, whole = roll_out(
        stepper, select(running, after, state), running, _next(stepper, t), future, generator
    )
    return q + discount * later, whole


def roll_out(
    stepper: Stepper,
    states: Tensor,
    running: Tensor,
    t: int,
    future: Future,
    generator: torch.Generator,
) -> tuple[Tensor, bool]:
    """Returns [K, n] from `states` [K, n, ...] where `running`, and whether they are whole."""
    totals = torch.zeros(running.shape, dtype=torch.float64)
    rows, peak = torch.arange(states.shape[1]), torch.zeros(states.shape[1], 1)
    weight, whole = 1.0, True
    for network in future.networks:
        if len(states) > 1:
            met, peak = _met(states, peak)
            met &= running.all(0)
            running, whole = running & ~met, whole and not bool(met.any())
        kept = running.any(0).nonzero()[:, 0]
        if not len(kept):
            return totals, whole
        if len(kept) < _COMPACT_BELOW * len(rows):
            rows, peak = rows[kept], peak[kept]
            states, running = states.index_select(1, kept), running.index_select(1, kept)
        # A finished branch is stepped with the rest, as a row's noise depends on its place.
        view = stepper.look(states.flatten(0, 1), t)
        actions = _greedy(stepper, network, view, running.flatten()).unflatten(0, running.shape)
        after, rewards, ended = step_branches(
            stepper, list(states), list(actions), t, draw_seed(generator)
        )
        totals.index_add_(1, rows, rewards * running, alpha=weight)
        if bool(ended.any()):
            running, after = running & ~ended, select(ended, states, after)
        states, t, weight = after, _next(stepper, t), weight * stepper.problem.discount
    if future.critic is not None:
        values = future.critic(stepper.look(states.flatten(0, 1), t).x).view(running.shape)
        totals.index_add_(1, rows, values * running, alpha=weight)
    return totals, whole


def _next(stepper: Stepper, t: int) -> int:
    return 0 if stepper.problem.horizon is None else t + 1


def _met(states: Tensor, peak: Tensor) -> tuple[Tensor, Tensor]:
    """Rows [n] whose branches are in one state, and their greatest distances so far [n, d]."""
    if not states.is_floating_point():
        return same_rows(states[1:], states[0]).all(0), peak
    distance = (states.amax(0) - states.amin(0)).reshape(states.shape[1], -1)
    peak = peak.maximum(distance)
    return (distance - _MET * peak).amax(1) <= 0, peak


def _greedy(stepper: Stepper, network: nn.Module, view: View, running: Tensor) -> Tensor:
    """The network's actions where `running`, and any legal ones elsewhere."""
    if int(running.count_nonzero()) > 0.7 * len(running):
        outputs = apply(network, view.x)
    else:
        some = apply(network, view.x[running])
        outputs = some.new_zeros(len(running), some.shape[1])
        outputs[running] = some
    if view.mask is not None:
        outputs = outputs.masked_fill(~view.mask, -torch.inf)
    return stepper.head.to_space(stepper.head.greedy(outputs))

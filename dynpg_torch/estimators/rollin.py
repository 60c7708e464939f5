"""Roll-ins: finding the states that a stage trains on, from `reset` and `step` alone."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from dynpg_torch.estimators.choices import Choices, DiscreteChoices
from dynpg_torch.estimators.rollouts import same_rows, step_branches
from dynpg_torch.problems.stepper import Stepper, View, select
from dynpg_torch.runtime.seeds import draw_seed, seeded

_REDRAWS = 3
_PROBE_ROWS = 8
# A path's greatest chance a step of starting to stray from the policy, and that of returning.
_STRAY, _RETURN = 0.15, 0.6
_STICKIEST = 0.02


def step_seed(seed: int, t: int) -> int:
    """The seed of the simulator's noise at step `t` of the roll-in with this `seed`."""
    return seeded(seed, t).initial_seed()


def roll_in(
    stepper: Stepper,
    choices: Choices,
    network_at: Callable[[int], nn.Module] | None,
    wild: float,
    n: int,
    seed: int,
) -> Iterator[Tensor]:
    """Yield the states [n, ...] of `n` paths at times 0, 1, 2 and so on.

    Paths follow the policy and stray from it in short bursts. Random actions are held for a
    random time, which reaches further than fresh ones. No path ends: an action that terminates
    is redrawn, and if none survives, the path carries on from another path's state.

    Args:
        stepper: The simulator.
        choices: How to explore.
        network_at: The policy at each time, or None to act at random.
        wild: The share of paths that always stray.
        n: The number of paths.
        seed: Fixes every draw.
    """
    generator, timed = seeded(seed), stepper.problem.horizon is not None
    state = stepper.problem.reset(n, generator)
    always = torch.rand(n, generator=generator) < (1.0 if network_at is None else wild)
    restless = _STRAY * torch.rand(n, generator=generator).square()
    fickle = _STICKIEST ** torch.rand(n, generator=generator)
    impulses, straying, step = choices.impulses(n, generator), always, 0
    while True:
        yield state
        t = step if timed else 0
        stray, change = torch.rand(2, n, generator=generator)
        straying = always | torch.where(straying, stray > _RETURN, stray < restless)
        impulses = select(change < fickle, choices.impulses(n, generator), impulses)
        view = stepper.look(state, t)
        network = None if network_at is None else network_at(t)
        actions = choices.explore(network, view, impulses, straying, generator)
        state = _survive(
            stepper, choices, state, view, actions, t, step_seed(seed, step), generator
        )
        step += 1


def _survive(
    stepper: Stepper,
    choices: Choices,
    state: Tensor,
    view: View,
    actions: Tensor,
    t: int,
    seed: int,
    generator: torch.Generator,
) -> Tensor:
    after, _, ended = stepper.act(state, actions, t, torch.Generator().manual_seed(seed))
    for _ in range(min(_REDRAWS, choices.count - 1)):
        if not bool(ended.any()):
            break
        actions = select(ended, choices.others(actions, view, generator), actions)
        again, _, still = stepper.act(state, actions, t, torch.Generator().manual_seed(seed))
        after, ended = select(ended, again, after), ended & still
    if not bool(ended.any()):
        return after
    alive = (~ended).nonzero()[:, 0]
    if not len(alive):
        return state
    donors = alive[torch.randint(len(alive), (len(state),), generator=generator)]
    return select(ended, after[donors], after)


def actions_steer(
    stepper: Stepper, choices: DiscreteChoices, network: nn.Module, generator: torch.Generator
) -> bool:
    """Whether the action seems to affect the next state, other than by ending the episode.

    If not, every policy visits the same states, and a second pass has nothing to add.
    """
    paths = roll_in(stepper, choices, None, 1.0, _PROBE_ROWS, draw_seed(generator))
    for t, state in zip(range((stepper.problem.horizon or 1) - 1), paths, strict=False):
        actions = list(choices.candidates(network, stepper.look(state, t), generator))
        after, _, ended = step_branches(
            stepper, [state] * len(actions), actions, t, draw_seed(generator)
        )
        survivor = after[ended.int().argmin(0), torch.arange(len(state))]
        if not bool((ended | same_rows(after, survivor)).all()):
            return True
    return False

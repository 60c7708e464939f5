"""Episodes on a simulator, and the returns and advantages along them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dynpg_torch.problems.stepper import Stepper, View, outputs_of, select
from dynpg_torch.runtime.seeds import seeded


@dataclass(frozen=True)
class Step:
    """One time step of the episodes numbered `rows` [m].

    Attributes:
        t: The time step.
        rows: Which episodes were stepped.
        view: What the policy saw.
        raw: Its raw actions.
        rewards: The rewards [m]; 0 in episodes that were already over.
        after: The next states [m, ...].
        running: Which episodes go on [m].
    """

    t: int
    rows: Tensor
    view: View
    raw: Tensor
    rewards: Tensor
    after: Tensor
    running: Tensor


def walk(
    stepper: Stepper,
    network_at: Callable[[int], nn.Module],
    state: Tensor,
    times: range,
    seed: int,
    deterministic: bool = False,
    paired: bool = False,
) -> Iterator[Step]:
    """Play episodes from states [n, ...] over `times`, until all have ended.

    With `paired`, finished episodes keep their places, so that two policies given one `seed`
    meet the same noise. Otherwise they are dropped.
    """
    rows, running = torch.arange(len(state)), torch.ones(len(state), dtype=torch.bool)
    head, generator = stepper.head, seeded(seed)
    for t in times:
        generator = seeded(seed, t) if paired else generator
        view = stepper.look(state, t)
        outputs = outputs_of(network_at(t), view, t)
        raw = head.greedy(outputs) if deterministic else head.sample(outputs, generator)
        after, rewards, ended = stepper.step(state, raw, t, generator)
        rewards, running = rewards * running, running & ~ended
        some_ended = bool(ended.any())
        state = select(ended, state, after) if some_ended else after
        yield Step(t, rows, view, raw, rewards, state, running)
        if some_ended and not bool(running.any()):
            return
        if some_ended and not paired:
            kept = running.nonzero()[:, 0]
            rows, state, running = rows[kept], state.index_select(0, kept), running[kept]


def advantages_along(
    steps: Sequence[Step], values: Tensor, last: Tensor, discount: float, trace: float
) -> Tensor:
    """Generalised advantages [visits], in the order of `steps`.

    Args:
        steps: Unpaired steps from `walk`.
        values: The baseline at every visit [visits].
        last: The value [m] of the last step's next states.
        discount: The problem's.
        trace: 1 gives the sampled return less the baseline. Less leans on later baselines.
    """
    ahead = torch.zeros(len(steps[0].rows), dtype=torch.float64)
    ahead[steps[-1].rows] = last.double()
    parts, baselines = [], values.split([len(step.rows) for step in steps])
    for step, baseline in zip(reversed(steps), reversed(baselines), strict=True):
        parts.append(step.rewards + discount * ahead[step.rows] * step.running - baseline)
        ahead[step.rows] = baseline + trace * parts[-1]
    return torch.cat(parts[::-1])

"""A policy's value on a simulator, from fresh episodes."""

import math
from itertools import count

import torch
from torch import Tensor, nn

from dynpg_torch.estimators.trajectories import walk
from dynpg_torch.evaluation.moments import merged_moments
from dynpg_torch.evaluation.result import Evaluation
from dynpg_torch.policies import Policy
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import Stepper
from dynpg_torch.runtime.seeds import seeded

_EPISODES, _FEWEST, _DEFAULT_STEPS = 100_000, 1000, 20_000_000
_BLOCK_ROWS, _BLOCK_BYTES = 32_768, 1 << 24
_STREAM = 0xE7A1


def block_rows(state: Tensor) -> int:
    """How many states like `state` [n, ...] to step at once."""
    return max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // state[0].nbytes))


def episode_returns(
    stepper: Stepper,
    network: nn.Module,
    state: Tensor,
    length: int,
    seed: int,
    deterministic: bool = True,
    paired: bool = False,
) -> Tensor:
    """Discounted returns [n] of a `walk` of at most `length` steps from states [n, ...]."""
    totals = torch.zeros(len(state), dtype=torch.float64)
    for step in walk(stepper, lambda t: network, state, range(length), seed, deterministic, paired):
        totals.index_add_(0, step.rows, step.rewards, alpha=stepper.problem.discount**step.t)
    return totals


def evaluate_simulated(
    problem: Simulator, policy: Policy, deterministic: bool, episodes: int | None, seed: int
) -> Evaluation:
    """Sample `episodes` in blocks, so that memory does not grow with their number."""
    stepper, length = Stepper(problem), episode_length(problem)
    if episodes is None:
        episodes = max(_FEWEST, min(_EPISODES, _DEFAULT_STEPS // length))
    size = block_rows(problem.reset(1, seeded(_STREAM)))
    done, mean, squares = 0, 0.0, 0.0
    for block in count():
        n = min(size, episodes - done)
        if not n:
            break
        generator = seeded(_STREAM, seed, block)
        state = problem.reset(n, generator)
        returns = episode_returns(
            stepper, policy.network, state, length, generator.initial_seed(), deterministic
        )
        done, mean, squares = merged_moments(done, mean, squares, returns)
    return Evaluation(mean, math.sqrt(squares / (done - 1) / done), None, done)

"""A policy's value on a simulator, from fresh episodes."""

import math
from itertools import count

import torch
from torch import Tensor, nn

from dynpg_torch.estimators.episodes import Environments
from dynpg_torch.estimators.trajectories import walk
from dynpg_torch.evaluation.result import Evaluation
from dynpg_torch.exact.policies import check_horizon
from dynpg_torch.policies import Policy
from dynpg_torch.problems.checker import check_simulator
from dynpg_torch.problems.problem import Problem
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import Stepper
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.seeds import seeded

_EPISODES, _FEWEST, _DEFAULT_STEPS = 100_000, 1000, 20_000_000
_BLOCK_ROWS, _BLOCK_BYTES = 32_768, 1 << 24
# Without a horizon, an episode is cut where the discount falls below this.
_NEGLIGIBLE = 1e-6
_STREAM = 0xE7A1


def episode_length(problem: Problem, negligible: float = _NEGLIGIBLE) -> int:
    """The horizon, or else the steps after which the discount is below `negligible`."""
    if problem.horizon is not None:
        return int(problem.horizon)
    return math.ceil(math.log(negligible) / math.log(problem.discount)) if problem.discount else 1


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
    if not isinstance(problem, TabularMDP):
        check_simulator(problem)
    stepper, length = Stepper(problem), episode_length(problem)
    check_policy(stepper, policy)
    if episodes is None:
        episodes = max(_FEWEST, min(_EPISODES, _DEFAULT_STEPS // length))
    if not isinstance(episodes, int) or episodes < 2:
        raise ValueError(f"episodes is {episodes!r}; a standard error needs a whole number from 2.")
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
        # Merging centred sums keeps the variance exact when the mean dwarfs the spread.
        shift = float(returns.mean()) - mean
        squares += float((returns - returns.mean()).square().sum())
        squares += shift**2 * done * n / (done + n)
        done, mean = done + n, mean + shift * n / (done + n)
    return Evaluation(mean, math.sqrt(squares / (done - 1) / done), None, done)


def check_policy(stepper: Stepper | Environments, policy: Policy) -> None:
    """Refuse a policy that was made for other spaces or a shorter horizon."""
    if not isinstance(policy, Policy):
        raise ValueError("Sampling episodes needs a Policy, such as model.policy.")
    head = stepper.head
    same_actions = type(policy.actions) is type(head) and policy.actions.n == head.n
    if policy.observations.spec != stepper.observations.spec or not same_actions:
        raise ValueError(f"This policy was made for other spaces than {stepper.problem!r} has.")
    check_horizon(policy.horizon, stepper.problem.horizon)

"""Choosing how to evaluate a policy."""

from typing import Any

from dynpg_torch.evaluation.episodes import evaluate_episodes
from dynpg_torch.evaluation.result import Evaluation
from dynpg_torch.evaluation.simulated import evaluate_simulated
from dynpg_torch.exact import policy_values, solve
from dynpg_torch.exact.policies import check_horizon
from dynpg_torch.policies import Policy
from dynpg_torch.policies.actions import actions_of
from dynpg_torch.policies.observations import describe_space
from dynpg_torch.problems.checker import check_simulator
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.problems.problem import Problem
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.tabular import TabularMDP


def evaluate(
    problem: Problem,
    policy: Any,
    deterministic: bool = True,
    episodes: int | None = None,
    seed: int = 0,
) -> Evaluation:
    """The value of `policy` on `problem`.

    Args:
        problem: A `TabularMDP`, a `Simulator` or a `GymnasiumProblem`.
        policy: A `Policy`. For a `TabularMDP` also integer actions [S] or probabilities [S, A].
        deterministic: Take each likeliest action; otherwise sample them.
        episodes: How many to sample. A `TabularMDP` is evaluated exactly unless this is given.
        seed: Seeds the samples, on a stream that training never uses.
    """
    if isinstance(problem, TabularMDP) and episodes is None:
        value = problem.start_value(policy_values(problem, policy, deterministic))
        return Evaluation(value, 0.0, max(solve(problem, 1e-10).value - value, 0.0))
    if not isinstance(problem, Simulator | GymnasiumProblem):
        raise ValueError(f"Cannot evaluate on a {type(problem).__name__}.")
    if episodes is not None and (not isinstance(episodes, int) or episodes < 2):
        raise ValueError(f"episodes is {episodes!r}; a standard error needs a whole number from 2.")
    if isinstance(problem, Simulator) and not isinstance(problem, TabularMDP):
        check_simulator(problem)
    _check_fit(problem, policy)
    if isinstance(problem, Simulator):
        return evaluate_simulated(problem, policy, deterministic, episodes, seed)
    return evaluate_episodes(problem, policy, deterministic, episodes, seed)


def _check_fit(problem: Problem, policy: Policy) -> None:
    """Refuse a policy that was made for other spaces or a shorter horizon."""
    if not isinstance(policy, Policy):
        raise ValueError("Sampling episodes needs a Policy, such as model.policy.")
    head = actions_of(problem.action_space)
    same_actions = type(policy.actions) is type(head) and policy.actions.n == head.n
    if policy.observations.spec != describe_space(problem.observation_space) or not same_actions:
        raise ValueError(f"This policy was made for other spaces than {problem!r} has.")
    check_horizon(policy.horizon, problem.horizon)

"""Choosing how to evaluate a policy."""

from typing import Any

from dynpg_torch.evaluation.episodes import evaluate_episodes
from dynpg_torch.evaluation.result import Evaluation
from dynpg_torch.evaluation.simulated import evaluate_simulated
from dynpg_torch.exact import policy_values, solve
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
    if isinstance(problem, Simulator):
        return evaluate_simulated(problem, policy, deterministic, episodes, seed)
    if isinstance(problem, GymnasiumProblem):
        return evaluate_episodes(problem, policy, deterministic, episodes, seed)
    raise ValueError(f"Cannot evaluate on a {type(problem).__name__}.")

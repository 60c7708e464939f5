"""A policy's value in a Gymnasium environment, from fresh episodes."""

from contextlib import closing

import torch

from dynpg_torch.estimators.acting import following
from dynpg_torch.estimators.episodes import MOST_COPIES, Environments
from dynpg_torch.evaluation.result import Evaluation
from dynpg_torch.policies import Policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.runtime.seeds import seeded

_EPISODES, _ROWS_AT_ONCE = 100, 65_536
_STREAM = 0xE7A2


def evaluate_episodes(
    problem: GymnasiumProblem, policy: Policy, deterministic: bool, episodes: int | None, seed: int
) -> Evaluation:
    """Play `episodes` in blocks, keeping only their returns."""
    # Without a horizon, an episode runs on past its time limit.
    count, length = episodes or _EPISODES, episode_length(problem)
    environments = Environments(problem, length)
    generator, size = seeded(_STREAM, seed), max(_ROWS_AT_ONCE // length, 1)
    behaviour = following(policy, None if deterministic else generator)
    blocks = []
    with closing(environments):
        for done in range(0, count, size):
            block = min(size, count - done)
            visits = environments.play(behaviour, generator, min(block, MOST_COPIES), block)
            blocks.append(visits.returns(problem.horizon, problem.discount))
    std, mean = torch.std_mean(torch.cat(blocks))
    return Evaluation(float(mean), float(std) / count**0.5, None, count)

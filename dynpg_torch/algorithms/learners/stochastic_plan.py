"""The step sizes, step counts and batch sizes of stochastic ascent on tables."""

import math
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from dynpg_torch import theory
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory

_FAILURE_CHANCE = 0.05  # the theorems' delta
_NEGLIGIBLE = 1e-3  # the discount at which episodes are cut, and stages end
_ADAPTIVE_RATE = 1.0
_EPISODES_A_MOVE, _FEWEST_EPISODES, _MOST_ENV_STEPS = 1000, 20_000, 1e8
_BATCH = 8


@dataclass(frozen=True)
class StochasticPlan:
    """One entry a stage, in the order trained. Counts are floats: the theorems' overflow integers.

    Attributes:
        rates: Step sizes.
        steps: Gradient steps.
        batches: Episodes a step, from `mu` or from each move.
        lengths: The most environment steps in an episode.
        costs: The most environment steps, on average, in a gradient step.
    """

    rates: Array
    steps: Array
    batches: Array
    lengths: Array
    costs: Array


def stochastic_plan(
    mdp: TabularMDP, settings: Settings, moves: int, every_move: bool
) -> StochasticPlan:
    """The user's numbers where given, else the theorems' under the paper preset, else defaults."""
    reach = episode_length(mdp, _NEGLIGIBLE)
    if settings.paper:
        rates, steps, batches = _published(mdp, settings, every_move)
    else:
        rates, steps, batches = np.array([_ADAPTIVE_RATE]), np.array([math.inf]), np.ones(1)
    count = 1
    if settings.backward:
        count = len(steps) if settings.paper else reach
        if settings.max_env_steps and not settings.steps:
            # Stage h's episodes take h steps, and each stage should see every state a few times.
            count = min(count, math.isqrt(settings.max_env_steps // (10 * mdp.states)) + 1)
        count = mdp.horizon or settings.stages or count
    require_memory(8 * count * moves, f"Keeping {count:,} stages", "Lower stages")
    stages = np.arange(count)
    rates, steps, batches = (x[stages.clip(max=len(x) - 1)] for x in (rates, steps, batches))

    if settings.backward:
        lengths = np.ones(count, int) if settings.algorithm == "DynAC" else stages + 1
    else:
        lengths = np.array([mdp.horizon or settings.truncation or reach])
    if settings.batch_size or not settings.paper:
        batches[:] = settings.batch_size or (1 if every_move else _BATCH)
    episodes = batches * (moves if every_move else 1)
    costs = episodes * lengths
    if settings.estimator == "geometric":
        mean = 1 / (1 - mdp.discount**0.5)
        costs, lengths = 1.5 * mean * episodes, np.array([math.ceil(60 * mean)])

    if settings.steps:
        steps = np.array([settings.at_stage("steps", stage) for stage in range(count)], float)
    else:
        if steps[0] == math.inf:
            wanted = max(_EPISODES_A_MOVE * moves, _FEWEST_EPISODES) / episodes[0]
            wanted = wanted if settings.backward else 100 * wanted
            steps[:] = max(min(wanted, _MOST_ENV_STEPS / costs.sum()) // 1, 1)
        if settings.max_env_steps:
            # Stages share the budget. A lone stage goes on until its episodes have used it up.
            needed = steps @ (costs if settings.backward else episodes)
            steps = (steps * min(settings.max_env_steps / needed, 1) // 1).clip(1)
    if settings.lr:
        rates = np.array([settings.at_stage("lr", stage) for stage in range(count)], float)
    elif settings.paper and mdp.horizon and not every_move:
        rates = rates / np.sqrt(steps)
    return StochasticPlan(rates, steps, batches, lengths, costs)


def _published(mdp: TabularMDP, settings: Settings, natural: bool) -> tuple[Array, Array, Array]:
    """The step sizes for exact gradients, with the counts and batch sizes for sampled ones.

    Only Theorems 4.30 and 4.36 cover sampling; elsewhere the counts for exact gradients serve,
    with one episode a step. So does one episode once the user has departed from their counts.
    """
    epsilon = settings.epsilon or theory.reward_bound(mdp) / 100
    mu = None if settings.steps else settings.mu  # only the counts need it to cover every state
    steps: Array | list[float]
    if settings.backward:
        schedule = theory.dynpg_schedule(mdp, epsilon, mu, natural)
        rates, steps = schedule.step_sizes, list(schedule.steps)
    elif mdp.horizon:
        rates, steps = np.array([theory.simpg_step_size(mdp)]), [math.inf]
    elif natural:
        rates, steps = np.array([theory.npg_step_size(mdp)]), [theory.npg_steps(mdp, epsilon)]
    else:
        rates = np.array([theory.pg_step_size(mdp, settings.entropy or 0.0)])
        steps = [1 if settings.steps else theory.pg_steps(mdp, epsilon, mu=mu)]
    batches = np.ones(len(rates))
    if mdp.horizon and not natural and not settings.steps:
        kind = theory.sampled_dynpg_schedule if settings.backward else theory.sampled_simpg_schedule
        sampled = kind(mdp, epsilon, _FAILURE_CHANCE, mu=mu)
        steps, batches = sampled.steps, batches if settings.max_env_steps else sampled.batch_sizes
    return rates, np.array(steps, float), batches

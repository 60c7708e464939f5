"""Sampled tables: how close the defaults get, and what 2,000 runs cost beside one."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.committal import BUDGET, published
from experiments.training import fit


def timed(build: Callable[..., Any], **options: Any) -> tuple[Any, float]:
    """A trained model, and the least CPU seconds to build and fit it, so without compilation."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        model = fit(build(**options))
        seconds.append(time.process_time() - start)
    return model, min(seconds)


def defaults(mdp: Any, runs: int) -> dict[str, Any]:
    """One run's time and samples, and the worst final gap of `runs`, for DynPG and its rival."""
    found = {}
    for algorithm in (dp.DynPG, dp.SimPG if mdp.horizon else dp.PG):
        one, seconds = timed(partial(algorithm, mdp), gradient="sampled")
        gaps = fit(algorithm(mdp, runs=runs, seed=1)).run_curves["gap"][:, -1]
        found[algorithm.name] = {
            "cpu_seconds": seconds,
            "env_steps": one.env_steps,
            "worst_gap": gaps.max(),
        }
    return found


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Measure both, and draw the default's convergence on FrozenLake."""
    few, many = (3, 100) if quick else (20, 2000)
    gym, catalogue = dp.TabularMDP.from_gymnasium, dp.catalogue
    problems = {
        "FrozenLake-v1": gym("FrozenLake-v1"),
        "FrozenLake8x8-v1": gym("FrozenLake8x8-v1"),
        "CliffWalking-v1, 100 steps": gym("CliffWalking-v1", horizon=100),
        "Taxi-v4": gym("Taxi-v4"),
        "gridworld, 40 steps": catalogue.gridworld(horizon=40),
        "garnet, discount 0.99": catalogue.garnet(discount=0.99),
    }
    lake, dice, committal = problems["FrozenLake-v1"], catalogue.dice(), catalogue.committal()
    jobs = {
        "committal, published PG": partial(published, "PG", committal),
        "committal, published DynPG": partial(published, "DynPG", committal),
        "committal, default DynPG": partial(dp.DynPG, committal, max_env_steps=BUDGET),
        "dice, default DynPG": partial(dp.DynPG, dice),
        "dice, 1,000 steps a stage": partial(dp.DynPG, dice, preset="paper", steps=1000),
        "FrozenLake-v1, default DynPG": partial(dp.DynPG, lake),
    }
    results = {
        "defaults": {name: defaults(mdp, few) for name, mdp in problems.items()},
        "cpu_seconds": {
            name: {str(runs): timed(build, runs=runs)[1] for runs in (1, many)}
            for name, build in jobs.items()
        },
    }
    figure = dp.plots.convergence(fit(dp.DynPG(lake, runs=many // 10)), x="env_steps")
    figure.axes[0].set(title=f"FrozenLake-v1, {many // 10} runs", ylim=(1e-7, 1))
    return results, figure

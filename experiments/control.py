"""The default settings on Gymnasium's classic tasks, through `reset` and `step` alone.

A run's score is that of `model.policy` at its end, acting greedily: the exact return where the
environment has a model, and otherwise the mean of 100 fresh episodes.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from typing import Any

from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.training import fit


@dataclass(frozen=True)
class Task:
    """An environment, a budget of steps, and the return to reach."""

    environment: str
    budget: int
    target: float
    exact: bool = False
    horizon: int | None = None
    algorithm: str = "DynAC"

    @property
    def name(self) -> str:
        """What `--only` matches."""
        return f"{self.environment}:{self.algorithm}:{self.budget}"


TASKS = (
    Task("CartPole-v1", 4000, 475),
    Task("CartPole-v1", 20_000, 475),
    Task("Acrobot-v1", 12_000, -100),
    Task("Acrobot-v1", 60_000, -100),
    Task("Pendulum-v1", 20_000, -200),
    Task("FrozenLake-v1", 200_000, 0.735, exact=True),
    Task("FrozenLake8x8-v1", 200_000, 0.89, exact=True),
    Task("Taxi-v4", 200_000, 7.8, exact=True),
    Task("CliffWalking-v1", 20_000, -13, exact=True, horizon=100),
    Task("MountainCar-v0", 30_000, -110),
    Task("MountainCarContinuous-v0", 20_000, 90),
    Task("CartPole-v1", 100_000, 475, algorithm="DynPG"),
    Task("CartPole-v1", 50_000, 475, algorithm="SimPG"),
)
QUICK = (TASKS[0], Task("FrozenLake-v1", 40_000, 0.7, exact=True))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Let the user pick rows and seeds."""
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns, such as 'Acrobot*'")
    parser.add_argument("--first-seed", type=int, default=1000)


def train(task: Task, seed: int) -> dict[str, Any]:
    """One run's score, cost and curve."""
    problem, start = dp.GymnasiumProblem(task.environment, task.horizon), time.process_time()
    model = fit(getattr(dp, task.algorithm)(problem, max_env_steps=task.budget, seed=seed))
    seconds = time.process_time() - start
    judge = dp.TabularMDP.from_gymnasium(task.environment, task.horizon) if task.exact else problem
    return {
        "seed": seed,
        "score": dp.evaluate(judge, model.policy, seed=seed).value,
        "env_steps": model.env_steps,
        "cpu_seconds": seconds,
        "curve": [(row["env_steps"], row["value"]) for row in model.history if "value" in row],
    }


def run(
    quick: bool, only: Sequence[str] = ("*",), first_seed: int = 1000
) -> tuple[dict[str, Any], Figure]:
    """Train ten seeds a row, printing a Markdown table as it goes."""
    tasks = [t for t in (QUICK if quick else TASKS) if any(fnmatch(t.name, p) for p in only)]
    if not tasks:
        raise ValueError(f"--only matches none of: {', '.join(task.name for task in TASKS)}.")
    seeds, results = range(first_seed, first_seed + (3 if quick else 10)), {}
    print("| Environment | Algorithm | Steps | Target | Median | Worst | On target | CPU seconds |")
    print("|---" * 8 + "|")
    for task in tasks:
        runs = [train(task, seed) for seed in seeds]
        scores = [one["score"] for one in runs]
        median, met = statistics.median(scores), sum(score >= task.target for score in scores)
        seconds = statistics.median(one["cpu_seconds"] for one in runs)
        results[task.name] = {**asdict(task), "median": median, "met": met, "runs": runs}
        print(
            f"| {task.environment} | {task.algorithm} | {task.budget:,} | {task.target:g} | "
            f"{median:.4g} | {min(scores):.4g} | {met} of {len(runs)} | {seconds:.1f} |",
            flush=True,
        )
    return results, _chart(results)


def _chart(results: dict[str, Any]) -> Figure:
    columns = min(len(results), 4)
    rows = -(-len(results) // columns)
    figure = Figure((3.4 * columns, 2.9 * rows), layout="constrained")
    for i, row in enumerate(results.values()):
        title = f"{row['environment']}, {row['algorithm']}"
        axes = figure.add_subplot(rows, columns, i + 1, title=title, xlabel="steps")
        for one in row["runs"]:
            axes.plot(*zip(*one["curve"], strict=True), color="tab:blue", alpha=0.4)
            axes.plot(one["env_steps"], one["score"], "k.")
        axes.axhline(row["target"], color="tab:orange")
        axes.locator_params("x", nbins=4)
        axes.set_ylim(bottom=max(axes.get_ylim()[0], row["target"] - 8 * abs(row["target"])))
    figure.supylabel("training's estimate; dots are the scores", fontsize="medium")
    return figure

"""Default DynPG and DynAC against known answers in option pricing, inventory and control.

Each run is appended to the --log file as it ends, and is not repeated, so the table can be
built up over several calls. A shortfall is how far the policy is from the answer.
"""

import argparse
import json
import math
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete
from matplotlib.figure import Figure

import dynpg_torch as dp
from dynpg_torch.policies import Policy
from dynpg_torch.problems.catalogue import BermudanPut, LinearQuadratic, LostSales, MaxCall
from experiments.training import fit

# Becker, Cheridito and Jentzen (2019), Tables 1 and 2: lower bounds, symmetric and asymmetric.
MAX_CALLS = {2: (13.895, 19.802), 5: (26.156, 37.976), 10: (38.321, 104.692), 100: (83.38, 302.09)}
PRICING_PATHS = 4_096_000
QUICK_ROWS = ("call-2", "lq", "sales-finite-DynAC")

Score = tuple[float, float, float]


@dataclass(frozen=True)
class Row:
    """A problem, and `score(problem, policy, seed)`: the figure, its answer and its stderr."""

    name: str
    problem: Callable[[], Any]
    score: Callable[[Any, Policy, int], Score]
    target: float
    algorithm: str = "DynPG"
    cost: bool = False
    percent: bool = True

    def shortfall(self, figure: float, answer: float) -> float:
        """How much worse `figure` is than `answer`."""
        worse = figure - answer if self.cost else answer - figure
        return 100 * worse / answer if self.percent else worse


class PlainMaxCall(dp.Simulator):
    """The five-asset max-call as a user might first write it, with only `reset` and `step`.

    It discounts its own rewards, and draws noise only for the paths that go on.
    """

    horizon = 10
    observation_space = Box(0, math.inf, (5,))
    action_space: Any = Discrete(2)

    def reset(self, n: int, generator: torch.Generator) -> torch.Tensor:
        """Raw prices [n, 5]."""
        return torch.full((n, 5), 100.0)

    def step(self, state: Any, action: Any, t: int, generator: torch.Generator) -> Any:
        """Action 0 exercises."""
        stop, after = action == 0, state.clone()
        noise = torch.randn(int((~stop).sum()), 5, generator=generator)
        after[~stop] *= torch.exp(-0.07 / 3 + 0.2 / math.sqrt(3) * noise)
        return after, stop * math.exp(-0.05 * t / 3) * (state.amax(1) - 100).relu(), stop


def put_value(put: BermudanPut, policy: Policy | None = None) -> float:
    """A policy's value by quadrature on a grid of log prices, or else the optimal value."""
    spread = put.volatilities[0] * math.sqrt(put.maturity / put.dates)
    drift = put.rate * put.maturity / put.dates - spread**2 / 2
    fine, half = 40, round(40 * 7 * math.sqrt(put.dates))
    prices = put.spot * (torch.arange(-half, half + 1).double() * spread / fine).exp()[:, None]
    moves = torch.arange(-7 * fine, 7 * fine + 1).double() / fine
    weights = (-((moves - drift / spread) ** 2) / 2).softmax(0)
    payoff, held = put.payoff(prices), torch.zeros(len(prices)).double()
    for t in reversed(range(put.dates)):
        exercise = payoff > held if policy is None else policy.act(prices, t) == 1
        padded = torch.nn.functional.pad(payoff.where(exercise, held), (7 * fine, 7 * fine))
        held = put.discount * padded.unfold(0, len(weights), 1) @ weights
    return float(held[half]) / put.discount


def _priced(answer: float, paths: int, problem: Any, policy: Policy, seed: int) -> Score:
    result = dp.evaluate(problem, policy, episodes=paths, seed=seed)
    return result.value, answer, result.stderr


def _put(problem: BermudanPut, policy: Policy, seed: int) -> Score:
    return put_value(problem, policy), put_value(problem), 0.0


def _long_run(problem: LostSales, policy: Policy, seed: int) -> Score:
    return problem.average_cost(policy), problem.average_cost(), 0.0


def _finite(problem: LostSales, policy: Policy, seed: int) -> Score:
    result = dp.evaluate(problem.tabular(), problem.orders(policy))
    return -result.value, -result.value - result.gap, 0.0


def _control(paths: int, problem: LinearQuadratic, policy: Policy, seed: int) -> Score:
    result = dp.evaluate(problem, policy, episodes=paths, seed=seed)
    return -result.value, problem.optimal_cost(), result.stderr


def table(paths: int = PRICING_PATHS) -> Iterator[Row]:
    """Every row, with sampled figures taken on `paths` episodes."""
    for (assets, answers), asymmetric in product(MAX_CALLS.items(), (False, True)):
        yield Row(
            f"call-{assets}{'-asymmetric' * asymmetric}",
            partial(MaxCall, assets, asymmetric),
            partial(_priced, answers[asymmetric], paths),
            0.3 if assets == 100 else 0.15,
        )
    yield Row("call-5-plain", PlainMaxCall, partial(_priced, MAX_CALLS[5][0], paths), 0.3)
    for spot, volatility, years in product((36, 40, 44), (0.2, 0.4), (1, 2)):
        put = partial(BermudanPut, spot, volatility, years)
        yield Row(f"put-{spot}-{volatility}-{years}", put, _put, 0.01, percent=False)
    for lead, penalty in product((2, 3, 4), (4, 9, 19, 39)):
        sales = partial(LostSales, lead, penalty)
        yield Row(f"sales-{lead}-{penalty}", sales, _long_run, 0.2, cost=True)
    for algorithm, target in (("DynPG", 0.3), ("DynAC", 1.0)):
        sales = partial(LostSales, 3, 9, horizon=20)
        yield Row(f"sales-finite-{algorithm}", sales, _finite, target, algorithm, cost=True)
    for horizon in (10, 100):
        sales = partial(LostSales, 2, 9, horizon=horizon)
        yield Row(f"horizon-{horizon}", sales, _finite, 1.0, "DynAC", cost=True)
    yield Row("lq", LinearQuadratic, partial(_control, paths // 4), 1.0, cost=True)


def measure(row: Row, seed: int, **settings: Any) -> dict[str, Any]:
    """Train and score one row. Peak memory is that of the process so far."""
    problem, wall, cpu = row.problem(), time.perf_counter(), time.process_time()
    model = fit(getattr(dp, row.algorithm)(problem, seed=seed, **settings))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    figure, answer, stderr = row.score(problem, model.policy, seed)
    return {
        "row": row.name,
        "seed": seed,
        "figure": figure,
        "answer": answer,
        "stderr": stderr,
        "shortfall": row.shortfall(figure, answer),
        "seconds": wall,
        "cpu_seconds": cpu,
        "env_steps": model.env_steps,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this experiment's options."""
    parser.add_argument("--rows", nargs="+", help="names or patterns, such as call-5 or 'put-*'")
    parser.add_argument("--seeds", nargs="+", type=int, help="401 402 403 by default")
    parser.add_argument("--log", type=Path, help="a JSON Lines file of runs to append to")


def run(
    quick: bool,
    rows: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    log: Path | None = None,
) -> tuple[dict[str, Any], Figure]:
    """Measure the chosen rows, print their table, and plot each shortfall against its target."""
    patterns = rows or (QUICK_ROWS if quick else ["*"])
    every = list(table(200_000 if quick else PRICING_PATHS))
    chosen = [row for row in every if any(fnmatch(row.name, pattern) for pattern in patterns)]
    if not chosen or (quick and log):
        names = ", ".join(row.name for row in every)
        raise SystemExit(f"Give --rows from {names}; and --log only without --quick.")
    lines = log.read_text().splitlines() if log and log.exists() else []
    runs = {(r["row"], r["seed"]): r for r in map(json.loads, lines)}
    for seed, row in product(seeds or ([201] if quick else [401, 402, 403]), chosen):
        if (row.name, seed) not in runs:
            settings = {"batch_size": 8192, "steps": 30} if quick else {}
            runs[row.name, seed] = measure(row, seed, **settings)
            if log:
                log.parent.mkdir(parents=True, exist_ok=True)
                with log.open("a") as file:
                    print(json.dumps(runs[row.name, seed]), file=file)
    results = {row.name: [r for r in runs.values() if r["row"] == row.name] for row in chosen}
    return results, _report(chosen, results)


def _report(rows: Sequence[Row], results: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(7, 1.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    print("| Row | Answer | Median | Median shortfall | Worst | Target | Seeds | Seconds |")
    print("|---" * 8 + "|")
    for row in rows:
        runs, unit = results[row.name], "%" * row.percent
        median = {key: statistics.median(r[key] for r in runs) for key in runs[0] if key != "row"}
        shortfalls, digits = [r["shortfall"] for r in runs], 2 if row.percent else 4
        print(
            f"| {row.name} | {median['answer']:.4f} | {median['figure']:.4f} "
            f"| {median['shortfall']:.{digits}f}{unit} | {max(shortfalls):.{digits}f}{unit} "
            f"| {row.target}{unit} | {len(runs)} | {median['seconds']:.0f} |"
        )
        axes.plot([s / row.target for s in shortfalls], [row.name] * len(runs), "o", color="C0")
    axes.axvline(1, color="C3")
    axes.invert_yaxis()
    axes.set_xlabel("shortfall / target, one dot a seed")
    return figure

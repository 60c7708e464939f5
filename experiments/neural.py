"""The thesis's open question: DynPG, DynAC, DynNPG and SimPG with MLPs, at equal sample budgets.

Each has its default settings and the same `max_env_steps`. DynNPG's default fit is DynPG's, so
here it is given explicit natural-gradient steps, each on a fresh sample, as in the thesis.
"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from matplotlib.figure import Figure

import dynpg_torch as dp
from dynpg_torch.policies import Policy
from experiments.results import put_value
from experiments.training import fit

METHODS: dict[str, Callable[..., Any]] = {
    "DynPG": dp.DynPG,
    "DynAC": dp.DynAC,
    "DynNPG": partial(dp.DynNPG, update="natural"),
    "SimPG": dp.SimPG,
}
BUDGETS, SEEDS = (100_000, 1_000_000, 10_000_000), (1, 2, 3)


def put_gap(put: Any, policy: Policy) -> float:
    """The percentage of the price that `policy` loses, by quadrature."""
    return 100 * (1 - put_value(put, policy) / put_value(put))


def sales_gap(sales: Any, policy: Policy) -> float:
    """The percentage by which `policy` costs more than the optimum, on the exact model."""
    result = dp.evaluate(sales.tabular(), sales.orders(policy))
    return 100 * result.gap / -(result.value + result.gap)


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Train every method at every budget, and plot the gaps. All gaps are exact."""
    horizon = 4 if quick else 10
    problems = {
        f"Bermudan put, {horizon} dates": (
            dp.catalogue.BermudanPut(40, dates_per_year=horizon),
            put_gap,
        ),
        f"Lost sales, {horizon} periods": (
            dp.catalogue.LostSales(2, 9, horizon=horizon),
            sales_gap,
        ),
    }
    budgets, seeds = ((200_000,), SEEDS[:1]) if quick else (BUDGETS, SEEDS)
    runs = []
    for (title, (problem, gap)), method, budget, seed in product(
        problems.items(), METHODS, budgets, seeds
    ):
        model = fit(METHODS[method](problem, max_env_steps=budget, seed=seed))
        run = {"problem": title, "method": method, "budget": budget, "seed": seed}
        runs.append({**run, "env_steps": model.env_steps, "gap": gap(problem, model.policy)})
    return {"runs": runs}, _draw(runs, list(problems), budgets)


def _draw(runs: list[dict[str, Any]], titles: list[str], budgets: tuple[int, ...]) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    for axes, title in zip(figure.subplots(1, 2), titles, strict=True):
        for method in METHODS:
            own = [r for r in runs if (r["problem"], r["method"]) == (title, method)]
            gaps = [[r["gap"] for r in own if r["budget"] == budget] for budget in budgets]
            axes.plot(budgets, list(map(statistics.median, gaps)), "o-", label=method)
            axes.fill_between(budgets, list(map(min, gaps)), list(map(max, gaps)), alpha=0.15)
        axes.set(title=title, xscale="log", yscale="log", xlabel="budget in simulator steps")
        axes.set_ylabel("% from the optimum (median and range of seeds)")
    axes.legend()
    return figure

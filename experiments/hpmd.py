"""Homotopic policy mirror descent on a gridworld with tied actions (Li, Zhao and Lan 2022)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning import Callback
from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.training import fit

DISCOUNT = 0.8
PANELS = {
    "gap": "(a) Mean optimality gap",
    "suboptimal_mass": "(b) Most mass on non-optimal actions",
    "least_optimal_mass": "(c) Least mass on an optimal action",
}
FLOOR = 1e-20


class Masses(Callback):
    """Records the three panels' values by iteration, over all cells but the goal."""

    def __init__(self, mdp: Any) -> None:
        solution = dp.solve(mdp, 1e-14)
        self.mdp, self.optimal = mdp, dp.theory.uniform_optimal_policy(mdp) > 0
        self.losses = np.where(self.optimal, 0, solution.values[:, None] - solution.q_values)
        self.points: dict[int, tuple[float, float, float]] = {}

    def on_train_batch_start(self, trainer: Any, model: Any, *_: Any) -> None:
        """Read the policy."""
        table = dp.exact.policy_table(self.mdp, model.policy)
        # Visits times losses is the gap, without the rounding error of subtracting two values.
        starts = np.append(np.ones(len(table) - 1), 0) / (len(table) - 1)
        gap = dp.exact.occupancy(self.mdp, table, starts) @ (table * self.losses).sum(1)
        table, optimal = table[:-1], self.optimal[:-1]
        masses = (table * ~optimal).sum(1).max(), table[optimal].min()
        self.points[model.gradient_steps] = (gap, *masses)

    on_train_end = on_train_batch_start  # type: ignore[assignment]


def trace(mdp: Any, seeds: int, lengths: Sequence[int], **options: Any) -> dict[str, np.ndarray]:
    """Curves [seeds, points] under the published schedule, from a run of each of the `lengths`."""
    curves = defaultdict(list)
    for seed in range(seeds):
        watch = Masses(mdp)
        for steps in lengths:
            fit(dp.HPMD(mdp, preset="paper", steps=steps, seed=seed, **options), callbacks=[watch])
        curves["iteration"].append(list(watch.points))
        for name, values in zip(PANELS, zip(*watch.points.values(), strict=True), strict=True):
            curves[name].append(list(values))
    return {name: np.array(rows) for name, rows in curves.items()}


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Run HPMD, the same steps with no regulariser, and HPMD on Monte Carlo Q."""
    mdp = dp.catalogue.tied_gridworld(5, discount=DISCOUNT)
    seeds, iterations = (2, 10) if quick else (5, 25)
    # An exact run that is optimal takes its further steps in bulk, so later points need own runs.
    lengths = range(12, 41, 2)
    curves = {
        "HPMD": trace(mdp, 1, lengths),
        "mirror descent": trace(mdp, 1, lengths, tau=0),
        "stochastic HPMD": trace(mdp, seeds, [iterations], gradient="sampled"),
    }
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(PANELS))
    for (name, title), axes in zip(PANELS.items(), panels, strict=True):
        log = "" if name == "least_optimal_mass" else "y"
        dp.plots.convergence(curves, name, "iteration", (0, 1), log, axes)
        axes.set(title=title, ylabel="")
        axes.get_legend().set_loc("lower right" if log else "center right")
        if log:
            axes.set(ylim=(FLOOR, 1e3), xlim=(0, 26))
    steps = np.arange(41)
    bound = np.array([dp.theory.hpmd_bound(mdp, k) for k in steps])
    panels[0].plot(steps, bound, "k:")
    panels[0].annotate("HPMD's linear bound", (12, 4 * bound[12]))
    panels[2].axhline(0.5, color="k", linestyle=":")
    return {"discount": DISCOUNT, "bound": bound, "curves": curves}, figure

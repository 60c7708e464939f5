"""Klein 2024, Figure 4.1: SimPG and DynPG on the dice game, and their steps against the horizon."""

from typing import Any

import numpy as np
from lightning import Callback
from matplotlib import colormaps
from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.effort import dynpg_steps
from experiments.training import fit

EPSILONS = (5, 1, 0.5, 0.25, 0.12)
TARGET = 0.1


class WholeValue(Callback):
    """Records the mean value at time 0, with the time steps not yet trained still uniform."""

    def __init__(self, mdp: Any) -> None:
        self.mdp = mdp
        self.tables = np.full((mdp.horizon, mdp.states, mdp.actions), 1 / mdp.actions)
        self.points = [(0, dp.exact.policy_values(mdp, self.tables).mean())]

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        """Read the frozen tables, and the one being trained."""
        trained = self.mdp.horizon - model.stage
        for t in range(trained, self.mdp.horizon):
            self.tables[t] = dp.exact.policy_table(self.mdp, model.policy, t)
        if model.learner.step:
            (logits,) = model.stage_objective()[1]
            self.tables[trained - 1] = logits.detach().softmax(1).numpy()
        value = dp.exact.policy_values(self.mdp, self.tables).mean()
        self.points.append((model.gradient_steps, value))


def draw_training(linear: Any, logarithmic: Any) -> dict[str, Any]:
    """Figure 4.1's two panels."""
    mdp = dp.catalogue.dice()
    optimum = dp.solve(mdp).values
    best, rows = optimum.mean(), []

    def draw(steps: Any, values: Any, **style: Any) -> None:
        linear.plot(steps, values, **style)
        logarithmic.loglog(steps[1:], best - values[1:], **{**style, "label": None})

    for epsilon, shade in zip(EPSILONS, np.linspace(0.35, 1, len(EPSILONS)), strict=True):
        watch = WholeValue(mdp)
        model = fit(dp.DynPG(mdp, preset="paper", epsilon=epsilon), callbacks=[watch])
        gaps = optimum - dp.exact.policy_values(mdp, model.policy)
        found = {"steps": model.gradient_steps, "largest_gap": gaps.max(), "mean_gap": gaps.mean()}
        rows.append({"epsilon": epsilon, **found})
        label = rf"DynPG, $\epsilon={epsilon}$"
        draw(*np.array(watch.points).T, color=colormaps["Blues"](shade), label=label)

    simpg = fit(dp.SimPG(mdp, preset="paper", epsilon=TARGET))
    steps, gaps = (simpg.run_curves[name][0] for name in ("gradient_steps", "mu_gap"))
    draw(steps, best - gaps, color="m", linestyle="--", label="SimPG")

    ends = np.array([[row["steps"], row["mean_gap"]] for row in rows]).T
    slope = np.polyfit(np.log(ends[0]), np.log(ends[1]), 1)[0]
    logarithmic.loglog(*ends, "b:", marker=".", label=f"DynPG's ends: slope {slope:.2f}")
    logarithmic.loglog(ends[0], 0.3 * ends[:, -1].prod() / ends[0], "r", label="constant / $n$")
    linear.axhline(best, color="r", linestyle=":", label="optimum")
    linear.set(title="(a) Value", xlabel="gradient steps $n$", ylabel=r"$V_0(\mu)$")
    linear.ticklabel_format(axis="x", scilimits=(0, 0))
    logarithmic.set(title="(b) Gap", xlabel="gradient steps $n$", xlim=(1e2, None))
    return {"DynPG": rows, "end_slope": slope, "SimPG_steps": simpg.gradient_steps}


def draw_horizons(axes: Any, horizons: tuple[int, ...]) -> dict[str, Any]:
    """Steps to a mean gap of `TARGET`, for games of several lengths."""
    games = [dp.catalogue.dice(horizon) for horizon in horizons]
    steps = {
        "SimPG": [fit(dp.SimPG(g, preset="paper", epsilon=TARGET)).gradient_steps for g in games],
        "DynPG": [dynpg_steps(game, TARGET, np.mean) for game in games],
    }
    slopes = {name: np.polyfit(np.log(horizons), np.log(n), 1)[0] for name, n in steps.items()}
    for (name, counts), style in zip(steps.items(), ("mo--", "bo-"), strict=True):
        axes.loglog(horizons, counts, style, label=f"{name}: slope {slopes[name]:.1f}")
    axes.set(title=f"(c) Steps to a gap of {TARGET}", xlabel="horizon $H$")
    axes.set_xticks(horizons, map(str, horizons))
    axes.set_xticks([], minor=True)
    return {"horizons": horizons, "steps": steps, "slopes": slopes}


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Train with the theorems' step sizes, from uniform policies, on all seven states."""
    figure = Figure(figsize=(12, 4.1), layout="constrained")
    panels = figure.subplots(1, 3)
    results = draw_training(*panels[:2])
    results["by_horizon"] = draw_horizons(panels[2], (2, 3, 5) if quick else (2, 3, 5, 7, 10, 14))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    for axes in panels[1:]:
        axes.legend()
    return results, figure

"""Klein 2024, Figure 5.3: how often sampled PG and DynPG solve the committal MDP."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.training import fit

DISCOUNTS = (0.9, 0.99)
BUDGET, TARGET, RUNS = 1200, 0.01, 2000
MEASURES = {
    "published": f"gap below {TARGET} after any update so far",
    "in_hand": f"gap below {TARGET} for the policy in hand",
}
Shares = dict[str, np.ndarray]


def published(name: str, mdp: Any, **options: Any) -> Any:
    """Section 5.4.2's PG or DynPG: one episode a step, from the problem's own starts."""

    def reach(stage: int) -> float:
        return (1 - mdp.discount ** (stage + 1)) / (1 - mdp.discount)

    options.update(gradient="sampled", preset="paper", mu=mdp.initial, max_env_steps=BUDGET)
    if name == "PG":
        return dp.PG(mdp, lr=2 / reach(5), steps=BUDGET, truncation=3, **options)
    # Eight stages take more than the budget.
    options.update(lr=lambda h: 2 / reach(h), steps=lambda h: math.ceil(45 * reach(h)), stages=8)
    return dp.DynPG(mdp, **options)


def successes(curves: dict[str, np.ndarray], budgets: np.ndarray) -> Shares:
    """Under each measure, the share of runs that have succeeded within each budget."""
    # Published DynPG is judged on the stage being trained, but holds the last finished one.
    best = np.minimum.accumulate(curves.get("live_gap", curves["gap"]), 1)
    points = np.stack([steps.searchsorted(budgets, "right") - 1 for steps in curves["env_steps"]])
    return {
        measure: (np.take_along_axis(gaps, points, 1) < TARGET).mean(0)
        for measure, gaps in zip(MEASURES, (best, curves["gap"]), strict=True)
    }


def default_successes(mdp: Any, runs: int, budgets: np.ndarray) -> Shares:
    """The default plans its last round by its budget, so each budget gets its own fit."""
    models = (fit(dp.DynPG(mdp, runs=runs, max_env_steps=budget)) for budget in budgets)
    found = [successes(model.run_curves, np.array([BUDGET])) for model in models]
    return {measure: np.concatenate([each[measure] for each in found]) for measure in MEASURES}


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Train all runs of each method at once, with the exact gap read after every update."""
    runs = 300 if quick else RUNS
    fine, coarse = np.arange(0, BUDGET + 1, 5), np.arange(0, BUDGET, 400 if quick else 100)
    coarse = BUDGET - coarse[::-1]
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(len(DISCOUNTS), len(MEASURES), sharex=True, sharey=True)
    results: dict[str, Any] = {"runs": runs, "interactions": BUDGET, "success": {}}
    for seed, (discount, row) in enumerate(zip(DISCOUNTS, panels, strict=True)):
        mdp, found = dp.catalogue.committal(discount=discount), {}
        for name in ("PG", "DynPG"):
            curves = fit(published(name, mdp, runs=runs, record_every=1, seed=seed)).run_curves
            found[name] = fine, successes(curves, fine)
        found["default DynPG"] = coarse, default_successes(mdp, runs, coarse)
        results["success"][str(discount)] = {
            name: {measure: share[-1] for measure, share in shares.items()}
            for name, (_, shares) in found.items()
        }
        for (measure, title), axes in zip(MEASURES.items(), row, strict=True):
            for name, (budgets, shares) in found.items():
                style = ".-" if budgets is coarse else "-"
                label = f"{name}: {shares[measure][-1]:.2f}"
                axes.plot(budgets, shares[measure], style, label=label)
            axes.set_title(rf"$\gamma={discount}$, {title}", fontsize="medium")
            axes.legend(loc="lower right")
    figure.supxlabel("interactions with the environment")
    figure.supylabel(f"share of {runs:,} runs")
    return results, figure

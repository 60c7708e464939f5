"""Steps to a fixed gap against the effective horizon, on a chain where softmax PG stalls.

Klein 2024, Section 5.4.1, cites such a problem but does not give it. This chain is our own.
"""

from typing import Any

import numpy as np
from lightning import Callback
from matplotlib import colormaps
from matplotlib.figure import Figure

import dynpg_torch as dp
from experiments.effort import dynpg_steps
from experiments.training import fit

TARGET = 0.1  # in every state
LARGE_STEP = 10.0


class Advancing(Callback):
    """Records the steps taken, and each link's probability of advancing."""

    def __init__(self) -> None:
        self.points: list[list[float]] = []

    def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
        """Read the policy."""
        table = dp.exact.policy_table(model.problem, model.policy)
        self.points.append([model.gradient_steps, *table[1:, 0]])


def pg_steps(chains: list[Any], lr: float | None, limit: int) -> list[int]:
    """PG's steps on each chain, up to the first on which `limit` is not enough."""
    counts = []
    for mdp in chains:
        model = fit(dp.PG(mdp, lr=lr or dp.theory.pg_step_size(mdp), epsilon=TARGET, steps=limit))
        if model.gradient_steps == limit:
            break
        counts.append(model.gradient_steps)
    return counts


def draw_links(axes: Any, horizon: int) -> list[float]:
    """Draw how PG unlearns the gamble, and return each link's least probability of advancing."""
    watch, mdp = Advancing(), dp.catalogue.stalling_chain(discount=1 - 1 / horizon)
    fit(dp.PG(mdp, lr=LARGE_STEP, epsilon=TARGET / 10, steps=10**7), callbacks=[watch])
    steps, *links = np.array(watch.points).T
    for link, chances in enumerate(links, 1):
        colour = colormaps["viridis"](0.9 * link / horizon)
        axes.loglog(steps, chances, color=colour, label=f"state {link}")
    axes.set(title=f"PG with step {LARGE_STEP:g}, effective horizon {horizon}")
    axes.set(xlabel="gradient steps", ylabel="probability of the best action")
    axes.legend()
    return [chances.min() for chances in links]


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Train with exact gradients from uniform policies, with all states equally weighted."""
    horizons, limit = ([2, 3, 4], 500_000) if quick else ([2, 3, 4, 5, 6, 7, 8], 20_000_000)
    chains = [dp.catalogue.stalling_chain(discount=1 - 1 / horizon) for horizon in horizons]
    steps = {
        "PG, theorem's step": pg_steps(chains, None, limit),
        f"PG, step {LARGE_STEP:g}": pg_steps(chains, LARGE_STEP, limit),
        "DynPG, theorem's step": [dynpg_steps(mdp, TARGET, np.max) for mdp in chains],
        "default DynPG": [fit(dp.DynPG(mdp, epsilon=TARGET)).gradient_steps for mdp in chains],
    }
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    counts, links = figure.subplots(1, 2)
    for name, found in steps.items():
        (line,) = counts.semilogy(horizons[: len(found)], found, "o-", label=name)
        if len(found) < len(horizons):
            counts.plot(horizons[len(found)], limit, "^", color=line.get_color(), markersize=9)
    counts.set(title=f"Steps to a gap of {TARGET} (▲: stopped unfinished)", xticks=horizons)
    counts.set(xlabel=r"effective horizon $1 / (1 - \gamma)$", ylabel="gradient steps")
    counts.legend(loc="lower right", bbox_to_anchor=(1, 0.17))
    least = draw_links(links, 4 if quick else 5)
    return {"horizons": horizons, "limit": limit, "steps": steps, "least_advancing": least}, figure

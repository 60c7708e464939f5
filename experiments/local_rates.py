"""Klein 2024, Corollaries 6.23, 6.25 and 6.27: sampled gradients started near the optimum.

Each run takes one episode a step, of size `lr * (1 + n / delay) ** -exponent`, and starts at half
of its lemma's radius.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy import ndarray as Array
from scipy import optimize, special

import dynpg_torch as dp
from experiments.training import fit

TRANSITIONS = [
    [[0.6, 0.3, 0.1], [0.1, 0.4, 0.5]],
    [[0.2, 0.5, 0.3], [0.5, 0.1, 0.4]],
    [[0.3, 0.3, 0.4], [0.2, 0.7, 0.1]],
]
REWARDS = np.array([[1.0, 0.0], [0.1, 0.9], [1.0, 0.2]])
BEST = np.eye(2)[REWARDS.argmax(1)]
DISCOUNT, HORIZON, ENTROPY = 0.5, 3, 2.0
SHARE = 0.5  # the lemmas' alpha
Trace = tuple[Array, Array, Any]  # steps [points], gaps [runs, points], the radius or radii [runs]


def at_half_radius(logits: Callable[[float], Array], excess: Callable[[Array], float]) -> Array:
    """The logits along a path at which `excess`, of their probabilities, is 0."""
    return logits(optimize.brentq(lambda x: excess(special.softmax(logits(x), 1)), 0, 20))


def stationary(entropy: float, options: dict[str, Any]) -> Trace:
    """PG with the unbiased geometric-horizon estimator, with or without an entropy bonus."""
    mdp = dp.TabularMDP(TRANSITIONS, REWARDS, discount=DISCOUNT, layout="SAS")
    if entropy:
        solution = dp.exact.solve_regularised(mdp, entropy)
        centre, radius = solution.q_values / entropy, dp.theory.entropy_radius(mdp, entropy, SHARE)
    else:
        solution, centre = dp.solve(mdp), np.zeros_like(REWARDS)
        radius = dp.theory.pg_local_domination(mdp, SHARE)[0]

    def excess(table: Array) -> float:
        values = dp.exact.regularised_values(mdp, table[None], entropy)[1][0]
        return solution.value - values.mean() - radius / 2

    start = at_half_radius(lambda x: centre + x * BEST, excess)
    model = dp.PG(mdp, estimator="geometric", entropy=entropy, initial_logits=start, **options)
    curves = fit(model).run_curves
    return curves["gradient_steps"][0], curves["gap"], radius


def stage(options: dict[str, Any]) -> Trace:
    """DynPG's stage for time 0. The later time steps take one step each, and are then frozen."""
    mdp = dp.TabularMDP(TRANSITIONS, REWARDS, HORIZON, layout="SAS")

    def bandit(tables: Array) -> tuple[Array, float]:
        q = dp.exact.regularised_values(mdp, tables)[0][0]
        return q, dp.theory.stage_local_domination(q, SHARE, mdp.initial)[0]

    def excess(table: Array) -> float:
        q, radius = bandit(np.tile(table, (HORIZON, 1, 1)))
        return (q.max(1) - (table * q).sum(1)).mean() - radius / 2

    later, start = HORIZON - 1, at_half_radius(lambda x: x * BEST, excess)
    counts = [1] * later + [options["steps"]]
    model = fit(dp.DynPG(mdp, initial_logits=start, **{**options, "steps": counts.__getitem__}))
    bandits = [
        bandit(np.stack([dp.exact.policy_table(mdp, policy, t) for t in range(HORIZON)]))
        for policy in model.policies
    ]
    best, radii = np.array([(q.max(1).mean(), radius) for q, radius in bandits]).T
    steps = model.run_curves["gradient_steps"][0] - later
    return steps, best[:, None] - model.run_curves["value"], radii


# title: how to train, beta, lr, delay, exponent
CASES: dict[str, tuple[Callable[[dict[str, Any]], Trace], float, float, int, float]] = {
    "PG (6.23)": (lambda options: stationary(0.0, options), 1, 0.1, 100, 2 / 3),
    "PG with entropy (6.25)": (lambda options: stationary(ENTROPY, options), 0.5, 4e-4, 4000, 0.9),
    "A DynPG stage (6.27)": (stage, 1, 0.1, 300, 2 / 3),
}


def decay(delay: int, exponent: float) -> Callable[[Any], Any]:
    """A scheduler of order n^-exponent, whose first steps are too small to leave the region."""
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: (1 + n / delay) ** -exponent
    )


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Measure the slope of the mean gap over the last decade of steps."""
    steps, runs = (60_000, 30) if quick else (1_000_000, 50)
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    results: dict[str, Any] = {"steps": steps, "runs": runs, "cases": {}}
    for (title, case), axes in zip(CASES.items(), figure.subplots(1, len(CASES)), strict=True):
        train, beta, lr, delay, exponent = case
        options = {"preset": "paper", "runs": runs, "steps": steps, "lr": lr}
        marks, gaps, radius = train({**options, "scheduler": decay(delay, exponent)})
        marks, gaps = marks[marks > 0], gaps[:, marks > 0]
        rate, promised = (
            dp.diagnostics.ConvergenceRate(0),
            dp.optim.convergence_rate(beta, exponent),
        )
        mean = gaps.mean(0)
        rate.update(torch.from_numpy(marks), torch.from_numpy(mean))
        found = results["cases"][title] = {
            "slope": -rate.compute().item(),
            "theory_slope": -promised,
            "radius": np.mean(radius),
            "first_gap": mean[0],
            "last_gap": mean[-1],
            "share_that_stayed": np.mean(gaps.max(1) <= radius),
        }
        tail = np.array([steps / 100, steps])
        axes.loglog(marks, gaps.T, color="tab:blue", alpha=0.15, linewidth=0.6)
        axes.loglog(marks, mean, color="tab:red", label=f"mean: slope {found['slope']:.2f}")
        line = 2 * mean[-1] * (tail / steps) ** -promised
        axes.loglog(tail, line, "k-.", label=f"corollary: {-promised:.2f}")
        axes.axhline(found["radius"], color="gray", linestyle=":", label="the region's radius")
        axes.set(title=title, xlabel="step $n$", ylabel="gap")
        axes.legend(loc="lower left")
    return results, figure

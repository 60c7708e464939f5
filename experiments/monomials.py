"""Klein 2024, Figure 6.1: SGD and heavy ball on |x|^p with standard normal gradient noise."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import dynpg_torch as dp

FIRST_STEP_SIZES = {2: 0.2, 3: 0.13, 6: 0.004, 12: 1e-6}
MOMENTA = {"SGD": 0.0, "heavy ball": 0.5}
RUNS = 100


def descend(power: int, marks: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """Return the loss [method, mark, run] at iterates number `marks`, where the start is 1."""
    shape = (len(MOMENTA), RUNS)
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1
    x = (uniform + 1.5 * uniform.sign()).requires_grad_()
    rows = x.detach().unbind()
    groups = [{"params": row, "momentum": m} for row, m in zip(rows, MOMENTA.values(), strict=True)]
    optimizer = dp.HeavyBall(groups, lr=FIRST_STEP_SIZES[power])
    decay = dp.PowerDecay(optimizer, dp.optim.best_step_exponent(1 - 1 / power))
    losses: list[np.ndarray] = []
    for step in range(1, marks[-1] + 1):
        loss = x.abs() ** power
        if step == marks[len(losses)]:
            losses.append(loss.detach().numpy())
        (gradient,) = torch.autograd.grad(loss.sum(), x)
        gradient += torch.randn(shape, generator=generator)
        for row, noisy in zip(rows, gradient, strict=True):
            row.grad = noisy
        optimizer.step()
        decay.step()
    return np.stack(losses, axis=1)


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Draw every run, and measure the slope of the mean loss over the last decade of steps."""
    steps = 2_000 if quick else 100_000
    marks = np.unique(np.geomspace(1, steps, 300).round().astype(int))
    generator = torch.Generator().manual_seed(0)
    figure = Figure(figsize=(13, 6), layout="constrained")
    panels = figure.subplots(len(MOMENTA), len(FIRST_STEP_SIZES), sharex=True)
    results: dict[str, Any] = {"steps": steps, "runs": RUNS, "powers": {}}
    for power, column in zip(FIRST_STEP_SIZES, panels.T, strict=True):
        beta = 1 - 1 / power
        slope = -dp.optim.convergence_rate(beta)
        found = results["powers"][str(power)] = {"beta": beta, "theory_slope": slope}
        for name, axes, losses in zip(
            MOMENTA, column, descend(power, marks, generator), strict=True
        ):
            mean = losses.mean(1)
            rate = dp.diagnostics.ConvergenceRate(level=0)
            rate.update(torch.from_numpy(marks), torch.from_numpy(mean))
            found[name] = {"slope": -rate.compute().item(), "final_mean_loss": mean[-1]}

            axes.loglog(marks, losses, color="tab:blue", alpha=0.1, linewidth=0.5)
            axes.loglog(marks, mean, color="tab:red", label=f"mean: {found[name]['slope']:.2f}")
            theory = 3 * mean[-1] * (marks / steps) ** slope
            axes.loglog(marks, theory, "k-.", label=f"theory: {slope:.2f}")
            axes.set(title=rf"{name}, $p={power}$, $\beta={beta:.2f}$", ylim=(mean[-1] / 1e3, None))
            axes.legend(title="slope", loc="lower left")
    figure.supxlabel("step $n$")
    figure.supylabel("$|X_n|^p$")
    return results, figure

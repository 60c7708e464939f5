"""The accuracy and the cost of the gradient-domination diagnostics."""

import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dynpg_torch as dp
from experiments.training import fit

Function = Callable[[Tensor], Tensor]
SIGNED_FEATURES = torch.tensor([[1.0, 0.5], [0.4, 1.0], [2.0, -0.3], [0.2, 0.9]])
REWARDS = torch.tensor([1.0, 0.5, 0.0])


def regularised_gap(x: Tensor) -> Tensor:
    """The gap of a softmax bandit with entropy weight 1/2."""
    value = x.softmax(0) @ (REWARDS.to(x) - 0.5 * x.log_softmax(0))
    return 0.5 * (REWARDS.to(x) / 0.5).logsumexp(0) - value


# name: function, start, level, beta
KNOWN: dict[str, tuple[Function, list[float], float, float]] = {
    "|x|^2 + 3": (lambda x: (x**2).sum() + 3, [1.5, -1], 3, 1 / 2),
    "|x|^3 - 2": (lambda x: (x.abs() ** 3).sum() - 2, [1.5, -1], -2, 2 / 3),
    "|x|^12 + 3": (lambda x: (x**12).sum() + 3, [1.5], 3, 11 / 12),
    "x^2 + y^4": (lambda x: x[0] ** 2 + x[1] ** 4, [1, 1], 0, 3 / 4),
    "(xyz)^2": (lambda x: x.prod() ** 2, [1, 1, 1], 0, 5 / 6),
    "logistic": (lambda x: F.softplus(-SIGNED_FEATURES.to(x) @ x).mean(), [0, 0], 0, 1),
    "softmax": (lambda x: 1 - x.softmax(0) @ REWARDS.to(x), [0, 0, 0], 0, 1),
    "entropy": (regularised_gap, [0, 0, 0], 0, 1 / 2),
}


def estimate(
    function: Function,
    start: list[float],
    dtype: torch.dtype = torch.float64,
    rotate: bool = False,
    scale: float = 1.0,
    noise: float = 0.0,
    seed: int = 0,
    **options: Any,
) -> Any:
    """Estimate beta for a function, perhaps rotated, scaled or with normal gradient noise."""
    generator, size = torch.Generator().manual_seed(seed), len(start)
    turn = torch.eye(size, dtype=dtype)
    if rotate:
        turn = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=dtype))[0]
    x = (turn.T @ torch.tensor(start, dtype=dtype)).requires_grad_()

    def loss() -> Tensor:
        tilt = noise * torch.randn(size, generator=generator, dtype=dtype)
        return scale * function(turn @ x) + tilt @ x

    return dp.estimate_gradient_domination(loss, x, seed=seed, **options)


def worst_error(name: str, quick: bool) -> float:
    """The largest error of beta over precisions, rotations, scales and ways to get the level."""
    function, start, level, beta = KNOWN[name]
    cases = itertools.product([torch.float32, torch.float64], [True, False], [1e-4, 1, 1e4])
    errors = []
    for seed, (dtype, rotate, scale) in enumerate(itertools.islice(cases, 1 if quick else None)):
        for given in [None] if quick else [None, level * scale]:
            found = estimate(function, start, dtype, rotate, scale, seed=seed, level=given).beta
            errors.append(1.0 if found is None else abs(found - beta))
    return max(errors)


def coverage(name: str, noise: float, trials: int) -> dict[str, float]:
    """How many intervals hold the true beta on noisy gradients, and the widest of them."""
    function, start, _, beta = KNOWN[name]
    options: dict[str, Any] = {"noise": noise, "max_evaluations": 4000}
    fits = [estimate(function, start, seed=seed, **options) for seed in range(trials)]
    intervals = [fit.interval for fit in fits if fit.interval]
    covered = sum(low <= beta <= high for low, high in intervals)
    return {"trials": trials, "covered": covered, "widest": max(b - a for a, b in intervals)}


class Regression(LightningModule):
    """A tanh network on random data."""

    def __init__(self, width: int, rows: int, batch_size: int = 32) -> None:
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
            self.inputs = torch.randn(rows, width)
        self.batch_size = batch_size

    def training_step(self, batch: Tensor) -> Tensor:
        """The squared error against the sine of the first input."""
        return F.mse_loss(self.net(batch), batch[:, :1].sin())

    def train_dataloader(self) -> DataLoader:
        """Ready-made batches, so that loading hides none of the monitor's cost."""
        return DataLoader(self.inputs.split(self.batch_size), batch_size=None)  # type: ignore[arg-type]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Plain SGD, the cheapest step to compare with."""
        return torch.optim.SGD(self.parameters(), 0.005)


def monitor_cost(width: int, epochs: int, repeats: int) -> dict[str, Any]:
    """The share of time that the monitor adds over pairs of runs, and whether weights agree."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    weights = {}
    for _, watched in itertools.product(range(repeats), seconds):
        module, callbacks = Regression(width, 3200), [dp.GradientDominationMonitor()] * watched
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            fit(module, max_epochs=epochs, logger=TensorBoardLogger(folder), callbacks=callbacks)
            seconds[watched].append(time.perf_counter() - start)
        weights[watched] = nn.utils.parameters_to_vector(module.parameters())
    extra = np.divide(seconds[True], seconds[False]) - 1
    return {
        "extra_time": float(np.median(extra)),
        "quartiles": np.quantile(extra, [0.25, 0.75]).tolist(),
        "identical": weights[True].equal(weights[False]),
    }


def large_network(width: int) -> dict[str, Any]:
    """Estimate beta for a network that can fit its four examples, and watch the memory."""
    module, process = Regression(width, 4), psutil.Process()
    sizes = [process.memory_info().rss]

    def loss() -> Tensor:
        sizes.append(process.memory_info().rss)
        return module.training_step(module.inputs)

    start, count = time.process_time(), sum(p.numel() for p in module.parameters())
    return {
        "parameters": count,
        "beta": dp.estimate_gradient_domination(loss, module).beta,
        "seconds": time.process_time() - start,
        "bytes_per_parameter": (max(sizes) - sizes[0]) / count,
    }


def run(quick: bool) -> tuple[dict[str, Any], Figure]:
    """Measure everything, and draw the points behind each known exponent."""
    trials, noises = 3 if quick else 100, {"|x|^2 + 3": 0.3, "x^2 + y^4": 0.03}
    runs = [(32, 1, 1)] if quick else [(32, 20, 15), (1000, 10, 15)]
    results = {
        "large_network": large_network(100 if quick else 1000),
        "worst_error": {name: worst_error(name, quick) for name in KNOWN},
        "coverage": {name: coverage(name, noise, trials) for name, noise in noises.items()},
        "monitor": {f"width {run[0]}": monitor_cost(*run) for run in runs},
    }
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, (function, start, _, beta) in KNOWN.items():
        found = estimate(function, start)
        label = f"{name}: {found.beta:.3f} (true {beta:.3f})"
        axes.loglog(found.gaps, found.gradient_norms, ".", markersize=3, label=label)
    axes.set(xlabel="loss - level", ylabel="gradient norm", xlim=(1e-24, 1e3), ylim=(1e-22, 1e3))
    axes.legend(title=r"$\beta$", loc="lower right", fontsize="small")
    return results, figure

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dynpg_torch.diagnostics import (
    ConvergenceRate,
    DominationFit,
    LocalSmoothness,
    NoiseConstants,
)
from dynpg_torch.diagnostics.observations import Observations, fit_along_path


def power_path(power, count=60):
    """Losses [n] and gradients [n, 1] of |x|^power + 3."""
    x = torch.logspace(0, -1, count, dtype=torch.float64)
    return x**power + 3, power * x[:, None] ** (power - 1)


@pytest.mark.parametrize("level", [None, 3])
@pytest.mark.parametrize("power", [2, 4])
def test_fits_an_exact_path(power, level):
    metric = DominationFit(level)
    for loss, gradient in zip(*power_path(power), strict=True):
        metric.update(loss, gradient)
    fit = {name: value.item() for name, value in metric.compute().items()}
    assert fit["beta_low"] < 1 - 1 / power < fit["beta_high"] < fit["beta_low"] + 0.01
    assert (fit["constant"], fit["level"]) == pytest.approx((power, 3), rel=1e-2)


def test_uses_the_end_of_a_path_that_changes_direction():
    metric, x = DominationFit(), torch.tensor([5.0, 0.3], dtype=torch.float64)
    for _ in range(400):
        gradient = torch.stack([2 * x[0], 4 * x[1] ** 3])
        metric.update(x[0] ** 2 + x[1] ** 4, gradient)
        x = x - 0.1 * gradient
    assert metric.estimate().beta == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(("power", "level", "loss_noise"), [(2, 3, 0), (4, None, 0), (4, 3, 0.002)])
def test_noisy_intervals_cover_beta_in_90_of_100_trials(power, level, loss_noise):
    losses, gradients = (x.numpy() for x in power_path(power, 200))
    random, covered = np.random.default_rng(0), 0
    for _ in range(100):
        # The rows of `summarise`, in bulk: two draws with noise in 10 dimensions.
        first, second = np.pad(gradients, ((0, 0), (0, 9))) + random.normal(0, 0.05, (2, 200, 10))
        drawn = losses + random.normal(0, loss_noise, (2, 200))
        columns = np.arange(200), drawn.mean(0), drawn.var(0), 1e-16, (first * second).sum(1)
        columns += ((first - second) ** 2).sum(1) / 2, 2
        rows = np.stack(np.broadcast_arrays(*columns), axis=1)
        low, high = fit_along_path(Observations.from_rows(rows), level).interval or (0, 0)
        covered += low <= 1 - 1 / power <= high and high - low < 0.2
    assert covered >= 90


def test_the_squared_norm_is_unbiased_over_the_pairs_of_an_epoch():
    gradients = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    metric = DominationFit()
    for pair in torch.combinations(torch.arange(5)):
        metric.update(1.0, gradients[pair], batches=5)
    seen = metric.observations()
    assert seen.square.mean() == pytest.approx(gradients.mean(0).square().sum().item())
    assert seen.noise.mean() == pytest.approx(gradients.var(0, correction=0).sum().item())


def test_pure_noise_gives_no_number():
    torch.manual_seed(0)
    metric = DominationFit()
    for _ in range(200):
        metric.update(torch.rand(2), torch.randn(2, 5))
    assert metric.compute()["beta"].isnan()
    assert "noise floor" in metric.estimate().reason


def test_recovers_the_noise_constants():
    torch.manual_seed(0)
    metric = NoiseConstants(level=0)
    for gap in (0.01, 1, 3):
        for norm in (0.1, 1, 2):
            variance = 2 * gap + 0.5 * norm**2 + 0.3
            for _ in range(9):
                gradients = (norm + variance**0.5 * torch.randn(64, 100)) / 10
                metric.update(gap, gradients)
    fitted = [metric.compute()[name].item() for name in "ABC"]
    assert fitted == pytest.approx([2, 1.5, 0.3], rel=0.05)


@pytest.mark.parametrize("level", [None, 2])
def test_measures_a_convergence_rate(level):
    metric, steps = ConvergenceRate(level), torch.arange(1, 1001)
    metric.update(steps, 2 + 5 * steps.double() ** -0.6)
    assert metric.compute().item() == pytest.approx(0.6, abs=0.002)


def test_smoothness_is_the_largest_curvature_seen():
    metric, hessian = LocalSmoothness(), torch.diag(torch.tensor([1.0, 7.0]))
    metric.update(torch.zeros(2), torch.zeros(2))
    assert metric.compute().isnan()
    for move in torch.eye(2).flip(0):
        metric.update(move, hessian @ move)
    assert metric.compute() == 7


def test_refuses_mismatched_draws():
    with pytest.raises(ValueError, match="losses"):
        DominationFit().update(torch.ones(3), torch.ones(2, 5))


def all_metrics(indices):
    losses, gradients = power_path(4)
    fit, noise, rate, smooth = (
        DominationFit(),
        NoiseConstants(3),
        ConvergenceRate(3),
        LocalSmoothness(),
    )
    for i in indices:
        fit.update(losses[i], gradients[i])
        noise.update(losses[i], gradients[i] + torch.tensor([[0.1], [-0.1]]))
        rate.update(i + 1, losses[i])
        smooth.update(torch.ones(1), gradients[i])
    values = [*fit.compute().values(), *noise.compute().values(), rate.compute(), smooth.compute()]
    return [value.item() for value in values] + [fit.estimate().beta]


def compare_on_rank(rank, store, expected):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for split in (10, 0):  # unequal shares, then a rank with nothing
        mine = range(split, 60) if rank else range(split)
        assert all_metrics(mine) == pytest.approx(expected)
    dist.destroy_process_group()


def test_two_ranks_agree_with_one_process(tmp_path):
    expected = all_metrics(range(60))
    assert all(map(math.isfinite, expected))
    arguments = (tmp_path / "store", expected)
    torch.multiprocessing.start_processes(compare_on_rank, arguments, 2, start_method="fork")

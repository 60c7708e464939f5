import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dynpg_torch as dp
from experiments.diagnostics import KNOWN, estimate


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize(
    ("dtype", "rotate", "scale", "level_given"),
    [
        (torch.float32, True, 1e-4, True),
        (torch.float64, True, 1e4, False),
    ],
)
def test_known_exponents(name, dtype, rotate, scale, level_given):
    function, start, level, beta = KNOWN[name]
    level *= scale
    fit = estimate(function, start, dtype, rotate, scale, level=level if level_given else None)
    assert fit.beta == pytest.approx(beta, abs=0.01)
    assert fit.level == pytest.approx(level, abs=1e-9 * scale)
    inside = fit.gaps <= fit.region[1]
    assert (fit.gradient_norms >= 0.999 * fit.constant * fit.gaps**fit.beta)[inside].all()


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.floats(2, 10), st.floats(-100, 100))
def test_any_power_with_its_constant_and_step_exponent(power, level):
    fit = estimate(lambda x: ((x - 2).abs() ** power).sum() + level, [0.5])
    assert fit.interval[0] <= 1 - 1 / power <= fit.interval[1]
    assert fit.constant == pytest.approx(power, rel=0.02)
    assert fit.step_exponent == pytest.approx(2 * (power - 1) / (3 * power - 4), abs=1e-3)
    assert fit.rate == pytest.approx(power / (3 * power - 4), abs=1e-3)


@pytest.mark.parametrize(
    ("function", "start", "beta"),
    [
        (lambda x: x[0] ** 2 + x[1] ** 4 + 1, [0, 0], 3 / 4),
        (lambda x: x[0] ** 2 + x[1] ** 4, [1, 0], 3 / 4),  # descent alone never sees y
        (lambda x: x[0] ** 4 + (x[1:] ** 2).sum(), [0] * 30, 3 / 4),
        (lambda x: x.prod() ** 2, [0, 0, 0], 5 / 6),  # where three planes of minima cross
        (lambda x: x.prod() ** 2, [1, 2, 3], 1 / 2),  # on one of them
        (lambda x: (x @ x - 1) ** 2, [1, 2], 1 / 2),
        (lambda x: (x**4 + 1e-4 * x**2).sum(), [1, 2], 1 / 2),
    ],
)
def test_finds_the_worst_direction(function, start, beta):
    assert estimate(function, start).beta == pytest.approx(beta, abs=0.01)


def test_an_ill_conditioned_float32_quadratic_has_its_least_curvature_as_constant():
    curvatures = torch.logspace(0, -6, 8)
    fit = estimate(lambda x: curvatures @ (x - 0.3) ** 2 / 2 + 2, [1] * 8, torch.float32, True)
    assert fit.beta == pytest.approx(0.5, abs=0.005)
    assert fit.constant == pytest.approx(2e-6**0.5, rel=0.2)


@pytest.mark.parametrize(
    ("function", "start", "options", "reason"),
    [
        (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, [1, 0], {}, "saddle"),
        (lambda x: (x**3).sum(), [1], {}, "saddle"),
        (lambda x: x.sum(), [1, 1], {}, "not near a minimum"),
        (lambda x: -x.log().sum(), [1], {}, "not near a minimum"),
        (lambda x: 0 * x.sum(), [1], {}, "flat"),
        (lambda x: x.abs().sum(), [1, 0.7], {}, "kink"),
        (lambda x: x.sqrt().sum(), [-1], {}, "not finite"),
        (lambda x: x @ x + 1, [1], {"level": 0}, "not at the given level"),
        (lambda x: x @ x + 1, [1], {"level": 1.1}, "not at the given level"),
        (lambda x: (x**4).sum(), [1], {"max_evaluations": 100}, "max_evaluations"),
    ],
)
def test_gives_a_reason_instead_of_a_wrong_number(function, start, options, reason):
    fit = estimate(function, start, **options)
    assert (fit.beta, fit.interval, fit.constant, fit.level, fit.rate) == (None,) * 5
    assert reason in fit.reason
    assert reason in str(fit)


def test_a_tanh_network_has_the_constant_of_its_hessian():
    torch.manual_seed(0)
    inputs, network = torch.randn(30, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    targets = network(inputs).detach()
    fit = dp.estimate_gradient_domination(lambda: F.mse_loss(network(inputs), targets), network)
    rows = [torch.autograd.grad(network(x), list(network.parameters())) for x in inputs]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    least_curvature = 2 * torch.linalg.svdvals(jacobian)[-1].item() ** 2 / len(inputs)
    assert fit.beta == pytest.approx(0.5, abs=0.005)
    assert fit.constant == pytest.approx((2 * least_curvature) ** 0.5, rel=0.2)


def test_a_custom_autograd_function_is_measured_in_its_own_precision():
    class Quartic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x**4).sum()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * 4 * ctx.saved_tensors[0] ** 3

    x = torch.ones(1, requires_grad=True)
    fit = dp.estimate_gradient_domination(lambda: Quartic.apply(x), x)
    assert fit.beta == pytest.approx(0.75, abs=0.01)


def noisy(function, start, noise, seed):
    return estimate(function, start, noise=noise, seed=seed, max_evaluations=2500)


@pytest.mark.parametrize(("name", "noise"), [("|x|^2 + 3", 0.3), ("x^2 + y^4", 0.02)])
def test_noisy_intervals_cover_beta_and_tell_a_half_from_three_quarters(name, noise):
    function, start, _, beta = KNOWN[name]
    intervals = [noisy(function, start, noise, seed).interval for seed in range(6)]
    assert sum(low <= beta <= high for low, high in intervals) >= 5
    assert all(high - low < 0.125 for low, high in intervals)


@pytest.mark.parametrize(
    ("function", "noise", "reason"),
    [(lambda x: x @ x, 100, "noise floor"), (lambda x: x[0] ** 2 - x[1] ** 2, 0.01, "saddle")],
)
def test_noise_can_leave_no_answer(function, noise, reason):
    assert reason in noisy(function, [0.1, 0.1], noise, 0).reason


@pytest.mark.parametrize("is_random", [False, True])
def test_leaves_everything_as_it_was(is_random):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.5 * is_random))
    inputs, calls, private = torch.randn(8, 2), torch.zeros(()), torch.Generator()
    # Not an input: the loss's own in-place call would then spoil the pending graph.
    other = torch.randn(3, 2)

    def loss():
        calls.add_(1)
        other[:2].t_()  # changes a view, not the data
        noise = random.random() + np.random.rand() + torch.rand((), generator=private)
        return (network(inputs) - is_random * noise).square().mean()

    def state():
        tensors = [*network.state_dict().values(), network[0].weight.grad, calls, inputs, other]
        tensors += [torch.get_rng_state(), private.get_state()]
        return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[1:3][1]

    loss().backward()
    pending = loss()
    before = state()
    with torch.no_grad():
        dp.estimate_gradient_domination(loss, network.parameters(), max_evaluations=100)
    assert state() == before
    pending.backward()  # raises if a saved tensor was seen to change


def test_restores_the_parameters_when_the_loss_raises():
    x = torch.ones(2, requires_grad=True)

    def loss():
        if x[0] != 1:
            raise KeyboardInterrupt
        return x @ x

    with pytest.raises(KeyboardInterrupt):
        dp.estimate_gradient_domination(loss, x)
    assert x.tolist() == [1, 1]


def test_many_parameters_need_no_square_matrix():
    x = torch.ones(100_000, requires_grad=True)  # whose Hessian would take 80 GB
    assert dp.estimate_gradient_domination(lambda: x @ x, x).beta == pytest.approx(0.5, abs=0.005)


X, Y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda: X**2, [X]), "one element"),
        ((lambda: (X @ X).backward(), [X]), "backward"),
        ((lambda: 1.0, [X]), "one element"),
        ((lambda: Y @ Y, [X]), "does not depend"),
        ((lambda: X @ X, []), "no tensor"),
        ((lambda: X @ X, [1.0]), "params must be"),
        ((lambda: X @ X, [X], float("nan")), "level"),
    ],
)
def test_refuses_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        dp.estimate_gradient_domination(*arguments)

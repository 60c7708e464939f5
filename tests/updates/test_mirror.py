import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from dynpg_torch.updates.bregman import Power, Tsallis, make_divergence
from dynpg_torch.updates.mirror import Homotopy, mirror_step

POTENTIALS = [
    ("kl", lambda x: x * x.log()),
    ("euclidean", lambda x: x**2),
    ("power:4", lambda x: x**4),
    ("tsallis", lambda x: x**1.5 / 0.5),
    (Tsallis(3), lambda x: x**3 / 2),
    (torch.cosh, torch.cosh),
    (lambda x: x * x.log(), lambda x: x * x.log()),
]


@pytest.mark.parametrize(("name", "v"), POTENTIALS)
@pytest.mark.parametrize(("eta", "tau"), [(0.3, 0.0), (4.0, 0.2)])
def test_the_step_solves_its_optimisation_problem(name, v, eta, tau):
    rng = np.random.default_rng(0)
    old, q = torch.tensor(rng.dirichlet(np.ones(4)), requires_grad=True), rng.normal(size=4)
    slope = torch.autograd.grad(v(old).sum(), old)[0].numpy()

    def cost(p):
        return (1 + eta * tau) * float(v(torch.tensor(p)).sum()) - (eta * q + slope) @ p

    simplex = {"bounds": [(1e-12, 1)] * 4, "constraints": optimize.LinearConstraint([1] * 4, 1, 1)}
    wanted = optimize.minimize(cost, np.full(4, 0.25), method="SLSQP", tol=1e-15, **simplex).x
    keep, divergence = 1 / (1 + eta * tau), make_divergence(name)
    logits = mirror_step(old.log()[None], torch.tensor(q)[None], divergence, eta * keep, keep)
    np.testing.assert_allclose(logits.softmax(1)[0], wanted, atol=2e-6)


@given(
    st.sampled_from(["kl", "euclidean", "tsallis", "power:1.1", "power:4"]),
    st.integers(0, 99),
    st.floats(-30, 290),
    st.floats(0, 1),
)
def test_any_step_is_finite_legal_and_no_worse(name, seed, log_step, keep):
    generator, divergence = torch.Generator().manual_seed(seed), make_divergence(name)
    logits, q = torch.randn(2, 6, 5, generator=generator, dtype=torch.float64)
    illegal = (torch.rand(6, 5, generator=generator) < 0.4) & (torch.arange(5) > 0)
    masked = q.masked_fill(illegal, -math.inf)
    new = mirror_step(logits, masked, divergence, 10**log_step, keep)
    assert new.isfinite().all() and not new.softmax(1)[illegal].any()
    plain = mirror_step(logits, masked, divergence, 10**log_step).softmax(1)
    before = logits.masked_fill(illegal, -math.inf).softmax(1)
    assert ((plain - before) * q).sum(1).min() >= -1e-9


def test_rounding_error_between_tied_actions_is_not_blown_up():
    q, logits = torch.tensor([[1.0, 1 + 2e-16, 0.5]], dtype=torch.float64), torch.zeros(1, 3)
    step, keep = Homotopy(rate=0.9).at(10**6)
    literal = mirror_step(logits, q, make_divergence(), step, keep)
    guarded = mirror_step(logits, q, make_divergence(), step, keep, tolerance=1e-14)
    assert literal.softmax(1).tolist() == [[0, 1, 0]]
    assert guarded.softmax(1).tolist() == [[0.5, 0.5, 0]]


def test_the_schedules_are_the_published_ones():
    assert Homotopy(rate=0.9).at(3) == pytest.approx((0.9**-8 * 0.9, 0.9))
    assert Homotopy(lr=2.0).at(3) == pytest.approx((2 / 1.5, 1 / 1.5))
    assert Homotopy(rate=0.9, growth=0.5, tau=0).at(3) == pytest.approx((0.9**-2, 1))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("hellinger", "give .kl."),
        ("kl:2", "give .kl."),
        ("tsallis:1", "above 1"),
        (torch.sqrt, "strictly convex"),
        (lambda x: 2 * x, "strictly convex"),
        (lambda x, y: x, "torch function"),
        (Power, "torch function"),
    ],
)
def test_a_bad_divergence_is_explained(given, message):
    with pytest.raises(ValueError, match=message):
        make_divergence(given)

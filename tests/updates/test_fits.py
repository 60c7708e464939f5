import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import dynpg_torch as dp
from dynpg_torch.estimators.choices import ContinuousChoices
from dynpg_torch.policies import MLP, Table, make_network
from dynpg_torch.policies.actions import actions_of
from dynpg_torch.problems.stepper import View
from dynpg_torch.runtime.seeds import own_global_rng, seeded
from dynpg_torch.updates.descent import Descent
from dynpg_torch.updates.logits import fit_logits
from dynpg_torch.updates.means import newton_targets
from dynpg_torch.updates.soap import Soap


def test_soap_solves_a_badly_conditioned_regression_that_adam_does_not():
    generator = seeded(0)
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0]
    x = torch.randn(256, 8, generator=generator) * torch.logspace(0, -2, 8) @ rotation
    y = x @ torch.randn(8, 2, generator=generator)
    ours, theirs = (torch.zeros(2, 8, requires_grad=True) for _ in range(2))
    soap, adam = Soap([ours]), torch.optim.Adam([theirs])

    def loss(weight):
        return (x @ weight.T - y).square().mean()

    for step in range(200):
        adam.param_groups[0]["lr"] = rate = 0.1 * (1 - step / 200)
        soap.step(torch.autograd.grad(loss(ours), [ours]), rate)
        (theirs.grad,) = torch.autograd.grad(loss(theirs), [theirs])
        adam.step()
    assert loss(ours) < loss(theirs) / 10


def test_a_few_states_with_huge_noise_do_not_move_the_boundary():
    x = 2 * torch.rand(32_768, 1, generator=seeded(0)) - 1
    noise = torch.randn(len(x), generator=seeded(1)) * torch.where(x[:, 0] > 0.6, 100, 0.1)
    q = torch.stack([torch.zeros(len(x)), x[:, 0] + 0.4 + noise])
    grid, errors = torch.linspace(-1, 0.5, 1501)[:, None], []
    for seed in range(3):
        with own_global_rng(seed):
            network = make_network(dp.catalogue.BermudanPut(), "mlp", [16, 16], "silu")
            fit_logits(
                network, x, torch.arange(2)[:, None].expand_as(q), q, Descent(200, 512, 0.015)
            )
        errors.append(int((network(grid).argmax(1) != (grid[:, 0] > -0.4)).sum()))
    assert max(errors) < 40  # equal weights miss by 70 to 90 thousandths


def test_a_nan_loss_stops_the_fit():
    with pytest.raises(ValueError, match="loss is nan"):
        Descent(5, 4, 0.01).run(MLP(1, 1), torch.ones(4, 1), lambda out, _: out.sum() * torch.nan)


@pytest.mark.parametrize(("noise", "start"), [(0.0, 0), (10.0, 150)])
def test_a_search_fits_clean_targets_longer_and_noisy_ones_more_gently(noise, start):
    x = torch.randn(4096, 2, generator=seeded(0))
    truth = (2 * x).sin().sum(1, keepdim=True)
    noisy = truth + noise * torch.randn(truth.shape, generator=seeded(1))

    def error(search):
        with own_global_rng(0):
            body = MLP(2, 1, [16, 16])
        if start:
            Descent(start, 256, 0.03).run(
                body, x, lambda y, rows: (y - truth[rows]).square().mean()
            )
        Descent(40, 256, 0.03, search).run(
            body, x, lambda y, rows: (y - noisy[rows]).square().mean()
        )
        return (body(x) - truth).square().mean()

    assert error(search=True) < error(search=False) / 2


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_logits_follow_the_mean_of_skewed_q_at_any_scale(scale):
    x = torch.rand(20_000, 1, generator=seeded(0))
    # The gamble nearly always loses, but its mean is 2x - 1.
    gamble = 20 * x[:, 0] * (torch.rand(20_000, generator=seeded(1)) < 0.1) - 1
    q = torch.stack([0 * gamble, gamble]).double() * scale
    with own_global_rng(0):
        network = make_network(dp.catalogue.BermudanPut(), "mlp", [8])
    fit_logits(network, x, torch.arange(2)[:, None].expand_as(q), q, Descent(60, 1024, 0.02))
    assert network(torch.tensor([[0.1], [0.4], [0.6], [0.9]])).argmax(1).tolist() == [0, 0, 1, 1]


def test_a_table_takes_the_best_tried_action_and_leaves_other_states():
    table = Table(3, 3)
    actions, q = torch.tensor([[0, 0], [2, 2]]), torch.tensor([[-5.0, -1.0], [-2.0, -3.0]]).double()
    assert fit_logits(table, torch.tensor([1, 1]), actions, q, Descent(1, 1, 1))
    assert table.logits[1].argmax() == 2 and not table.logits[[0, 2]].any()
    assert not fit_logits(table, torch.tensor([0, 0]), actions, 0 * q, Descent(1, 1, 1))


@given(st.integers(0, 1000), st.integers(1, 5))
def test_newton_targets_are_the_peaks_of_a_quadratic(seed, size):
    generator, spread = seeded(seed), torch.ones(size)
    root = torch.randn(size, size, generator=generator).double()
    curvature = root @ root.T + 0.1 * torch.eye(size)
    peaks = torch.randn(300, size, generator=generator).double()
    head = actions_of(Box(-np.inf, np.inf, (size,), np.float64))
    view = View(peaks, None)
    actions = ContinuousChoices(head, spread, spread).candidates(None, view, generator)
    q = -(((actions - peaks) @ curvature) * (actions - peaks)).sum(2)
    assert torch.allclose(newton_targets(actions, q, spread)[0], peaks, atol=1e-3)

"""Exact SimPG, PG and NPG."""

import numpy as np
import pytest
import torch
from torch import nn

import dynpg_torch as dp
from dynpg_torch import exact, theory

pytestmark = pytest.mark.filterwarnings("error")
STATIONARY = ["PG", "NPG", "HPMD"]


def loss(mdp, policy, deterministic=False):
    return (dp.solve(mdp, 1e-300).values - exact.policy_values(mdp, policy, deterministic)).max()


def changing_mdp():
    """Transitions, rewards and masks that vary with time, with endings and terminal rewards."""
    rng = np.random.default_rng(0)
    mask = rng.random((4, 5, 3)) < 0.6
    mask[..., 1] = True
    return dp.TabularMDP(
        rng.dirichlet(np.ones(5), (4, 5, 3)),
        rng.normal(size=(4, 5, 3)),
        horizon=4,
        discount=0.9,
        action_mask=mask,
        terminal_rewards=rng.normal(size=5),
        terminated=np.arange(5) == 4,
    )


@pytest.mark.parametrize("name", ["DynPG", "DynNPG", "DynAC", *STATIONARY, "SimPG"])
def test_defaults_solve_a_slippery_gridworld(name, fit):
    mdp = dp.catalogue.gridworld(8, horizon=40 if name == "SimPG" else None, discount=0.99)
    model = fit(getattr(dp, name)(mdp))
    assert loss(mdp, model.policy, True) <= 1e-8
    assert loss(mdp, model.policy) <= model.error_bound <= 1e-8


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize(("scale", "discount"), [(1e-9, 0.999), (1e9, 0.999), (1, 0.0), (0, 0.9)])
def test_defaults_do_not_depend_on_the_scale(name, scale, discount, fit):
    rng = np.random.default_rng(1)
    moves, rewards = rng.dirichlet(np.full(20, 0.1), (20, 4)), rng.normal(size=(20, 4))
    mdp = dp.TabularMDP(moves, scale * rewards, discount=discount)
    model = fit(getattr(dp, name)(mdp))
    assert loss(mdp, model.policy) <= model.error_bound <= 2e-8 * scale
    assert model.gradient_steps < 30


def test_simpg_solves_a_changing_model_and_takes_no_illegal_action(fit):
    mdp = changing_mdp()
    model = fit(dp.SimPG(mdp))
    assert loss(mdp, model.policy) <= model.error_bound <= 1e-8
    for t in range(4):
        assert not model.policy(np.arange(5), t).probs[~mdp.legal[t]].any()


def test_simpg_takes_the_published_steps_on_the_dice(fit):
    model = fit(dp.SimPG(dp.catalogue.dice(), preset="paper", epsilon=0.1))
    assert model.gradient_steps == 213_241
    assert model.history[-1]["mu_gap"] == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize("entropy", [0.0, 0.3])
@pytest.mark.parametrize("name", ["SimPG", "PG"])
def test_the_kernel_matches_autograd_and_finite_differences(name, entropy, random_mdp, fit):
    mdp = changing_mdp() if name == "SimPG" else random_mdp(masked=True, discount=0.9)
    shared = {"steps": 12, "entropy": entropy, "mu": [0.4, 0.3, 0.1, 0.1, 0.1]}
    kernel = fit(getattr(dp, name)(mdp, lr=0.7, **shared))
    autograd = fit(getattr(dp, name)(mdp, optimizer=lambda p: torch.optim.SGD(p, 0.7), **shared))
    torch.testing.assert_close(kernel.policy.network.weight, autograd.policy.network.weight)

    objective, (weight,) = kernel.stage_objective()
    (gradient,) = torch.autograd.grad(objective(), weight)
    assert kernel.history[-1]["gradient_norm"] == pytest.approx(float(gradient.norm()))
    direction = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)).double()
    ends = []
    for shift in (1e-5, -2e-5):
        weight.data += shift * direction
        ends.append(objective().item())
    assert (ends[0] - ends[1]) / 2e-5 == pytest.approx(float((gradient * direction).sum()))


def test_paper_npg_adds_the_advantage(random_mdp, fit):
    mdp, logits = random_mdp(discount=0.8), torch.zeros(5, 3, dtype=torch.float64)
    for _ in range(7):
        values = exact.policy_values(mdp, logits.softmax(1).numpy())
        logits += theory.npg_step_size(mdp) * torch.tensor(exact.q_values(mdp, values))
    model = fit(dp.NPG(mdp, preset="paper", steps=7))
    torch.testing.assert_close(model.policy(np.arange(5)).probs, logits.softmax(1))


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("PG", {}, 1e-10),
        ("SimPG", {}, 1e-10),
        ("NPG", {"preset": "paper", "epsilon": 1e-10}, 1e-4),
        ("PG", {"lr": 0.5, "epsilon": 1e-10}, 1e-4),
        ("PG", {"policy": "mlp"}, 1e-2),
    ],
)
def test_entropy_leads_to_the_regularised_optimum(name, options, tolerance, random_mdp, fit):
    mdp = random_mdp(masked=True, discount=0.7, horizon=3 if name == "SimPG" else None)
    model, best = (
        fit(getattr(dp, name)(mdp, entropy=0.5, **options)),
        exact.solve_regularised(mdp, 0.5),
    )
    found, wanted = (exact.policy_table(mdp, p) for p in (model.policy, best.policy))
    np.testing.assert_allclose(found, wanted, atol=tolerance)
    assert model.history[-1]["value"] == pytest.approx(best.value, abs=tolerance)


@pytest.mark.parametrize("name", [*STATIONARY, "SimPG"])
def test_an_mlp_solves_frozen_lake(name, fit):
    criterion = {"horizon": 12} if name == "SimPG" else {"discount": 0.99}
    mdp = dp.TabularMDP.from_gymnasium("FrozenLake-v1", **criterion)
    model = fit(getattr(dp, name)(mdp, "mlp"))
    assert loss(mdp, model.policy, True) <= 1e-3
    assert loss(mdp, model.policy) <= model.error_bound <= 1e-2


@pytest.mark.parametrize("name", ["SimPG", "PG", "NPG"])
def test_a_users_network_is_trained_as_a_copy(name, random_mdp, fit):
    mdp = changing_mdp() if name == "SimPG" else random_mdp(masked=True, discount=0.9)
    network = nn.Sequential(nn.Embedding.from_pretrained(torch.eye(5)), nn.Linear(5, 3, bias=False))
    nn.init.zeros_(network[1].weight)
    model = fit(getattr(dp, name)(mdp, network))
    assert loss(mdp, model.policy) <= 1e-3 and not network[1].weight.any()


def test_a_scheduler_and_an_optimiser_of_ones_own(random_mdp, fit):
    mdp = random_mdp(discount=0.8)
    factories = {
        "optimizer": lambda parameters: dp.HeavyBall(parameters, 20.0, 0.9),
        "scheduler": lambda optimizer: dp.PowerDecay(optimizer, 0.6),
    }
    assert loss(mdp, fit(dp.PG(mdp, epsilon=0.01, **factories)).policy) <= 0.01


def test_a_run_that_cannot_converge_stops_and_says_so(random_mdp, fit):
    with pytest.warns(UserWarning, match="above epsilon"):
        assert fit(dp.PG(random_mdp(discount=0.9), lr=1e3, entropy=1.0)).done


def test_a_paper_run_of_hours_says_so_at_once():
    with pytest.warns(UserWarning, match="hours"):
        dp.SimPG(dp.TabularMDP.from_gymnasium("Taxi-v4"), preset="paper")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("PG", {"divergence": "kl"}, "mirror step"),
        ("NPG", {"tau": 0.1}, "belong to HPMD"),
        ("NPG", {"optimizer": torch.optim.Adam}, "does not use optimizer"),
        ("HPMD", {"entropy": 0.1}, "use PG or NPG"),
        ("HPMD", {"update": "natural"}, "mirror steps"),
        ("HPMD", {"schedule": "cosine"}, "'fast' or 'exponential' or 'constant'"),
        ("PG", {"optimizer": torch.optim.Adam, "lr": 0.1}, "leave out lr"),
        ("DynNPG", {"optimizer": torch.optim.Adam}, "no optimizer"),
        ("DynNPG", {"preset": "paper", "epsilon": 1e-18}, "too many"),
    ],
)
def test_settings_that_conflict_are_refused(name, options, message, random_mdp):
    with pytest.raises(ValueError, match=message):
        getattr(dp, name)(random_mdp(discount=0.9), **options)

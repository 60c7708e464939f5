import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback

import dynpg_torch as dp


def loss(mdp, policy, deterministic=False):
    found = dp.exact.policy_values(mdp, policy, deterministic)
    return (dp.solve(mdp, 1e-11).values - found).max()


@pytest.mark.parametrize(
    ("epsilon", "steps", "gap"),
    [
        (5, 10_080, 0.26058),
        (1, 50_400, 0.045919),
        (0.5, 100_800, 0.022072),
        (0.25, 201_600, 0.010769),
        (0.12, 420_000, 0.0050919),
    ],
)
def test_the_paper_preset_gives_the_dice_table(epsilon, steps, gap, fit):
    dice = dp.catalogue.dice()
    model = fit(dp.DynPG(dice, preset="paper", epsilon=epsilon))
    assert model.gradient_steps == steps
    assert loss(dice, model.policy) == pytest.approx(gap, rel=5e-5)
    assert gap <= model.error_bound <= epsilon


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 0.99, 0.999]), st.sampled_from([1e-6, 0.1]))
def test_discounted_runs_end_within_epsilon_in_every_state(
    random_mdp, fit, seed, discount, epsilon
):
    mdp = random_mdp(seed, masked=True, discount=discount)
    model = fit(dp.DynPG(mdp, epsilon=epsilon))
    assert loss(mdp, model.policy) - 1e-9 <= model.error_bound <= epsilon
    assert model.policy.horizon is None
    assert model.stack.horizon == model.stage
    states = np.arange(5)
    np.testing.assert_array_equal(model.stack.act(states, 0), model.policy.act(states))
    myopic = mdp.at(0).rewards.argmax(1)
    np.testing.assert_array_equal(model.stack.act(states, model.stage - 1), myopic)


def test_a_periodic_chain_takes_thousands_of_stages_and_is_right(fit):
    # Leaving the loop pays 499.8 once; staying is worth 1 / (1 - 0.999^2) = 500.25.
    moves = np.zeros((3, 2, 3))
    moves[0, 0, 1] = moves[0, 1, 2] = moves[1, :, 0] = moves[2, :, 2] = 1
    mdp = dp.TabularMDP(moves, [[1, 499.8], [0, 0], [0, 0]], discount=0.999, initial=0)
    model = fit(dp.DynPG(mdp, epsilon=1e-3))
    assert model.stage > 1000
    assert dp.evaluate(mdp, model.policy).value == pytest.approx(1 / (1 - 0.999**2))


@pytest.mark.parametrize("algorithm", [dp.DynPG, dp.DynNPG, dp.DynAC])
def test_the_discounted_paper_preset_meets_its_epsilon(algorithm, random_mdp, fit):
    mdp = random_mdp(states=3, actions=2, discount=0.5)
    model = fit(algorithm(mdp, preset="paper", epsilon=0.2))
    assert 0 < loss(mdp, model.policy) <= model.error_bound <= 0.2
    assert (model.stack is None) == (algorithm is dp.DynAC)


def test_a_paper_run_of_hours_says_so_at_once():
    with pytest.warns(UserWarning, match="hours"):
        dp.DynPG(dp.TabularMDP.from_gymnasium("Taxi-v4"), preset="paper", epsilon=0.1)


def test_an_mlp_solves_frozen_lake(fit):
    mdp = dp.TabularMDP.from_gymnasium("FrozenLake8x8-v1")
    model = fit(dp.DynPG(mdp, policy="mlp", seed=3))
    assert dp.evaluate(mdp, model.policy).value > 0.99 * 0.913220
    assert loss(mdp, model.policy, deterministic=True) <= model.error_bound + 1e-12


def test_a_users_network_is_trained_as_a_copy(random_mdp, fit):
    mdp, network = random_mdp(masked=True, discount=0.9), torch.nn.Linear(5, 3)
    before = copy.deepcopy(network.state_dict())
    assert loss(mdp, fit(dp.DynPG(mdp, policy=network)).policy, deterministic=True) < 1e-3
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_an_optimiser_of_ones_own_matches_the_kernel(random_mdp, fit):
    mdp, options = random_mdp(masked=True, horizon=2), {"update": "gradient", "steps": 60}
    ours = fit(dp.DynPG(mdp, lr=0.7, **options))
    theirs = fit(dp.DynPG(mdp, optimizer=lambda p: torch.optim.SGD(p, 0.7), **options))
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"policy": "mlp"}, {"preset": "paper", "steps": 20}, {"gradient": "sampled"}]
)
def test_frozen_policies_never_change(options, random_mdp, fit):
    seen = {}

    class Watch(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            for t in range(6 - model.stage, 6):
                now = model.policy(torch.arange(5), t).probs
                assert torch.equal(seen.setdefault(t, now), now)

    fit(dp.DynPG(random_mdp(horizon=6), **options), callbacks=[Watch()])
    assert len(seen) == 6


def test_a_time_varying_mask_gives_probability_zero(random_mdp, fit):
    mask = np.random.default_rng(0).random((4, 5, 3)) < 0.5
    mask[..., 2] = True
    mdp = random_mdp(horizon=4, action_mask=mask)
    for options in ({}, {"policy": "mlp"}, {"preset": "paper", "steps": 9}):
        policy = fit(dp.DynPG(mdp, **options)).policy
        for t in range(4):
            assert not policy(np.arange(5), t).probs[~mask[t]].any()


def test_a_stack_past_the_memory_limit_is_refused(random_mdp):
    for policy in ("tabular", "mlp"):
        with pytest.raises(ValueError, match="GB of memory.*DynAC"):
            dp.DynPG(random_mdp(horizon=10**13), policy=policy)

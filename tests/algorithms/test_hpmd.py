import numpy as np
import pytest
import torch

import dynpg_torch as dp
from dynpg_torch import exact, theory
from dynpg_torch.updates.bregman import make_divergence
from dynpg_torch.updates.mirror import mirror_step

pytestmark = pytest.mark.filterwarnings("error")
DIVERGENCES = ["kl", "euclidean", "tsallis", "power", torch.cosh]


def tied_grid(discount, scale=1.0, size=4):
    """A walk to the far corner, and the policy that is uniform over its shortest paths."""
    cells = np.stack(np.divmod(np.arange(size**2), size), 1)
    ends = (cells[:, None] + [(-1, 0), (0, 1), (1, 0), (0, -1)]).clip(0, size - 1)
    ends[-1] = size - 1
    rewards = -scale * (np.arange(size**2) < size**2 - 1)
    mdp = dp.TabularMDP(np.eye(size**2)[ends @ (size, 1)], rewards, discount=discount)
    best = ends.sum(2) == ends.sum(2).max(1, keepdims=True)
    return mdp, best / best.sum(1, keepdims=True)


def table(model):
    return model.policy(np.arange(model.problem.states)).probs.detach().numpy()


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(("discount", "scale"), [(0.9, 1.0), (0.999, 1e7), (0.999, 1e-7)])
def test_the_default_ends_uniform_over_the_optimal_actions(divergence, discount, scale, fit):
    mdp, uniform = tied_grid(discount, scale)
    np.testing.assert_allclose(table(fit(dp.HPMD(mdp, divergence=divergence))), uniform, atol=1e-8)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_the_published_schedule_stays_uniform_for_50_000_steps(divergence, fit):
    mdp, uniform = tied_grid(0.8)
    model = fit(dp.HPMD(mdp, preset="paper", divergence=divergence, steps=50_000))
    assert model.gradient_steps == 50_000 and model.policy.network.weight.isfinite().all()
    np.testing.assert_allclose(table(model), uniform, atol=1e-12)
    late = [row for row in model.history if row["gradient_steps"] > 100]
    assert all(abs(row["least_optimal_mass"] - 0.25) < 1e-6 for row in late)


def test_slippery_ties_on_the_diagonal_are_level(fit):
    found = table(fit(dp.HPMD(dp.catalogue.gridworld(16, discount=0.999))))
    diagonal = np.sort(found[:-1:17])
    np.testing.assert_allclose(diagonal, np.tile([0, 0, 0.5, 0.5], (15, 1)), atol=1e-8)


def test_a_huge_penalty_elsewhere_hides_no_small_difference(fit):
    rewards = [[1.0, 1 + 1e-6, 1 + 1e-6], [-1e9] * 3]
    mdp = dp.TabularMDP(np.eye(2)[[[0] * 3, [1] * 3]], rewards, discount=0.999)
    np.testing.assert_allclose(table(fit(dp.HPMD(mdp)))[0], [0, 0.5, 0.5], atol=1e-8)


def test_plain_mirror_descent_is_optimal_but_not_uniform(fit):
    mdp, uniform = tied_grid(0.8)
    model = fit(dp.HPMD(mdp, preset="paper", tau=0))
    assert model.error_bound <= 1e-8 and np.abs(table(model) - uniform).max() > 0.05


@pytest.mark.parametrize("divergence", ["kl", "euclidean", "tsallis", "power"])
def test_only_kl_is_not_exactly_optimal_after_a_few_steps(divergence, fit):
    mdp, uniform = tied_grid(0.8)
    model = fit(dp.HPMD(mdp, preset="paper", divergence=divergence, steps=10))
    assert table(model)[uniform == 0].any() == (divergence == "kl")


@pytest.mark.parametrize("schedule", ["exponential", "constant"])
def test_the_published_recursions(schedule, random_mdp, fit):
    mdp, z = random_mdp(discount=0.9), torch.zeros(5, 3, dtype=torch.float64)
    for k in range(12):
        q = torch.tensor(exact.q_values(mdp, exact.policy_values(mdp, z.softmax(1).numpy())))
        exponential = 0.9 * (z + 0.9 ** (-2 * (k + 1)) * q)
        z = exponential if schedule == "exponential" else (z + q) / (1 + 1 / (k + 1))
    np.testing.assert_allclose(table(fit(dp.HPMD(mdp, schedule=schedule, steps=12))), z.softmax(1))


def test_the_constant_schedule_tends_to_uniform(fit):
    mdp, uniform = tied_grid(0.8)
    model = fit(dp.HPMD(mdp, schedule="constant", lr=10.0, steps=150))
    np.testing.assert_allclose(table(model), uniform, atol=1e-6)


def test_an_mlp_is_fitted_to_the_limit(fit):
    mdp, uniform = tied_grid(0.9)
    np.testing.assert_allclose(table(fit(dp.HPMD(mdp, "mlp"))), uniform, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"divergence": "tsallis"}, {"preset": "paper"}])
def test_sampled_hpmd_learns_within_its_budget(options, random_mdp, fit):
    mdp = random_mdp(masked=True, discount=0.5)
    model = fit(dp.HPMD(mdp, gradient="sampled", max_env_steps=2_000_000, **options))
    assert 1_900_000 < model.env_steps <= 2_000_000
    assert dp.evaluate(mdp, model.policy).gap < 1e-3 and not table(model)[~mdp.legal].any()
    if "preset" in options:
        assert model.history[-1]["gap"] <= theory.sampled_hpmd_bound(mdp, model.gradient_steps)


def test_sampled_hpmd_takes_the_published_rollouts(random_mdp, fit):
    mdp = random_mdp(discount=0.5)
    model = fit(dp.HPMD(mdp, gradient="sampled", preset="paper", steps=3))
    sizes = [theory.sampled_hpmd_rollouts(mdp, k) for k in range(3)]
    assert model.env_steps == 15 * np.prod(sizes, 1).sum() and model.gradient_steps == 3
    with pytest.raises(ValueError, match="raise max_env_steps"):
        dp.HPMD(mdp, gradient="sampled", max_env_steps=10)


@pytest.mark.parametrize("divergence", ["kl", "euclidean", "tsallis"])
def test_mirror_steps_inside_a_stage_add_up(divergence, random_mdp, fit):
    mdp, logits = random_mdp(masked=True, horizon=1), torch.zeros(5, 3)
    for _ in range(30):
        logits = mirror_step(
            logits, torch.tensor(mdp.at(0).rewards), make_divergence(divergence), 0.3
        )
    model = fit(dp.DynPG(mdp, update="mirror", divergence=divergence, lr=0.3, steps=30))
    np.testing.assert_allclose(exact.policy_table(mdp, model.policy), logits.softmax(1), atol=1e-12)


@pytest.mark.parametrize(("policy", "allowed"), [("tabular", 1e-8), ("mlp", 0.02)])
@pytest.mark.parametrize("update", ["mirror", "natural"])
def test_mirror_and_natural_stages_solve_the_dice(update, policy, allowed, fit):
    mdp = dp.catalogue.dice(3)
    model = fit(dp.DynPG(mdp, policy, update=update))
    assert dp.evaluate(mdp, model.policy, False).gap <= model.error_bound <= allowed

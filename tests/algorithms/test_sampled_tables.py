import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback, Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dynpg_torch as dp

BACKWARD = ("DynPG", "DynNPG", "DynAC")
FINITE, DISCOUNTED = {"horizon": 3}, {"discount": 0.6}
CELLS = [(name, FINITE) for name in (*BACKWARD, "SimPG")]
CELLS += [(name, DISCOUNTED) for name in (*BACKWARD, "PG", "NPG")]
HEAVY_BALL = {
    "optimizer": lambda parameters: dp.HeavyBall(parameters, 0.5, 0.5),
    "scheduler": lambda optimizer: dp.PowerDecay(optimizer, 0.3),
}
METHODS = [
    ("DynPG", FINITE, {}),
    ("DynPG", DISCOUNTED, {}),
    ("PG", DISCOUNTED, {}),
    ("DynPG", FINITE, {"preset": "paper", "steps": 60, "lr": 0.5}),
    ("DynPG", DISCOUNTED, {"steps": 40, "stages": 4, **HEAVY_BALL}),
    ("DynPG", DISCOUNTED, {"update": "mirror", "divergence": "euclidean", "steps": 3}),
    ("DynAC", DISCOUNTED, {"steps": 40, "stages": 4}),
    ("SimPG", FINITE, {"steps": 100}),
    ("PG", DISCOUNTED, {"estimator": "geometric", "entropy": 0.1, "max_env_steps": 5000}),
    ("NPG", DISCOUNTED, {"steps": 30}),
    ("HPMD", DISCOUNTED, {"max_env_steps": 20_000}),
]


def build(name, mdp, **options):
    return getattr(dp, name)(mdp, gradient="sampled", **options)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", ["FrozenLake8x8-v1", "Taxi-v4"])
@pytest.mark.parametrize(("name", "criterion"), CELLS, ids=str)
def test_defaults_stop_near_the_optimum(env, name, criterion, fit):
    mdp = dp.TabularMDP.from_gymnasium(env, discount=1.0 if criterion is FINITE else 0.99)
    model = fit(build(name, mdp, seed=11))
    assert model.done and model.env_steps and model.error_bound is None
    assert dp.evaluate(mdp, model.policy).gap < 1e-3


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e6)])
@pytest.mark.parametrize("name", ["DynPG", "PG", "NPG"])
def test_defaults_ignore_the_rewards_scale_and_offset(name, scale, offset, fit):
    step = dp.catalogue.garnet(20, discount=0.9).at(0)
    rewards = scale * step.rewards + offset
    mdp = dp.TabularMDP(step.transitions.matrix, rewards, discount=0.9, reward_noise=scale)
    assert dp.evaluate(mdp, fit(build(name, mdp)).policy).gap < 2e-3 * scale


def test_a_huge_penalty_does_not_loosen_the_stop(fit):
    rewards = np.array([[1.0, 1.02, -1e9]])
    mdp = dp.TabularMDP(np.ones((1, 3, 1)), rewards, horizon=1, layout="SAS", reward_noise=3.0)
    model = fit(dp.DynPG(mdp, runs=100, epsilon=0.003))
    assert (model.run_curves["gap"][:, -1] == 0).mean() > 0.9


def test_a_rare_outcome_is_found(fit):
    transitions = np.array([[[1, 0], [0.998, 0.002]], [[0, 1], [0, 1]]])
    rewards = np.array([[[1.0, 0], [0, 5000]], [[0, 0], [0, 0]]])
    mdp = dp.TabularMDP(transitions, rewards, horizon=1, initial=0, layout="SAS")
    assert not fit(dp.DynPG(mdp, runs=50)).run_curves["gap"][:, -1].any()


def test_the_default_learns_from_samples_alone(fit):
    mdp = dp.catalogue.garnet(20, horizon=4, seed=1)
    gaps = fit(dp.DynPG(mdp, runs=20, max_env_steps=200)).run_curves["gap"][:, -1]
    assert len(set(gaps)) == 20 and gaps.min() > 1e-3


@pytest.mark.parametrize(("name", "criterion"), CELLS, ids=str)
def test_stochastic_ascent_learns(name, criterion, fit, random_mdp):
    mdp = random_mdp(masked=True, **criterion)
    model = fit(build(name, mdp, batch_size=4, max_env_steps=1_000_000))
    assert dp.evaluate(mdp, model.policy).gap < 0.01
    assert model.history[-1]["gap"] == pytest.approx(dp.evaluate(mdp, model.policy, False).gap)


@pytest.mark.parametrize("name", ["PG", "NPG"])
def test_entropy_leads_to_the_regularised_optimum(name, fit, random_mdp):
    mdp = random_mdp(**DISCOUNTED)
    model = fit(build(name, mdp, entropy=0.3, max_env_steps=2_000_000))
    found, best = model.policy, dp.exact.solve_regularised(mdp, 0.3).policy
    assert dp.exact.policy_table(mdp, found) == pytest.approx(
        dp.exact.policy_table(mdp, best), abs=0.05
    )
    assert 0 < model.history[-1]["gap"] < 2e-3


@pytest.mark.parametrize("options", [{}, {"steps": 500}])
def test_the_discounted_stack_holds_every_stage(options, fit, random_mdp):
    model = fit(
        build("DynPG", random_mdp(**DISCOUNTED), stages=70 if not options else 4, **options)
    )
    assert model.stack.horizon == model.stage == (4 if options else 70)
    states = torch.arange(5)
    torch.testing.assert_close(model.stack(states, 0).probs, model.policy(states).probs)
    assert dp.evaluate(random_mdp(horizon=model.stage, **DISCOUNTED), model.stack).gap < 0.02


def test_frozen_stages_never_change(fit):
    class Watch(Callback):
        seen = {}

        def on_train_batch_end(self, trainer, model, *_):
            for t in range(5 - model.stage, 5):
                table = model.policy(torch.arange(7), t).probs
                assert torch.equal(table, self.seen.setdefault(t, table))

    fit(build("DynPG", dp.catalogue.dice(), steps=200), callbacks=[Watch()])
    assert len(Watch.seen) == 5


@pytest.mark.parametrize(("name", "criterion", "options"), METHODS, ids=lambda x: str(x)[:30])
def test_a_run_depends_on_neither_the_number_of_runs_nor_a_resume(
    name, criterion, options, fit, random_mdp
):
    class Save(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if model.learner.chunks == 2:
                trainer.save_checkpoint("middle.ckpt")

    mdp = random_mdp(masked=True, reward_noise=1.0, **criterion)
    alone, few = (fit(build(name, mdp, runs=runs, **options)) for runs in (None, 3))
    many = fit(build(name, mdp, runs=7, **options), callbacks=[Save()])
    assert len(many.policies) == 7 and len(set(many.run_curves["gap"].sum(1))) > 1
    assert_same(alone.policy, many.policy)
    for run in range(3):
        assert_same(few.policies[run], many.policies[run])
    points = min(model.run_curves["gap"].shape[1] for model in (few, many)) - 1
    assert np.array_equal(few.run_curves["gap"][:, :points], many.run_curves["gap"][:3, :points])

    resumed = build(name, mdp, runs=7, **options)
    resumed.load_checkpoint("middle.ckpt")
    assert_same(fit(resumed), many)
    assert_same(resumed.policies[6], many.policies[6])
    np.testing.assert_equal(resumed.run_curves, many.run_curves)


@given(st.integers(1, 3000), st.sampled_from(CELLS), st.sampled_from([None, "paper"]))
def test_the_budget_is_a_hard_cap(fit, random_mdp, budget, cell, preset):
    mdp = random_mdp(masked=True, terminated=np.arange(5) == 0, **cell[1])
    model = fit(build(cell[0], mdp, preset=preset, max_env_steps=budget, runs=3))
    assert model.done and model.run_curves["env_steps"].max() == model.env_steps <= budget
    assert all(np.isfinite(dp.evaluate(mdp, policy).value) for policy in model.policies)


@pytest.mark.parametrize("options", [{}, {"steps": 10**6, "lr": 0.1}])
def test_a_finished_run_goes_on_with_a_larger_budget(options, fit, random_mdp):
    mdp = random_mdp(**DISCOUNTED)
    fit(build("PG", mdp, max_env_steps=500, **options)).trainer.save_checkpoint("done.ckpt")
    model = build("PG", mdp, max_env_steps=5000, **options)
    model.load_checkpoint("done.ckpt")
    assert fit(model).env_steps == 5000


def test_an_optimiser_and_a_scheduler_take_the_kernels_steps(fit, random_mdp):
    mdp = random_mdp(**FINITE)
    shared = {"preset": "paper", "steps": 200, "scheduler": HEAVY_BALL["scheduler"]}
    fused = fit(build("DynPG", mdp, lr=0.5, **shared))
    stepped = fit(build("DynPG", mdp, optimizer=lambda p: torch.optim.SGD(p, 0.5), **shared))
    torch.testing.assert_close(fused.policy.state_dict(), stepped.policy.state_dict())
    constant = fit(build("DynPG", mdp, lr=0.5, preset="paper", steps=200))
    assert not torch.allclose(fused.policy.network.weight, constant.policy.network.weight)


def test_a_huge_step_size_leaves_a_valid_policy(fit, random_mdp):
    mdp = random_mdp(masked=True, **DISCOUNTED)
    model = fit(build("PG", mdp, preset="paper", lr=1e300, steps=100))
    assert np.isfinite(dp.evaluate(mdp, model.policy, False).value)


@pytest.mark.parametrize("name", ["DynPG", "SimPG"])
def test_the_theorems_counts_are_announced_and_refused(name, fit):
    with pytest.warns(UserWarning, match="will take"):
        model = build(name, dp.catalogue.dice(), preset="paper")
    with pytest.raises(ValueError, match="Set steps, batch_size or max_env_steps"):
        fit(model)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("DynPG", {"gradient": "exact", "runs": 2}, "all runs would be the same"),
        ("DynPG", {"runs": 10**12}, "GB of memory"),
        ("DynPG", {"runs": 10**12, "steps": 5}, "GB of memory"),
        ("DynPG", {"stages": 10**13, "steps": 5}, "GB of memory"),
        ("DynPG", {"entropy": 0.1}, "applies to PG and NPG"),
        ("DynPG", {"steps": 5, "epsilon": 0.1}, "epsilon applies"),
        ("DynPG", {"initial_logits": np.zeros(3)}, r"shape \(5, 3\)"),
        ("PG", {"estimator": "other"}, '"truncated" or "geometric"'),
        ("PG", {"stages": 3}, "one stage"),
        ("NPG", HEAVY_BALL, "no optimizer"),
    ],
)
def test_refusals(name, options, message, random_mdp):
    with pytest.raises(ValueError, match=message):
        getattr(dp, name)(random_mdp(**DISCOUNTED), **{"gradient": "sampled", **options})


@pytest.mark.parametrize(("name", "criterion"), [CELLS[0], CELLS[3], CELLS[7]], ids=str)
def test_the_stage_objective_is_the_exact_value(name, criterion, fit, random_mdp):
    mdp = random_mdp(masked=True, **criterion)
    model = fit(build(name, mdp, steps=20))
    loss, (weight,) = model.stage_objective()
    assert -loss().item() == pytest.approx(dp.evaluate(mdp, model.policy, False).value)
    before = loss()
    (gradient,) = torch.autograd.grad(before, weight)
    weight.data -= 1e-5 * gradient
    assert (before - loss()).item() == pytest.approx(
        1e-5 * gradient.square().sum().item(), rel=1e-3
    )


@pytest.mark.filterwarnings("error")
def test_quantiles_and_pictures_reach_tensorboard():
    model = dp.DynPG(dp.catalogue.dice(), runs=40, steps=30)
    trainer = Trainer(accelerator="cpu")
    trainer.fit(model)
    events = EventAccumulator(trainer.logger.log_dir).Reload()
    for name, share in (("q10", 0.1), ("median", 0.5), ("q90", 0.9)):
        expected = np.quantile(model.run_curves["gap"][:, -1], share)
        assert events.Scalars(f"gap/{name}")[-1].value == pytest.approx(expected)
    assert "runs" in events.Tags()["images"]

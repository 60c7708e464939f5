import random
import warnings

import numpy as np
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dynpg_torch as dp


def test_a_plain_trainer_stops_by_itself_with_curves_and_no_warning(capsys):
    mdp = dp.TabularMDP.from_gymnasium("FrozenLake-v1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (trainer := Trainer()).fit(model := dp.DynPG(mdp))
    events = EventAccumulator(trainer.log_dir).Reload()
    curves = {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    for name in ("value", "gap", "gradient_norm", "entropy", "stage", "env_steps"):
        assert len(curves[name]) >= 10
    assert curves["value"][-1] == pytest.approx(0.744190, abs=1e-6)
    assert curves["gap"][0] > 0.7 > 1e-9 > curves["gap"][-1]
    assert "stage 100/100, value 0.74419" in capsys.readouterr().err
    assert dp.DynPG.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, problem=mdp
    ).done
    assert model.history[-1]["stage"] == 100


def test_more_than_a_thousand_epochs(random_mdp, fit, monkeypatch):
    model = dp.DynPG(random_mdp(horizon=1003))
    monkeypatch.setattr(model.learner, "stages_per_chunk", lambda: 1)
    assert fit(model).stage == 1003


def test_the_seed_alone_decides_and_global_generators_are_left_alone(random_mdp, fit):
    mdp = random_mdp(horizon=3)
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    first = fit(dp.DynPG(mdp, policy="mlp", seed=1)).policy.state_dict()
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()
    torch.rand(3)
    again, other = (fit(dp.DynPG(mdp, policy="mlp", seed=s)).policy.state_dict() for s in (1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert any(not torch.equal(first[name], other[name]) for name in first)


def test_a_finished_model_is_left_as_it_is(random_mdp, fit):
    model = fit(dp.DynPG(random_mdp(horizon=3)))
    assert fit(model).gradient_steps == 3


def test_a_users_callbacks_are_kept_and_can_monitor_the_curves(random_mdp, fit):
    saver = ModelCheckpoint("kept", monitor="value", mode="max")
    stopper = EarlyStopping("stage", mode="max", stopping_threshold=4.5)
    model = dp.DynPG(random_mdp(horizon=20))
    fit(model, callbacks=[saver, stopper], enable_checkpointing=True)
    assert model.stage == 5
    assert dp.DynPG.load_from_checkpoint(saver.best_model_path, problem=model.problem).stage == 5


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_exact_work_stays_float64_at_any_precision(precision, random_mdp, fit):
    mdp, options = random_mdp(horizon=3), {"preset": "paper", "steps": 50}
    plain, cast = fit(dp.DynPG(mdp, **options)), fit(dp.DynPG(mdp, **options), precision=precision)
    assert torch.equal(plain.policy.network.weight, cast.policy.network.weight)
    network = fit(dp.DynPG(mdp, policy="mlp"), precision=precision).policy
    expected = {"bf16-true": torch.bfloat16, "bf16-mixed": torch.float32, "64-true": torch.float64}
    assert next(network.parameters()).dtype == expected[precision]
    assert dp.evaluate(mdp, network).gap < 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("policy", ["tabular", "mlp"])
@pytest.mark.parametrize("gradient", ["exact", "sampled"])
def test_training_on_cuda(policy, gradient, random_mdp, fit):
    mdp = random_mdp(horizon=3, masked=True)
    assert (
        dp.evaluate(mdp, fit(dp.DynPG(mdp, policy, gradient), accelerator="cuda").policy).gap < 0.05
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "cnn"}, "'tabular' or 'mlp'"),
        ({"epsilon": 0}, "above 0"),
        ({"epsilon": float("nan")}, "above 0"),
        ({"seed": -1}, "at least 0"),
        ({"learning_rate": 1}, "no setting 'learning_rate'"),
        ({"target_return": 1}, "does not use target_return"),
        ({"stages": 2}, "one stage per time step"),
        ({"policy": torch.nn.Linear(4, 3)}, r"must map floats \[n, 5\] to \[n, 3\]"),
        ({"policy": torch.nn.Linear(5, 2)}, r"it gave \[2, 2\]"),
        ({"problem": "FrozenLake-v1"}, "needs a dp.TabularMDP"),
    ],
)
def test_bad_settings_are_refused_at_construction(options, message, random_mdp):
    with pytest.raises(ValueError, match=message):
        dp.DynPG(**{"problem": random_mdp(horizon=3), **options})

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer

import dynpg_torch as dp

HEAVY_BALL = {
    "optimizer": lambda parameters: dp.HeavyBall(parameters, 0.5, 0.5),
    "scheduler": lambda optimizer: dp.optim.PowerDecay(optimizer, 0.6),
}
FINITE, DISCOUNTED = {"horizon": 4}, {"discount": 0.6}
SAMPLED = {"gradient": "sampled", "max_env_steps": 40_000}
RUNS = [
    ("DynPG", FINITE, {}),
    ("DynPG", DISCOUNTED, {}),
    ("DynPG", FINITE, {"preset": "paper", "steps": 100}),
    ("DynPG", DISCOUNTED, {"update": "gradient", "steps": 50, "stages": 3, **HEAVY_BALL}),
    ("DynPG", FINITE, {"policy": "mlp"}),
    ("DynPG", DISCOUNTED, {"policy": "mlp"}),
    ("DynNPG", DISCOUNTED, {"preset": "paper"}),
    ("DynAC", DISCOUNTED, {}),
    ("SimPG", FINITE, {}),
    ("SimPG", FINITE, {"preset": "paper", "steps": 500}),
    *[(name, DISCOUNTED, {}) for name in ("PG", "NPG", "HPMD")],
    *[(name, FINITE, SAMPLED) for name in ("DynPG", "DynNPG", "DynAC", "SimPG")],
    *[(name, DISCOUNTED, SAMPLED) for name in ("DynPG", "DynAC", "PG", "NPG", "HPMD")],
    *[(name, FINITE, {"policy": "mlp", **SAMPLED}) for name in ("DynPG", "DynAC", "SimPG")],
    *[(name, DISCOUNTED, {"policy": "mlp", **SAMPLED}) for name in ("DynPG", "DynAC", "PG")],
]


class SaveEachChunk(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        trainer.save_checkpoint(f"{model.learner.chunks}.ckpt")


class Signal(Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, model, *_):
        if model.stage == 2:
            os.kill(os.getpid(), self.number)


def assert_identical(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.history == second.history
    assert first.error_bound == second.error_bound


def resume(model, path, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options).fit(model, ckpt_path=path)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "criterion", "options"), RUNS, ids=lambda x: str(x)[:40])
def test_a_resumed_run_is_bit_identical(name, criterion, options, random_mdp, fit):
    algorithm, mdp = getattr(dp, name), random_mdp(masked=True, **criterion)
    whole = fit(algorithm(mdp, seed=5, **options), callbacks=[SaveEachChunk()], max_steps=8)
    last = whole.learner.chunks
    path = f"{max(2 * last // 3, 1)}.ckpt"
    assert_identical(whole, resume(algorithm(mdp, **options), path, max_steps=8))
    code = {key: value for key, value in options.items() if callable(value)}
    for chunk in ((last + 1) // 2, last):
        loaded = algorithm.load_from_checkpoint(f"{chunk}.ckpt", problem=mdp, **code)
        assert_identical(whole, fit(loaded, max_steps=8 - chunk))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 1), (signal.SIGTERM, 143)])
def test_a_signal_saves_before_it_stops(number, status, random_mdp, fit):
    mdp, handler = random_mdp(horizon=6), signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        fit(dp.DynPG(mdp), callbacks=[Signal(number)], enable_checkpointing=True)
    assert stop.value.code == status
    assert signal.getsignal(number) is handler
    loaded = dp.DynPG.load_from_checkpoint("checkpoints/last.ckpt", problem=mdp)
    assert 2 <= loaded.stage < 6
    assert_identical(fit(dp.DynPG(mdp)), fit(loaded))


@pytest.fixture
def saved(random_mdp, fit):
    fit(dp.DynPG(random_mdp(horizon=3)), enable_checkpointing=True)
    return Path("checkpoints/last.ckpt")


def test_another_problem_or_algorithm_is_refused(saved, random_mdp):
    for model, message in [
        (dp.DynPG(random_mdp(seed=1, horizon=3)), "another problem: its model checksum"),
        (dp.DynPG(random_mdp(horizon=4)), "another problem: its horizon is 3, not 4"),
        (dp.DynNPG(random_mdp(horizon=3)), "its algorithm is 'DynPG'"),
        (dp.DynPG(random_mdp(horizon=3), policy="mlp"), "its policy is 'tabular'"),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(model, saved)
    with pytest.raises(ValueError, match="pass problem"):
        dp.DynPG.load_from_checkpoint(saved)


def test_a_bad_file_is_explained(saved, random_mdp):
    contents = torch.load(saved, weights_only=True)
    contents["dynpg_torch"]["version"] += 1
    torch.save(contents, "newer")
    torch.save({"state_dict": {}}, "foreign")
    torch.save(Callback(), "code")
    Path("half").write_bytes(saved.read_bytes()[:2000])
    Path("text").write_text("hello")
    Path("empty").touch()
    damaged = dict.fromkeys(["half", "text", "empty", "code"], "truncated, damaged or not")
    for path, message in {
        "newer": "version 2, newer",
        "foreign": "not written by",
        **damaged,
    }.items():
        with pytest.raises(ValueError, match=message):
            resume(dp.DynPG(random_mdp(horizon=3)), path)


def test_a_new_run_keeps_the_earlier_checkpoint(saved, random_mdp, fit):
    before = saved.read_bytes()
    fit(dp.DynPG(random_mdp(horizon=5)), enable_checkpointing=True)
    assert saved.read_bytes() == before
    assert saved.with_name("last-v1.ckpt").exists()


def test_a_failed_write_leaves_the_previous_file_whole(saved, random_mdp, fit, monkeypatch):
    def full_disk(contents, path):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    before, model = saved.read_bytes(), fit(dp.DynPG(random_mdp(horizon=5)))
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.trainer.save_checkpoint(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]

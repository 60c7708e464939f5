"""Checkpoints and ranks in an environment. Under torchrun, this file is the two ranks' program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer

import dynpg_torch as dp
from tests.environments.toy_envs import Aim, Dice, Match, Toy

RUNS = {
    "table": ("DynAC", Dice, {"horizon": 3}, {}),
    "network": ("DynAC", Aim, {"horizon": 3}, {}),
    "rolled-in table": ("DynPG", Dice, {"discount": 0.9}, {}),
    "rolled-in stack": ("DynPG", Dice, {"horizon": 3}, {"policy": "mlp", "steps": 8}),
    "whole episodes": ("SimPG", Aim, {"horizon": 3}, {}),
}


class SaveThirdChunk(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        if model.learner.chunks == 3:
            trainer.save_checkpoint("middle.ckpt")

    def on_train_end(self, trainer, model):
        trainer.save_checkpoint("end.ckpt")


def train(kind, steps=1501, path=None, **options):
    name, make, criterion, settings = RUNS[kind]
    model = getattr(dp, name)(
        dp.GymnasiumProblem(make, **criterion), max_env_steps=steps, **settings
    )
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options |= {"callbacks": [] if path else [SaveThirdChunk()], **dict.fromkeys(quiet, False)}
    Trainer(accelerator="cpu", **options).fit(model, ckpt_path=path)
    return model


@pytest.mark.parametrize("kind", RUNS)
def test_a_run_resumes_exactly_and_takes_a_larger_budget(kind):
    whole, resumed = train(kind), train(kind, path="middle.ckpt")
    torch.testing.assert_close(whole.state_dict(), resumed.state_dict(), rtol=0, atol=0)
    assert whole.history == resumed.history
    Toy.steps = 0
    longer = train(kind, 2500, "end.ckpt")
    assert (Toy.steps, longer.env_steps) == (999, 2500)
    assert longer.gradient_steps > whole.gradient_steps


def test_another_environments_checkpoint_is_refused():
    train("table")
    with pytest.raises(ValueError, match="another problem"):
        dp.DynAC(dp.GymnasiumProblem(Match, horizon=3)).load_checkpoint("end.ckpt")


def test_two_ranks_share_the_budget_agree_and_resume_exactly():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [*command, __file__], env=env, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    for kind, (whole, resumed, own) in first.items():
        for other in (resumed, *second[kind][:2]):
            torch.testing.assert_close(whole, other, rtol=0, atol=0, msg=kind)
        assert own + second[kind][2] == 1501 and 500 < own < 1000


if __name__ == "__main__":
    results, two = {}, {"devices": 2, "strategy": "ddp"}
    for kind in RUNS:
        Toy.steps = 0
        whole, own = train(kind, **two), Toy.steps
        resumed = train(kind, path="middle.ckpt", **two)
        results[kind] = (whole.state_dict(), resumed.state_dict(), own)
    torch.save(results, f"rank{whole.global_rank}.pt")

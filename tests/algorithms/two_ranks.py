"""Run under torchrun: trains each kind of sampled learner whole, and again from a checkpoint."""

import logging

import torch
from lightning import Callback, Trainer

import dynpg_torch as dp


class Counted(dp.catalogue.BermudanPut):
    steps = 0

    def step(self, state, action, t, generator):
        Counted.steps += len(state)
        return super().step(state, action, t, generator)


class SaveSecondChunk(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        if model.learner.chunks <= 2:
            trainer.save_checkpoint("middle.ckpt")


def fit(model, *callbacks, path=None):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", **dict.fromkeys(quiet, False)}
    Trainer(callbacks=list(callbacks), **options).fit(model, ckpt_path=path)
    return model


def main():
    logging.getLogger("lightning").setLevel(logging.ERROR)
    finite, discounted = dp.catalogue.garnet(8, horizon=4), dp.catalogue.garnet(8, discount=0.6)
    sampled = {"gradient": "sampled", "max_env_steps": 40_000}
    makers = {
        "exact": lambda: dp.DynPG(discounted),
        "exact network": lambda: dp.DynPG(finite, policy="mlp"),
        "table": lambda: dp.DynPG(finite, **sampled),
        "table, one stage": lambda: dp.PG(discounted, **sampled),
        "simulator": lambda: dp.DynPG(Counted(maturity=0.1), **sampled),
        "critic": lambda: dp.DynAC(discounted, policy="mlp", steps=20, **sampled),
        "trajectories": lambda: dp.SimPG(Counted(maturity=0.1), steps=60, **sampled),
    }
    results = {}
    for name, make in makers.items():
        Counted.steps = 0
        whole = fit(make(), SaveSecondChunk())
        own = Counted.steps
        resumed = fit(make(), path="middle.ckpt")
        results[name] = (whole.state_dict(), resumed.state_dict(), own, whole.env_steps)
    torch.save(results, f"rank{whole.global_rank}.pt")


if __name__ == "__main__":
    main()

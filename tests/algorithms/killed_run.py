"""Kills runs at random moments, resumes them, and checks that they end as an unbroken run does.

Usage: killed_run.py KIND KILLS. Each attempt is a fork, which spares the imports.
"""

import logging
import multiprocessing
import os
import random
import signal
import sys
import time

import torch
from lightning import Callback, Trainer

import dynpg_torch as dp
from dynpg_torch.algorithms.autosave import Autosave


class SaveAlways(Autosave):
    def on_train_batch_end(self, trainer, model, *_):
        self.save(trainer)


class Started(Callback):
    def __init__(self, event):
        self.event = event

    def on_train_start(self, *_):
        self.event.set()


def make(kind):
    if kind == "tabular":
        return dp.DynPG(dp.catalogue.garnet(states=300, horizon=6), preset="paper", steps=3000)
    return dp.DynPG(dp.catalogue.BermudanPut(maturity=0.4), max_env_steps=150_000)


def train(kind, path, started):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator="cpu", callbacks=[SaveAlways(path), Started(started)], **quiet)
    trainer.fit(make(kind), ckpt_path=path if os.path.exists(path) else None)
    started.set()


def main(kind, kills):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    fork, rng = multiprocessing.get_context("fork"), random.Random(0)
    train(kind, "warm.ckpt", fork.Event())
    start = time.monotonic()
    train(kind, "whole.ckpt", fork.Event())
    span, whole = time.monotonic() - start, torch.load("whole.ckpt", weights_only=True)

    while kills > 0:
        while True:
            started = fork.Event()
            child = fork.Process(target=train, args=(kind, "broken.ckpt", started))
            child.start()
            started.wait(60)
            child.join(rng.uniform(0, span / 5) if kills > 0 else 120)
            if child.is_alive():
                os.kill(
                    child.pid, rng.choice([signal.SIGKILL] * 2 + [signal.SIGTERM, signal.SIGINT])
                )
                child.join()
                kills -= 1
            elif child.exitcode:
                raise SystemExit(f"A resumed run failed with status {child.exitcode}")
            else:
                break
        broken = torch.load("broken.ckpt", weights_only=True)
        torch.testing.assert_close(broken["state_dict"], whole["state_dict"], rtol=0, atol=0)
        os.remove("broken.ckpt")
    print("identical")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

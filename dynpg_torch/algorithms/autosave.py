"""When checkpoints are written: now and then, at the end, and before an interrupt."""

import os
import signal
import threading
import time
from itertools import count
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_info

_LEAST_SECONDS = 5.0
_TRAINING_PER_SAVE = 50


class Autosave(Checkpoint):
    """Keeps `checkpoints/last.ckpt` in the run's folder up to date.

    It waits 50 times as long as the last save took, so saving costs 2% however large the stack
    grows. Saving at each stage would be quadratic in the horizon.

    Args:
        path: The file to keep, in place of a new one in the run's folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = path
        self.last_model_path = self.best_model_path = ""
        self.due = 0.0

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        """Start the clock."""
        self.due = time.monotonic() + _LEAST_SECONDS
        self.last_model_path = self.best_model_path = ""

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        """Save if it is time."""
        if model.learner.ranks.total(int(time.monotonic() > self.due)):
            self.save(trainer)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        """Save the finished run."""
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        """Write the checkpoint. All ranks must call this."""
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        start = time.monotonic()
        path = self.last_model_path or str(self.path or _new_path(trainer))
        trainer.save_checkpoint(path, weights_only=False)
        self.last_model_path = self.best_model_path = path
        now = time.monotonic()
        self.due = now + max(_LEAST_SECONDS, _TRAINING_PER_SAVE * (now - start))


def _new_path(trainer: Trainer) -> str:
    # Without a logger every run has the same folder, so an earlier run's file may be there.
    folder = os.path.join(trainer.log_dir or trainer.default_root_dir, "checkpoints")
    paths = (os.path.join(folder, f"last-v{i}.ckpt" if i else "last.ckpt") for i in count())
    return trainer.strategy.broadcast(next(path for path in paths if not os.path.exists(path)))


class SaveOnSignal(Callback):
    """Holds Ctrl-C and SIGTERM until the chunk ends, saves, and then stops.

    A second Ctrl-C stops at once. Lightning puts the old handlers back when the fit ends.
    """

    def __init__(self) -> None:
        self.received = 0
        self.since = 0.0

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        """Take over the two signals."""
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._hold)
            signal.signal(signal.SIGTERM, self._hold)

    def _hold(self, number: int, frame: Any) -> None:
        if not self.received:
            self.received, self.since = number, time.monotonic()
        # One Ctrl-C can arrive twice: from the terminal, and forwarded by torchrun or make.
        elif number == signal.SIGINT and time.monotonic() > self.since + 1:
            raise KeyboardInterrupt

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        """Stop all ranks together if any got a signal."""
        flags = torch.tensor([self.received == signal.SIGINT, self.received == signal.SIGTERM])
        interrupted, terminated = model.learner.ranks.sum(flags.long()).tolist()
        if not (interrupted or terminated):
            return
        if trainer.checkpoint_callbacks:
            ours = (c for c in trainer.checkpoint_callbacks if isinstance(c, Autosave))
            saver = next(ours, Autosave())
            saver.save(trainer)
            rank_zero_info(f"\nSaved {saver.last_model_path}")
        raise SystemExit(128 + signal.SIGTERM) if terminated else KeyboardInterrupt

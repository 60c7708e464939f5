"""Swapping those of a Trainer's defaults that do not suit stages. A user's choices stay."""

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO

from dynpg_torch.algorithms.autosave import Autosave, SaveOnSignal
from dynpg_torch.algorithms.checkpoints import WholeFileIO
from dynpg_torch.algorithms.progress import RunProgress


def adapt_trainer(trainer: Trainer) -> None:
    """Lift the limit of 1,000 epochs, and install the progress bar and the checkpointing."""
    if trainer.max_epochs is None:
        trainer.fit_loop.max_epochs = -1
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = WholeFileIO()
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if not any(isinstance(callback, SaveOnSignal) for callback in callbacks):
        callbacks[:] = [*map(_swapped, callbacks), SaveOnSignal()]


def _swapped(callback: Callback) -> Callback:
    if type(callback) in (RichProgressBar, TQDMProgressBar):
        return RunProgress()
    if type(callback) is ModelCheckpoint and vars(callback).keys() == vars(_DEFAULT).keys():
        settings = (name for name in vars(callback) if name != "kth_value")
        if all(getattr(callback, name) == getattr(_DEFAULT, name) for name in settings):
            return Autosave()
    return callback


_DEFAULT = ModelCheckpoint()

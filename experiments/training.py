"""Training with nothing printed or left behind."""

import logging
import tempfile
from typing import Any, TypeVar

from lightning import LightningModule, Trainer

Model = TypeVar("Model", bound=LightningModule)


def fit(model: Model, **options: Any) -> Model:
    """Train `model` on the CPU and return it. `options` go to the Trainer."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    Trainer(**{"accelerator": "cpu", **dict.fromkeys(quiet, False), **options}).fit(model)
    return model


def fit_as_usual(model: Model, **options: Any) -> Model:
    """`fit` with logging and checkpoints on, as they are by default."""
    with tempfile.TemporaryDirectory() as folder:
        usual = {"logger": True, "enable_checkpointing": True, "default_root_dir": folder}
        return fit(model, **usual, **options)

"""Training with nothing printed or written."""

import logging
from typing import Any, TypeVar

from lightning import LightningModule, Trainer

Model = TypeVar("Model", bound=LightningModule)


def fit(model: Model, **options: Any) -> Model:
    """Train `model` on the CPU and return it. `options` go to the Trainer."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    Trainer(**{"accelerator": "cpu", **dict.fromkeys(quiet, False), **options}).fit(model)
    return model

"""The checkpoint format: writing it whole, reading it safely, and checking that it fits."""

import math
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from dynpg_torch.runtime.files import replacing

KEY = "dynpg_torch"
FORMAT_VERSION = 1


def read_checkpoint(path: Any, map_location: Any = "cpu") -> dict[str, Any]:
    """Load one of this library's checkpoints, weights-only."""
    try:
        checkpoint = TorchCheckpointIO().load_checkpoint(path, map_location, weights_only=True)
    except FileNotFoundError:
        raise
    except (RuntimeError, OSError, EOFError, LookupError, ValueError, pickle.PickleError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a dynpg_torch checkpoint. Resume from an "
            "earlier one; for a policy file, use dp.load_policy."
        ) from error
    run_record(checkpoint)
    return checkpoint


def run_record(checkpoint: Any) -> dict[str, Any]:
    """This library's part of a Lightning checkpoint."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError("This checkpoint was not written by a dynpg_torch algorithm.")
    version = checkpoint[KEY]["version"]
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {version}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade dynpg_torch."
        )
    return checkpoint[KEY]


def check_same(what: str, saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse a checkpoint whose problem or settings differ from the model's."""
    for name in sorted(saved.keys() | given.keys()):
        old, new = saved.get(name), given.get(name)
        if not _same(old, new):
            raise ValueError(
                f"This checkpoint is from {what}: its {name} is {old!r:.60}, not {new!r:.60}. "
                "Build the model as it was built then, or start a new run."
            )


def _same(old: Any, new: Any) -> bool:
    # Lists of floats are samples from a simulator, whose last digits vary between machines.
    if isinstance(old, list) and isinstance(new, list) and all(type(x) is float for x in old + new):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(math.isclose(*p, rel_tol=1e-4) for p in pairs)
    return old == new


class WholeFileIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning drafts on what may be another disk."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint`, leaving any earlier file whole if that fails."""
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        with replacing(Path(path)) as draft:
            torch.save(checkpoint, draft)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Read a checkpoint."""
        return read_checkpoint(path)

"""A run's folder."""

import re
from itertools import count
from pathlib import Path

CONFIG = "config.yaml"
POLICY = "policy.safetensors"
CHECKPOINT = "checkpoints/last.ckpt"


def new_folder(out: Path | None, label: str) -> Path:
    """Claim `out`, or else an unused folder under runs/. An earlier run is never overwritten."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if any((out / name).exists() for name in (CONFIG, POLICY, CHECKPOINT)):
            raise ValueError(f"{out} already holds a run. Add --resume, or choose another --out.")
        return out
    stem = re.sub(r"[^\w.-]+", "-", label)
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def earlier_run(path: Path) -> tuple[Path, Path | None]:
    """The folder of the run at `path`, and its checkpoint if it lived to write one."""
    folder = path.parent.parent if path.is_file() else path
    if not (folder / CONFIG).is_file():
        raise ValueError(f"There is no run to resume at {path}: {folder / CONFIG} is missing.")
    checkpoint = path if path.is_file() else folder / CHECKPOINT
    return folder, checkpoint if checkpoint.is_file() else None

"""What the loop asks of a learner."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.policies import Policy
from dynpg_torch.runtime.ranks import Ranks

Objective = tuple[Callable[[], Tensor], list[Tensor]]
_COUNTERS = ("chunks", "stage", "step", "gradient_steps", "env_steps", "done")


class Learner(nn.Module):
    """Trains a policy in chunks. The loop may save, stop or resume between any two.

    A learner is built under a seeded global generator, and trains in `eval` mode. Between chunks
    its whole state is its `state_dict` (submodules, buffers and the counters) and the attributes
    named in `remembered`.

    Attributes:
        reads: The optional settings that it uses; any other is refused.
        remembered: Attributes to checkpoint: plain values, tensors, arrays, lists and dicts of
            those, or objects with a `state_dict`, such as optimisers.
        follows_trainer: False keeps it on the CPU in its own dtypes, as kernels need.
        policy: What the user gets. It must be able to act between any two chunks.
        stack: For a discounted DynPG, every stage's policy; otherwise None.
        stages: How many stages the run will have, if that is known.
        stage: Stages finished. A Lightning epoch ends with each chunk that raises it.
        step: Inner steps taken in the current stage.
        env_steps: Simulator or environment steps, over all ranks.
        error_bound: A certified bound on the policy's loss, where there is one.
        seconds: A rough forecast of the run's length, where it may be very long.
    """

    reads: ClassVar[frozenset[str]] = frozenset()
    remembered: tuple[str, ...] = ()
    follows_trainer = True
    policy: Policy

    def __init__(self, problem: Any, settings: Settings) -> None:
        super().__init__()
        self.problem, self.settings = problem, settings
        self.ranks = Ranks()
        self.stack: Policy | None = None
        self.stages: int | None = None
        self.chunks = self.stage = self.step = self.gradient_steps = self.env_steps = 0
        self.done = False
        self.error_bound: float | None = None
        self.seconds = 0.0

    def advance(self, generator: torch.Generator) -> None:
        """Run one chunk, whose size must not depend on the clock, and set `done` at the end.

        All ranks get the same CPU `generator`; `self.ranks.own(generator)` splits off a stream
        for this rank's share of the samples.
        """
        raise NotImplementedError

    def report(self) -> dict[str, float]:
        """Curve values after a chunk: "value", "gap", "gradient_norm", "entropy" and others."""
        return {}

    def figures(self) -> dict[str, Any]:
        """Matplotlib figures to log when training ends."""
        from dynpg_torch.plots import policy_figures

        return policy_figures(self.problem, self.policy)

    def stage_objective(self) -> Objective | None:
        """The current stage's loss to minimise, and its parameters, for diagnostics."""
        return None

    def extend(self) -> None:
        """Take up a finished run again, now that `max_env_steps` has been raised."""
        raise ValueError(
            "This run has finished, having planned its stages for its own max_env_steps. Start a "
            "new run with the larger budget."
        )

    def close(self) -> None:
        """Release environments when a fit ends. Training may go on later."""

    @property
    def fraction(self) -> float:
        """Roughly how much of the run is done, from 0 to 1."""
        spent = self.env_steps / (self.settings.max_env_steps or math.inf)
        return max(spent, self.stage / (self.stages or math.inf))

    @property
    def budget(self) -> float:
        """Environment steps that may still be taken."""
        return (self.settings.max_env_steps or math.inf) - self.env_steps

    def snapshot(self) -> dict[str, Any]:
        """The remembered attributes, in types that load weights-only."""
        return {name: _stored(getattr(self, name)) for name in ("error_bound", *self.remembered)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Take up a `snapshot`. The `state_dict` is loaded first."""
        for name, stored in snapshot.items():
            held = getattr(self, name, None)
            if hasattr(held, "load_state_dict"):
                held.load_state_dict(_restored(stored))  # type: ignore[union-attr]
            else:
                setattr(self, name, _restored(stored))

    def _apply(self, fn: Any, recurse: bool = True) -> "Learner":
        # A plain Trainer picks Apple's MPS where it can, which has no float64.
        follows = self.follows_trainer and fn(torch.empty(0)).device.type != "mps"
        return super()._apply(fn, recurse) if follows else self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        counters = [int(getattr(self, name)) for name in _COUNTERS]
        destination[f"{prefix}counters"] = torch.tensor(counters)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}counters" in state_dict:
            for name, count in zip(_COUNTERS, state_dict.pop(f"{prefix}counters"), strict=True):
                setattr(self, name, bool(count) if name == "done" else int(count))
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _stored(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return _stored(value.state_dict())
    if isinstance(value, np.ndarray):
        return {"ndarray": torch.tensor(value)}
    if isinstance(value, dict):
        return {key: _stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_stored, value))
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"ndarray"}:
            return value["ndarray"].cpu().numpy()
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if isinstance(value, list | tuple) else value

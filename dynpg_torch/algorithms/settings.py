"""Everything a user can set on an algorithm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import nn

BACKWARD = ("DynPG", "DynNPG", "DynAC")
_CHOICES = {
    "policy": ("tabular", "mlp"),
    "critic": ("tabular", "mlp"),
    "gradient": ("exact", "sampled"),
    "preset": ("paper",),
    "update": ("gradient", "natural", "mirror"),
}
_COUNTS = ("max_env_steps", "steps", "stages", "batch_size", "runs", "truncation", "record_every")
_ALWAYS_READ = ("algorithm", "policy", "gradient", "preset", "max_env_steps", "seed")


@dataclass(frozen=True)
class Settings:
    """An algorithm's arguments. None picks what suits the problem.

    A setting that would have no effect on the chosen method is refused.

    Attributes:
        algorithm: The algorithm's name.
        policy: "tabular", "mlp" or your own network, which is copied.
        gradient: "exact" (needs a `TabularMDP`) or "sampled".
        preset: "paper" runs the published algorithm to the letter.
        epsilon: The error to stop at.
        max_env_steps: A cap on simulator or environment steps.
        seed: The source of all randomness.
        update: "gradient", "natural" or "mirror", in place of the algorithm's own.
        lr: The step size, or a function from the stage (0 is trained first) to it.
        steps: Gradient steps a stage, or a function from the stage to them.
        stages: How many stages a discounted run trains.
        batch_size: Samples for one gradient step or one stage.
        mu: The distribution [S] that a tabular problem is trained on; uniform by default.
        hidden: An MLP's layer widths.
        activation: An MLP's activation: "tanh", "silu", "relu" or "softplus".
        critic: "tabular", "mlp" or your own network.
        optimizer: A function from parameters to a torch optimiser.
        scheduler: A function from the optimiser to a torch scheduler, stepped with it.
        entropy: The weight of entropy regularisation.
        estimator: Which sampled gradient PG uses: "truncated" or "geometric".
        truncation: The most steps in an episode of sampled tabular PG or NPG.
        initial_logits: The table [S, A] that sampled tabular ascent starts from, in each stage.
        record_every: Gradient steps between the points of `run_curves`.
        divergence: The mirror step's Bregman divergence.
        schedule: HPMD's step schedule.
        tau: HPMD's regularisation; 0 gives plain policy mirror descent.
        runs: Train this many independent tabular runs at once.
        target_return: Stop when episodes earn this much.
    """

    algorithm: str
    policy: str | nn.Module | None = None
    gradient: str | None = None
    preset: str | None = None
    epsilon: float | None = None
    max_env_steps: int | None = None
    seed: int = 0
    update: str | None = None
    lr: float | Callable[[int], float] | None = None
    steps: int | Callable[[int], int] | None = None
    stages: int | None = None
    batch_size: int | None = None
    mu: Any = None
    hidden: Sequence[int] | None = None
    activation: str | None = None
    critic: str | nn.Module | None = None
    optimizer: Callable[..., Any] | None = None
    scheduler: Callable[..., Any] | None = None
    entropy: float | None = None
    estimator: str | None = None
    truncation: int | None = None
    initial_logits: Any = None
    record_every: int | None = None
    divergence: Any = None
    schedule: str | None = None
    tau: float | None = None
    runs: int | None = None
    target_return: float | None = None

    @classmethod
    def checked(cls, algorithm: str, given: dict[str, Any]) -> "Settings":
        """Settings from a user's keyword arguments."""
        known = [field.name for field in fields(cls)[1:]]
        for name in given.keys() - known:
            raise ValueError(f"{algorithm} has no setting {name!r}. It has: {', '.join(known)}.")
        return cls(algorithm, **{k: _checked(k, v) for k, v in given.items() if v is not None})

    @property
    def paper(self) -> bool:
        """Whether to run the published algorithm."""
        return self.preset == "paper"

    @property
    def backward(self) -> bool:
        """Whether the algorithm trains one time step at a time."""
        return self.algorithm in BACKWARD

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        pairs = ((field.name, getattr(self, field.name)) for field in fields(self)[1:])
        return {name: value for name, value in pairs if value is not None}

    def options(self) -> set[str]:
        """The names of the given settings that only some methods read."""
        return self.given().keys() - _ALWAYS_READ

    def at_stage(self, name: str, stage: int) -> Any:
        """`lr` or `steps` for one stage, or None if it was not given."""
        value = getattr(self, name)
        return _checked(name, value(stage)) if callable(value) else value


def _checked(name: str, value: Any) -> Any:
    """The value as plain Python, or a ValueError that says what the setting takes."""
    value = value.item() if isinstance(value, np.generic) else value
    number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if name in ("lr", "steps") and callable(value):
        return value
    if name in _CHOICES:
        module = name in ("policy", "critic")
        valid = value in _CHOICES[name] or (module and isinstance(value, nn.Module))
        wanted = " or ".join([*map(repr, _CHOICES[name]), *["an nn.Module"] * module])
    elif name in _COUNTS or name == "seed":
        least = int(name != "seed")
        valid = number and value == int(value) >= least
        wanted, value = f"a whole number, at least {least}", int(value) if valid else value
    elif name in ("epsilon", "lr"):
        valid, wanted = number and value > 0, "a number above 0"
    elif name in ("entropy", "tau"):
        valid, wanted = number and value >= 0, "a number, at least 0"
    elif name == "target_return":
        valid, wanted = number, "a number"
    elif name == "hidden":
        valid = isinstance(value, list | tuple) and len(value) > 0
        valid = valid and all(isinstance(n, Integral) and int(n) > 0 for n in value)
        wanted, value = "a list of widths, such as [64, 64]", [*map(int, value)] if valid else value
    else:
        valid, wanted = name not in ("optimizer", "scheduler") or callable(value), "a function"
    if not valid:
        raise ValueError(f"{name} is {value!r}; give {wanted}.")
    return value

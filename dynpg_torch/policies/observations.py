"""From a problem's own observations to the tensors that networks take."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dynpg_torch.policies.part import Part

Spec = dict[str, Any]


def describe_space(space: Any) -> Spec:
    """A Gymnasium observation space as plain JSON values."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return {"kind": "discrete", "shape": [], "n": [int(space.n)], "start": [int(space.start)]}
    if "MultiDiscrete" in kinds:
        n, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        return {"kind": "discrete", "shape": list(space.shape), "n": n, "start": start}
    if kinds & {"Box", "MultiBinary"}:
        return {"kind": "box", "shape": [*map(int, space.shape)], "dtype": space.dtype.name}
    if kinds & {"Tuple", "Dict"}:
        keys = list(space.spaces) if "Dict" in kinds else list(range(len(space.spaces)))
        return {"kind": "group", "keys": keys, "parts": [describe_space(space[k]) for k in keys]}
    raise ValueError(
        f"The observation space {space!r} is not supported. Use Box, Discrete, MultiDiscrete, "
        "MultiBinary, or a Tuple or Dict of those."
    )


def _leaves(spec: Spec, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Spec]]:
    if spec["kind"] != "group":
        return [(path, spec)]
    parts = zip(spec["keys"], spec["parts"], strict=True)
    return [leaf for key, part in parts for leaf in _leaves(part, (*path, key))]


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is; anything else copied, as arrays may be read-only or reversed."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))


class Observations(Part):
    """Packs observations of one space into a tensor, and expands that into features.

    The packed form `x` is int64 [n], counted from 0, for a Discrete space; float [n, *shape] for
    a Box; and float [n, width] for the rest, with categories counted from 0.

    Attributes:
        states: The number of observations of a Discrete space, else None.
        shape: The shape of one row of `features`.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.leaves = _leaves(spec)
        indexed = spec["kind"] == "discrete" and not spec["shape"]
        self.states: int | None = spec["n"][0] if indexed else None
        size = sum(sum(leaf.get("n", [])) or math.prod(leaf["shape"]) for _, leaf in self.leaves)
        self.shape = tuple(spec["shape"] or [1]) if spec["kind"] == "box" else (size,)

    def pack(self, obs: Any) -> tuple[Tensor, bool]:
        """Check and pack one observation or a batch.

        Returns:
            The packed batch, and whether `obs` was a single observation.
        """
        parts, single = [], False
        for path, leaf in self.leaves:
            value = obs
            try:
                for key in path:
                    value = value[key]
                part = as_tensor(value)
            except (KeyError, IndexError, TypeError) as error:
                raise ValueError(f"The observation does not fit its space: {error!r}.") from error
            shape = leaf["shape"]
            single = list(part.shape) == shape
            if single:
                part = part[None]
            elif list(part.shape[1:]) != shape:
                raise ValueError(
                    f"An observation has shape {list(part.shape)}; give one of shape {shape}, or "
                    "a batch of those along a first dimension."
                )
            parts.append(_categories(part, leaf) if leaf["kind"] == "discrete" else part)
        if self.states is not None:
            return parts[0], single
        if self.spec["kind"] != "box":
            parts = [torch.cat([_rows(part).double() for part in parts], 1)]
        return (parts[0] if parts[0].is_floating_point() else parts[0].float()), single

    def features(self, x: Tensor) -> Tensor:
        """Packed observations as floats [n, *shape], with categories one-hot."""
        if self.spec["kind"] == "box":
            return x.reshape(x.shape[0], *self.shape)
        x, columns, at = _rows(x), [], 0
        for _, leaf in self.leaves:
            if leaf["kind"] == "box":
                columns.append(x[:, at : at + math.prod(leaf["shape"])])
                at += math.prod(leaf["shape"])
            for n in leaf.get("n", []):
                columns.append((x[:, at, None] == torch.arange(n, device=x.device)).float())
                at += 1
        return torch.cat(columns, 1)


def observations_of(space: Any) -> Observations:
    """The encoder for a Gymnasium space."""
    return Observations(describe_space(space))


def _rows(x: Tensor) -> Tensor:
    return x[:, None] if x.dim() == 1 else x.flatten(1)


def _categories(part: Tensor, leaf: Spec) -> Tensor:
    index = part.long()
    if leaf["shape"]:
        index = index.flatten(1) - index.new_tensor(leaf["start"])
        valid = bool(((index >= 0) & (index < index.new_tensor(leaf["n"]))).all())
    else:
        index = index - leaf["start"][0] if leaf["start"][0] else index
        low, high = torch.aminmax(index) if len(index) else (0, 0)
        valid = int(low) >= 0 and int(high) < leaf["n"][0]
    if not valid or (part.is_floating_point() and bool((part != part.round()).any())):
        ranges = [f"{a}..{a + n - 1}" for a, n in zip(leaf["start"], leaf["n"], strict=True)]
        raise ValueError(f"An observation is outside its space of integers {', '.join(ranges)}.")
    return index

"""Checking and converting what passes between an environment and a policy, at every step."""

import math
from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.policies import DiscreteActions, Observations
from dynpg_torch.policies.actions import Actions


def packed_row(observations: Observations, obs: Any) -> Any:
    """A copy of `obs` as a row of `Observations.pack`, which is too slow to call each step."""
    spec, states = observations.spec, observations.states
    if states is not None:
        index = int(obs) - spec["start"][0]
        if not 0 <= index < states:
            raise ValueError("it is out of range")
        return index
    if spec["kind"] == "box":
        dtype = np.float64 if spec["dtype"] == "float64" else np.float32
        return _finite(np.array(obs, dtype).reshape(spec["shape"]))
    parts = []
    for path, leaf in observations.leaves:
        part = np.array(reduce(getitem, path, obs), float).reshape(leaf["shape"])
        if leaf["kind"] == "discrete":
            part = part.ravel() - leaf["start"]
            if not ((part >= 0) & (part < leaf["n"])).all():
                raise ValueError("it is out of range")
        parts.append(part)
    return _finite(np.concatenate(parts, axis=None))


def action_converter(head: Actions) -> Callable[[Array], Any]:
    """`head.to_space` for arrays. The usual cases avoid torch, which costs more than a step."""
    if isinstance(head, DiscreteActions):
        return lambda raw: (raw + head.start).tolist()
    low, high = (bound.numpy().astype(head.dtype) for bound in (head.low, head.high))
    if not np.isfinite([low, high]).all():
        return lambda raw: head.to_space(torch.tensor(raw)).numpy()
    centre, radius = low / 2 + high / 2, high / 2 - low / 2

    def squashed(raw: Array) -> Array:
        inside = np.tanh(raw.astype(low.dtype)).reshape(len(raw), *low.shape)
        return np.minimum(np.maximum(centre + radius * inside, low), high)

    return squashed


def checked_reset(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError("reset must return (obs, info), where info is a dict.")
    return result


def _finite(row: Array) -> Array:
    if np.count_nonzero(np.isfinite(row)) < row.size:
        raise ValueError("it holds NaN or infinity")
    return row


def checked_reward(reward: Any) -> float:
    number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(number):
        raise ValueError(f"The environment paid a reward of {number}; rewards must be finite.")
    return number

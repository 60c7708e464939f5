"""A policy's structure as JSON values, and the way back. Only registered parts can be named."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from dynpg_torch.policies.networks import TIME_FEATURES, Network
from dynpg_torch.policies.part import PARTS, Part

Blueprint = dict[str, Any]


def describe(value: Any, name: str = "") -> Blueprint:
    """The blueprint of a part, or of one of its arguments, at the dotted path `name`."""
    if isinstance(value, Part) and PARTS.get(type(value).__name__) is type(value):
        prefix = f"{name}." if name else ""
        arguments = {key: describe(item, prefix + key) for key, item in value.arguments().items()}
        return {"part": type(value).__name__, "arguments": arguments}
    if isinstance(value, nn.ModuleList):
        return {"steps": len(value), "each": describe(value[0], f"{name}.0")}
    if isinstance(value, nn.Module):
        return {"own": type(value).__name__}
    if isinstance(value, Tensor):
        return {"tensor": name}
    return {"value": value}


def find(blueprint: Blueprint, kind: str, name: str = "") -> dict[str, Blueprint]:
    """The entries of one kind, such as "steps" or "own", by their dotted paths."""
    found = {name: blueprint} if kind in blueprint else {}
    inner = {"0": blueprint["each"]} if "steps" in blueprint else blueprint.get("arguments", {})
    for key, entry in inner.items():
        found |= find(entry, kind, f"{name}.{key}" if name else key)
    return found


def build(blueprint: Blueprint, tensors: dict[str, Tensor], own: nn.Module | None) -> Any:
    """Construct what `blueprint` describes, with fresh weights and one step in each stack.

    Args:
        blueprint: From `describe`.
        tensors: Where arguments that are tensors are looked up.
        own: The user's module, copied wherever the blueprint has a place for one.
    """
    if "part" in blueprint:
        given = blueprint["arguments"].items()
        return PARTS[blueprint["part"]](**{key: build(item, tensors, own) for key, item in given})
    if "steps" in blueprint:
        return [build(blueprint["each"], tensors, own)]
    if "own" in blueprint:
        return copy.deepcopy(own)
    return tensors[blueprint["tensor"]] if "tensor" in blueprint else blueprint["value"]


@torch.no_grad()
def probe(policy: nn.Module, blueprint: Blueprint) -> list[float]:
    """Some outputs of the user's own module on fixed inputs. Weights alone cannot show its code."""
    found: list[float] = []
    for name in find(blueprint, "own"):
        network = policy.get_submodule(name.rpartition(".")[0])
        if not isinstance(network, Network):
            continue
        shape = network.scaler.shape
        shape = [math.prod(shape) + TIME_FEATURES] if network.horizon else shape
        x = torch.arange(4 * math.prod(shape)).reshape(4, *shape)
        states = network.observations.states or 1
        x = x % states if network.indexed else (2 * x.sin()).to(network.scaler.mean.dtype)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs = copy.deepcopy(network.body).cpu().eval()(x)
        found += outputs[:, :16].double().nan_to_num(0, 0, 0).flatten().tolist()
    return found

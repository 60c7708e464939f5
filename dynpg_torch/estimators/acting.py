"""A policy as a behaviour. Each step of an environment waits for it, so calls must be cheap."""

from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray as Array
from torch import nn

from dynpg_torch.estimators.episodes import Behaviour
from dynpg_torch.policies import MLP, DiscreteActions, Network, Policy
from dynpg_torch.policies.networks import TIME_FEATURES

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0, out=x),
    "tanh": np.tanh,
}


def following(policy: Policy, generator: torch.Generator | None = None) -> Behaviour:
    """Take the policy's likeliest actions, or sample them if there is a `generator`.

    Make a new one after the policy's weights change.
    """
    head, device, timed = policy.actions, policy.device, policy.horizon is not None
    outputs_of = _in_numpy(policy)

    @torch.inference_mode()
    def act(x: Array, t: list[int], mask: Array | None, numbers: list[int]) -> Array:
        times = (t[0] if len(set(t)) == 1 else torch.tensor(t, device=device)) if timed else None
        legal = None if mask is None else torch.from_numpy(mask).to(device)
        outputs = policy.outputs(torch.from_numpy(x).to(device), times, legal)
        raw = head.greedy(outputs) if generator is None else head.sample(outputs, generator)
        return (raw.float() if raw.is_floating_point() else raw).cpu().numpy()

    if generator is not None or outputs_of is None:
        return act

    def act_in_numpy(x: Array, t: list[int], mask: Array | None, numbers: list[int]) -> Array:
        outputs = outputs_of(x, t)
        if not isinstance(head, DiscreteActions):
            return outputs
        return (outputs if mask is None else np.where(mask, outputs, -np.inf)).argmax(1)

    return act_in_numpy


def _in_numpy(policy: Policy) -> Callable[[Array, list[int]], Array] | None:
    """The logits or means of a plain MLP on a Box, without torch's cost for each call."""
    network, spec = policy.network, policy.observations.spec
    if not isinstance(network, Network) or network.ranked or spec["kind"] != "box":
        return None
    body, usual = network.body, network.gain.dtype == torch.float32 and network.gain.is_cpu
    if not (usual and type(body) is MLP and body.activation in _ACTIVATIONS):
        return None
    linear = [layer for layer in body.layers if isinstance(layer, nn.Linear)]
    *hidden, last = ((a.weight.detach().numpy().T.copy(), a.bias.detach().numpy()) for a in linear)
    mean, std = (part.numpy().ravel() for part in (network.scaler.mean, network.scaler.std))
    activation, clock = _ACTIVATIONS[body.activation], None
    gain, shift = network.gain.numpy(), network.shift.numpy()
    if network.horizon is not None:
        blank = torch.zeros(()).expand(network.horizon, *spec["shape"])
        clock = network.inputs(blank, torch.arange(network.horizon))[:, -TIME_FEATURES:].numpy()

    def outputs(x: Array, t: list[int]) -> Array:
        x = ((x.reshape(len(x), -1) - mean) / std).astype(np.float32, copy=False)
        if clock is not None:
            x = np.concatenate([x, clock[t]], 1)
        for weight, bias in hidden:
            x = activation(x.dot(weight) + bias)
        return (x.dot(last[0]) + last[1]) * gain + shift

    return outputs

"""Building the policy that suits a problem's spaces."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dynpg_torch.policies.actions import DiscreteActions, actions_of
from dynpg_torch.policies.networks import MLP, TIME_FEATURES, Network
from dynpg_torch.policies.observations import Observations, observations_of
from dynpg_torch.policies.policy import Policy
from dynpg_torch.policies.tables import Table

# Enough sorted inputs to show the leaders at both ends.
RANKED = 6


def make_policy(problem: Any, network: nn.Module) -> Policy:
    """Wrap `network` as a policy for `problem`, with the problem's mask if it is tabular."""
    legal = getattr(problem, "legal", None) if hasattr(problem, "dynamics") else None
    return Policy(
        observations_of(problem.observation_space),
        network,
        actions_of(problem.action_space),
        None if legal is None else torch.tensor(legal),
    )


def make_network(
    problem: Any,
    kind: str | nn.Module,
    hidden: Sequence[int] | None = None,
    activation: str | None = None,
    horizon: int | None = None,
    ranked: int = 0,
) -> Table | Network:
    """A fresh network for `problem`.

    Args:
        problem: Anything with Gymnasium's `observation_space` and `action_space`.
        kind: "tabular", "mlp" or the user's module, which is copied. The module gets scaled
            floats [n, *shape], or indices [n] if it starts with an `nn.Embedding`, and returns
            logits [n, A] or means [n, d].
        hidden: The MLP's layer widths.
        activation: The MLP's activation.
        horizon: Make a table or an MLP that also depends on the time step.
        ranked: Also give an MLP up to this many sorted entries of a flat Box observation.
    """
    observations = observations_of(problem.observation_space)
    actions = actions_of(problem.action_space)
    discrete = isinstance(actions, DiscreteActions)
    if kind == "tabular":
        if observations.states is None or not discrete:
            raise ValueError('A table needs Discrete observations and actions: use policy="mlp".')
        return Table(observations.states, actions.n, horizon)
    spreads = 0 if discrete else actions.n
    if isinstance(kind, nn.Module):
        return own_network(observations, kind, "policy", actions.n, spreads, horizon)
    return mlp_network(
        observations, actions.n, hidden or (64, 64), activation or "tanh", spreads, horizon, ranked
    )


def mlp_network(
    observations: Observations,
    width: int,
    hidden: Sequence[int],
    activation: str,
    spreads: int,
    horizon: int | None,
    ranked: int,
) -> Network:
    """An MLP with `width` outputs. Only a flat Box of several entries gets `ranked` inputs."""
    size, indexed = math.prod(observations.shape), observations.states is not None and not horizon
    flat = observations.spec["kind"] == "box" and observations.shape == (size,)
    ranked = min(ranked, size) if flat and size > 1 else 0
    body = MLP(size + ranked + TIME_FEATURES * bool(horizon), width, hidden, activation, indexed)
    return Network(observations, body, indexed, spreads, horizon, ranked)


def own_network(
    observations: Observations,
    module: nn.Module,
    role: str,
    width: int | None = None,
    spreads: int = 0,
    horizon: int | None = None,
) -> Network:
    """Wrap a copy of the user's module, after checking that it gives `width` outputs, or any."""
    first = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
    if first is None:
        raise ValueError(f"The network given as the {role} has no parameters to train.")
    indexed = observations.states is not None and not horizon and isinstance(first, nn.Embedding)
    network = Network(observations, copy.deepcopy(module), indexed, spreads, horizon)
    weight = next(first.parameters())
    _check_outputs(network.to(weight.device, weight.dtype).eval(), role, width)
    return network


def _check_outputs(network: Network, role: str, width: int | None) -> None:
    observations = network.observations
    if observations.states is not None:
        x = torch.zeros(2, dtype=torch.int64)
    elif observations.spec["kind"] == "box":
        x = torch.zeros(2, *observations.spec["shape"])
    else:
        x = torch.zeros(2, sum(math.prod(leaf["shape"]) for _, leaf in observations.leaves))
    sizes = ", ".join(map(str, observations.shape))
    given = "indices [n]" if network.indexed else f"floats [n, {sizes}]"
    wanted = f"The {role}'s network must map {given} to [n, {width or 1}]"
    try:
        with torch.no_grad():
            outputs = network.body(network.inputs(x.to(network.scaler.mean.device), 0))
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{wanted}, but it failed: {error}") from error
    found = getattr(outputs, "shape", ())
    if tuple(found[:1]) != (2,) or (width and tuple(found) != (2, width)):
        raise ValueError(f"{wanted}, but for n = 2 it gave {list(found)}.")

"""One frozen network per time step."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dynpg_torch.policies.part import Part
from dynpg_torch.runtime.memory import require_memory


def frozen_copy(network: nn.Module) -> nn.Module:
    """A copy that takes no gradients and has dropout and batch statistics switched off."""
    copied = copy.deepcopy(network).requires_grad_(False).eval()
    copied.zero_grad()
    return copied


class Stack(Part):
    """Networks in the order they were trained: `networks[0]` acts at the last time step.

    Steps that have no network yet use the newest one, so a run cut short still acts.

    Args:
        networks: At least one. Until the first `push` it only holds the place.
        steps: The horizon, or None for a stack that is as long as what it holds.
    """

    filled: Tensor

    def __init__(self, networks: Iterable[nn.Module], steps: int | None = None) -> None:
        super().__init__()
        self.networks, self.steps = nn.ModuleList(networks), steps
        self.register_buffer("filled", torch.tensor(0))
        self._require(self.horizon)

    @property
    def horizon(self) -> int:
        """The number of time steps."""
        return self.steps or len(self.networks)

    def at(self, t: int) -> nn.Module:
        """The network that acts at time `t`."""
        return self.networks[min(self.horizon - 1 - t, len(self.networks) - 1)]

    def push(self, network: nn.Module) -> None:
        """Freeze a copy of `network` as the step before all those stored."""
        if self.filled:
            self._require(len(self.networks) + 1)
            self.networks.append(frozen_copy(network))
        else:
            self.networks[0] = frozen_copy(network)
        self.filled += 1

    def _require(self, steps: int) -> None:
        require_memory(
            steps * sum(p.nbytes for p in self.networks[0].parameters()),
            f"A stack of {steps:,} networks",
            "Use a smaller network or a shorter horizon, or DynAC with a discount alone",
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        inner = f"{prefix}networks."
        saved = {key[len(inner) :].split(".")[0] for key in state_dict if key.startswith(inner)}
        del self.networks[max(len(saved), 1) :]
        while len(self.networks) < len(saved):
            self.networks.append(copy.deepcopy(self.networks[0]))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, x: Tensor, t: Tensor | int) -> Tensor:
        """Outputs [n, k] for packed observations, at one time step or at steps [n]."""
        if isinstance(t, int) or not len(t):
            return self.at(t if isinstance(t, int) else 0)(x)
        order = t.argsort(stable=True)
        steps, counts = t[order].unique_consecutive(return_counts=True)
        groups = zip(steps.tolist(), x[order].split(counts.tolist()), strict=True)
        return torch.cat([self.at(step)(rows) for step, rows in groups])[order.argsort()]

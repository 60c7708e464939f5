"""Tabular softmax policies, as embeddings whose row `t * states + s` is state `s` at time `t`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dynpg_torch.policies.part import Part
from dynpg_torch.runtime.memory import require_memory

# exp of this is exactly 0. It is finite so that masking the best action leaves a choice.
NEVER = -1e4


class _Rows(nn.Embedding):
    def __init__(self, states: int, steps: int, width: int, dtype: torch.dtype) -> None:
        _require_table(steps, states, width, dtype)
        weight = torch.zeros(steps * states, width, dtype=dtype)
        super().__init__(steps * states, width, _weight=weight, _freeze=True)
        self.states = states

    def _apply(self, fn: Any, recurse: bool = True) -> "_Rows":
        # Exact work stays float64 under any precision, so only the device is followed.
        device = fn(self.weight.new_empty(0)).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)


def _require_table(steps: int, states: int, width: int, dtype: torch.dtype) -> None:
    require_memory(
        steps * states * width * dtype.itemsize,
        f"A policy table for {steps:,} time steps and {states:,} states",
        "Shorten the horizon, or give a discount alone and use DynAC, which stores one table",
    )


class Table(Part, _Rows):
    """Trainable float64 logits, uniform at first. With a `horizon`, a table per time step."""

    def __init__(self, states: int, actions: int, horizon: int | None = None) -> None:
        super().__init__(states, horizon or 1, actions, torch.float64)
        self.actions, self.horizon = actions, horizon
        self.weight.requires_grad_()

    @property
    def logits(self) -> Tensor:
        """A view of the weights outside autograd: [S, A], or [H, S, A] with a horizon."""
        weight = self.weight.detach()
        return weight if self.horizon is None else weight.view(-1, self.states, self.actions)

    def forward(self, x: Tensor, t: Any = None) -> Tensor:
        """Logits [n, A] for states [n]."""
        return super().forward(x if self.horizon is None else x + t * self.states)


class TableStack(Part, _Rows):
    """Frozen tables, one per time step, filled from the last step to the first.

    Args:
        states: The number of states.
        actions: The number of actions.
        horizon: The number of time steps. Steps not yet filled are uniform, or take their first
            legal action if `greedy`.
        greedy: Store one action a state in place of A logits: a byte where there were 8A.
        growing: `push` adds time steps in front, as discounted DynPG does.
    """

    filled: Tensor

    def __init__(
        self, states: int, actions: int, horizon: int, greedy: bool = False, growing: bool = False
    ) -> None:
        index = torch.uint8 if actions <= 256 else torch.int32
        super().__init__(states, horizon, *((1, index) if greedy else (actions, torch.float64)))
        self.actions, self.greedy, self.growing = actions, greedy, growing
        self.register_buffer("filled", torch.tensor(0))
        self._room = self.weight.detach()

    @property
    def horizon(self) -> int:
        """The number of time steps."""
        return self.weight.shape[0] // self.states

    @property
    def tables(self) -> np.ndarray:
        """A view of the weights: logits [H, S, A], or actions [H, S, 1] if `greedy`."""
        return self.weight.detach().cpu().numpy().reshape(-1, self.states, self.embedding_dim)

    def push(self, tables: np.ndarray) -> None:
        """Freeze logits [k, S, A] or actions [k, S], given in the order they were trained."""
        filled = int(self.filled) + len(tables)
        if self.growing:
            self._resize(filled)
        first = self.horizon - filled
        # After a torch copy its threads would spin, and take a core from the next backup.
        rows = tables[::-1].reshape(len(tables) * self.states, -1)
        self.weight.detach().numpy()[first * self.states :][: len(rows)] = rows
        self.filled.fill_(filled)

    def _resize(self, steps: int) -> None:
        rows, old = steps * self.states, self.weight.detach()
        shared = self._room.untyped_storage().data_ptr() == old.untyped_storage().data_ptr()
        if rows > len(self._room) or not shared:
            # Spare room in front keeps the cost of growing linear in the number of steps.
            _require_table(steps + steps // 2, self.states, self.embedding_dim, old.dtype)
            self._room = old.new_zeros(max(rows + rows // 2, len(old)), self.embedding_dim)
            self._room[len(self._room) - len(old) :] = old
        self.weight = nn.Parameter(self._room[len(self._room) - rows :], requires_grad=False)
        self.num_embeddings = rows

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self.growing and f"{prefix}weight" in state_dict:
            self._resize(len(state_dict[f"{prefix}weight"]) // self.states)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, x: Tensor, t: Any = None) -> Tensor:
        """Logits [n, A] for states [n], at one time step or at steps [n]."""
        rows = super().forward(x + t * self.states)
        if not self.greedy:
            return rows
        return (rows != torch.arange(self.actions, device=rows.device)).double() * NEVER

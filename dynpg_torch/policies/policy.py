"""The policy that users hold: observations in, actions out."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from dynpg_torch.policies.actions import Actions, DiscreteActions
from dynpg_torch.policies.observations import Observations, as_tensor
from dynpg_torch.policies.part import Part


class Policy(Part):
    """A policy for one problem's spaces, as a plain `nn.Module`.

    Args:
        observations: The encoder of the observation space.
        network: Maps packed observations and `t` to the head's outputs. Its `horizon` is None
            if it does not depend on time.
        actions: The action head.
        legal: For a tabular problem, its action mask: bool [S, A], or [H, S, A].
    """

    legal: Tensor | None

    def __init__(
        self,
        observations: Observations,
        network: nn.Module,
        actions: Actions,
        legal: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.observations, self.network, self.actions = observations, network, actions
        self.register_buffer("legal", legal)

    @property
    def horizon(self) -> int | None:
        """The number of time steps, or None for a stationary policy."""
        horizon = getattr(self.network, "horizon", None)
        if horizon is None and self.legal is not None and self.legal.dim() == 3:
            return len(self.legal)
        return horizon

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        first = next(self.network.parameters(), None)
        return (next(self.network.buffers()) if first is None else first).device

    def outputs(self, x: Tensor, t: Any = None, mask: Tensor | None = None) -> Tensor:
        """The head's outputs [n, k] for packed observations, with -inf for illegal actions.

        This is the learners' entry: it checks nothing. `t` is an int or [n]; `mask` is [n, A].
        """
        outputs = self.network(x, t)
        if self.legal is not None:
            legal = self.legal[x] if self.legal.dim() == 2 else self.legal[t, x]
            mask = legal if mask is None else mask & legal
        return outputs if mask is None else outputs.masked_fill(~mask, -math.inf)

    def forward(self, obs: Any, t: Any = None, mask: Any = None) -> Distribution:
        """The distribution of actions, with the arguments of `act`."""
        outputs, single = self._checked_outputs(obs, t, mask)
        return self.actions.distribution(outputs[0] if single else outputs)

    @torch.no_grad()
    def act(
        self,
        obs: Any,
        t: Any = None,
        mask: Any = None,
        deterministic: bool = True,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Choose actions in the problem's own space.

        Args:
            obs: One observation or a batch, as tensors or arrays.
            t: The time step, from 0: an int, or one per row. A stationary policy ignores it.
            mask: Legal actions, [A] or [n, A].
            deterministic: Take the likeliest action; otherwise sample.
            generator: The CPU generator to sample with; torch's global one by default.

        Returns:
            A tensor if `obs` is one. Otherwise NumPy values, as `env.step` takes them.
        """
        outputs, single = self._checked_outputs(obs, t, mask)
        head = self.actions
        raw = head.greedy(outputs) if deterministic else head.sample(outputs, generator)
        actions = head.to_space(raw)
        if isinstance(obs, Tensor):
            return (actions[0] if single else actions).to(obs.device)
        return actions.cpu().numpy()[0] if single else actions.cpu().numpy()

    def _checked_outputs(self, obs: Any, t: Any, mask: Any) -> tuple[Tensor, bool]:
        x, single = self.observations.pack(obs)
        if x.is_floating_point() and not bool(x.isfinite().all()):
            raise ValueError("An observation holds NaN or infinity.")
        x = x.to(self.device)
        if mask is None:
            return self.outputs(x, self._checked_time(t, x)), single
        if not isinstance(self.actions, DiscreteActions):
            raise ValueError("A mask applies to discrete actions only; leave it out.")
        mask = as_tensor(mask).to(x.device, torch.bool)
        if mask.shape not in ((self.actions.n,), (len(x), self.actions.n)):
            raise ValueError(
                f"The mask has shape {list(mask.shape)}; give [{self.actions.n}] or "
                f"[{len(x)}, {self.actions.n}]."
            )
        outputs = self.outputs(x, self._checked_time(t, x), mask)
        if bool((outputs == -math.inf).all(-1).any()):
            raise ValueError("The mask leaves an observation with no legal action.")
        return outputs, single

    def _checked_time(self, t: Any, x: Tensor) -> Tensor | int | None:
        horizon = self.horizon
        if horizon is None:
            return None
        if t is None:
            raise ValueError(f"This policy depends on time: pass t, from 0 to {horizon - 1}.")
        if not isinstance(t, int):
            t = as_tensor(t)
            if t.shape not in ((), (1,), (len(x),)) or bool((t != t.long()).any()):
                raise ValueError(f"t must be a whole number, or {len(x)} of them, one per row.")
            t = int(t) if t.numel() == 1 else t.to(x.device, torch.int64)
        outside = (t < 0) | (t >= horizon)
        if outside if isinstance(outside, bool) else outside.any():
            raise ValueError(f"t is outside this policy's horizon: use 0 to {horizon - 1}.")
        return t

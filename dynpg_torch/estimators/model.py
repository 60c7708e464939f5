"""A whole policy's exact Q, visits and error, from the model."""

from functools import cached_property

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import special

from dynpg_torch import exact
from dynpg_torch.policies import Policy, Table
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.updates.batch import Batch


@torch.no_grad()
def all_logits(mdp: TabularMDP, policy: Policy) -> torch.Tensor:
    """A policy's float64 logits [T, S, A] on the CPU, -inf for illegal actions.

    T is the horizon, or 1 without one.
    """
    if isinstance(policy.network, Table):
        logits = policy.network.logits.view(-1, mdp.states, mdp.actions)
        return logits if policy.legal is None else logits.masked_fill(~policy.legal, -np.inf)
    states = torch.arange(mdp.states, device=policy.device)
    logits = torch.stack([policy.outputs(states, t) for t in range(mdp.horizon or 1)])
    if logits.isnan().any() or not logits.amax(-1).isfinite().all():
        raise ValueError("The policy's network gave NaN or infinity. Check it, or lower lr.")
    return logits.cpu().double()


class Assessment:
    """Everything exact about one policy. Each array starts with an axis of T time steps.

    Args:
        mdp: The problem.
        probabilities: The policy [T, S, A].
        mu: The distribution [S] that it is trained from.
        entropy: The weight of the entropy bonus.

    Attributes:
        q: [T, S, A], -inf for illegal actions.
        values: [T, S].
    """

    def __init__(
        self, mdp: TabularMDP, probabilities: Array, mu: Array, entropy: float = 0.0
    ) -> None:
        self.mdp, self.probabilities, self.mu, self.entropy = mdp, probabilities, mu, entropy
        self.q, self.values = exact.regularised_values(mdp, probabilities, entropy)

    @cached_property
    def best(self) -> Array:
        """The values [T, S] after one optimal step."""
        return exact.soft_maximum(self.q, self.entropy)

    @cached_property
    def entropies(self) -> Array:
        """The policy's entropy [T, S]."""
        return special.entr(self.probabilities).sum(-1)

    @cached_property
    def regret(self) -> Array:
        """What the policy loses [T, S] against one optimal step."""
        shortfall = np.where(self.probabilities > 0, self.best[..., None] - self.q, 0)
        regret = np.einsum("tsa,tsa->ts", self.probabilities, shortfall)
        return (regret - self.entropy * self.entropies).clip(0) if self.entropy else regret

    @cached_property
    def bound(self) -> float:
        """A bound on the policy's loss in any state, which needs no knowledge of the optimum."""
        mdp = self.mdp
        if mdp.horizon is None:
            best, regret = self.best[0], self.regret[0]
            # Twice, as the values themselves carry the linear solve's residual.
            noise = 2 * np.abs(best - regret - self.values[0]).max()
            noise += exact.rounding(mdp.at(0).transitions.widest, best)
            return float(regret.max() + noise) / (1 - mdp.discount)
        widest = max(step.transitions.widest for step in mdp.dynamics)
        errors = self.regret.max(1) + exact.rounding(widest, self.best)
        return float(errors @ mdp.discount ** np.arange(mdp.horizon))

    @cached_property
    def visits(self) -> Array:
        """Discounted visits [T, S] from `mu`."""
        table = self.probabilities if self.mdp.horizon else self.probabilities[0]
        return exact.occupancy(self.mdp, table, self.mu).reshape(self.values.shape).clip(0)

    @property
    def gradient(self) -> Array:
        """The gradient [T, S, A] of the mu-averaged value in a table's logits."""
        p = self.probabilities
        weighted = p * (np.where(p > 0, self.q, 0) - self.values[..., None])
        return self.visits[..., None] * (weighted + self.entropy * special.entr(p))

    def batch(self, weights: Array, device: torch.device) -> Batch:
        """Every state at every time step, with `weights` [T, S]."""
        rows, states = torch.arange(self.values.size, device=device), self.mdp.states
        q = torch.from_numpy(self.q).flatten(0, 1).to(device)
        t = rows // states if self.mdp.horizon else None
        return Batch(rows % states, q, t, torch.tensor(weights.ravel(), device=device))

"""What an estimator hands to an update."""

import math
from dataclasses import dataclass

from torch import Tensor

from dynpg_torch.policies import Policy


@dataclass(frozen=True)
class Batch:
    """Weighted states with their Q. Exact estimators list every state; sampled ones list visits.

    Attributes:
        x: Packed observations [n, ...].
        q: [n, A] for all actions, -inf where illegal; or [n] for the action taken.
        t: The time step, or one per row [n], if the policy needs it.
        weights: [n]; None weighs each row 1/n.
        actions: The raw actions taken, if `q` is [n].
        mask: Legal actions [n, A], if `q` is [n].
    """

    x: Tensor
    q: Tensor
    t: Tensor | int | None = None
    weights: Tensor | None = None
    actions: Tensor | None = None
    mask: Tensor | None = None

    def outputs(self, policy: Policy) -> Tensor:
        """The policy's outputs [n, k] on these rows, with -inf for illegal actions."""
        mask = self.q > -math.inf if self.actions is None else self.mask
        return policy.outputs(self.x, self.t, mask)

    def total(self, rows: Tensor) -> Tensor:
        """The weighted sum of one number a row [n]."""
        return rows.mean() if self.weights is None else (self.weights * rows).sum()


def objective(policy: Policy, batch: Batch, entropy: float = 0.0) -> Tensor:
    """A scalar whose gradient is the policy gradient, with an entropy bonus of that weight."""
    outputs = batch.outputs(policy)
    if batch.actions is None:
        rows = (outputs.softmax(-1) * batch.q.masked_fill(batch.q == -math.inf, 0)).sum(-1)
    else:
        rows = policy.actions.log_prob(outputs, batch.actions) * batch.q
    if entropy:
        rows = rows + entropy * policy.actions.entropy(outputs)
    return batch.total(rows)

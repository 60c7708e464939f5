"""The exact gradient-domination quantities of a softmax table."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch import exact, theory
from dynpg_torch.policies import Policy
from dynpg_torch.problems.tabular import TabularMDP


@dataclass(frozen=True)
class SoftmaxDomination:
    """Proven bounds of the form ``norm(gradient) >= constant * gap ** beta``.

    Attributes:
        beta: 1, or 1/2 with entropy regularisation.
        gap: The optimal value minus the policy's, averaged over mu.
        least_optimal_probability: Over the states, the least probability of a best action.
        constant: The non-uniform constant, which holds at this policy.
        radius: The local region is the policies whose gap is at most this.
        local_constant: A constant that holds throughout the local region.
    """

    beta: float
    gap: float
    least_optimal_probability: float
    constant: float
    radius: float
    local_constant: float

    @property
    def inside(self) -> bool:
        """Whether the policy is in the local region."""
        return self.gap <= self.radius


def softmax_domination(
    mdp: TabularMDP,
    policy: Policy | Array,
    t: int | None = None,
    *,
    entropy: float = 0.0,
    mu: Any = None,
    share: float = 0.5,
) -> SoftmaxDomination:
    """Compute the constants and the local region of Klein 2024, Lemma 6.22, 6.24 or 6.26.

    Without a horizon this is policy gradient's objective (6.22, or 6.24 with `entropy`). With
    one, it is DynPG's stage at time `t`, whose future is the policy's later steps (6.26). The
    lemmas assume unique best actions; with ties, the local constant is lowered to stay valid.

    Args:
        mdp: The problem.
        policy: A `Policy`, or probabilities [S, A] or [H, S, A].
        t: The time step, for a problem with a horizon.
        entropy: The weight of entropy regularisation, for a problem without one.
        mu: The training distribution [S], positive everywhere; uniform by default.
        share: Sets the region. In it, every state puts at least this much probability on best
            actions; with `entropy`, no probability is below this share of the optimum's least.
    """
    if not isinstance(mdp, TabularMDP):
        raise ValueError("This needs a TabularMDP. Otherwise, use estimate_gradient_domination.")
    if not 0 < share < 1:
        raise ValueError(f"share must lie strictly between 0 and 1, got {share}.")
    if t not in (range(mdp.horizon) if mdp.horizon else [None]) or (entropy and mdp.horizon):
        raise ValueError(
            "With a horizon H, give t from 0 to H - 1 and no entropy. Without one, leave out t."
        )
    weights = mdp.distribution(mu, "mu")
    if not weights.all():
        raise ValueError("mu must be positive in every state: the lemmas divide by it.")
    exact.policy_values(mdp, policy)  # refuses a policy that does not fit the problem
    shape = (mdp.horizon or 1, mdp.states, mdp.actions)
    if isinstance(policy, Policy):
        tables = np.stack([exact.policy_table(mdp, policy, step) for step in range(shape[0])])
    else:
        tables = np.asarray(policy)
        tables = np.eye(mdp.actions)[tables] if tables.dtype.kind in "iu" else tables
        tables = np.broadcast_to(tables, shape).astype(np.float64)
    q, values = exact.regularised_values(mdp, tables, entropy)

    if entropy:
        return _regularised(mdp, tables[0], values[0], entropy, weights, share)
    best_q = exact.solve(mdp, 1e-14).q_values if t is None else q[t]
    table, best = tables[t or 0], best_q.max(1)
    is_best = best_q >= (best - theory.tie_tolerance(mdp, best))[:, None]
    chosen, ties = _likeliest(table, is_best), int(is_best.sum(1).max())
    # The bandit without the other best actions, and with a last column in case only one is left.
    untied = np.pad(np.where(is_best, -np.inf, best_q), ((0, 0), (0, 1)), constant_values=-np.inf)
    untied[np.arange(mdp.states), chosen] = best
    constant = theory.stage_domination(table, untied)
    radius, local = theory.stage_local_domination(untied, share, weights)
    if t is None:
        mismatch = theory.mismatch(mdp, weights, chosen)
        constant *= (1 - mdp.discount) / mismatch
        # Which tied action is likeliest varies over the region, and the mismatch with it.
        local *= (1 - mdp.discount) / (mismatch if ties == 1 else 1 / weights.min())
    gap = max(float(weights @ (best - values[t or 0])), 0.0)
    least = float(exact.expectation(chosen, table).min())
    return SoftmaxDomination(1.0, gap, least, constant, radius, float(local / ties))


def _likeliest(table: Array, allowed: Array) -> Array:
    return np.where(allowed, table, -1).argmax(1)


def _regularised(
    mdp: TabularMDP, table: Array, values: Array, entropy: float, mu: Array, share: float
) -> SoftmaxDomination:
    optimum = exact.solve_regularised(mdp, entropy)
    # The optimum's own least probability gives a wider region than the lemma's bound on it.
    rarest = exact.policy_table(mdp, optimum.policy)[optimum.q_values > -np.inf].min()
    constant, local = (
        math.sqrt(theory.entropy_domination(mdp, probabilities, entropy, mu))
        for probabilities in (table, np.full_like(table, share * rarest))
    )
    radius = float(2 * entropy * mu.min() * ((1 - share) * rarest) ** 2)
    gap = max(float(mu @ (optimum.values - values)), 0.0)
    least = float(exact.expectation(optimum.q_values.argmax(1), table).min())
    return SoftmaxDomination(0.5, gap, least, constant, radius, local)

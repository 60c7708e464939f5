"""Step sizes, counts and bounds of PG, SimPG and NPG with exact gradients.

`c` is the least probability that the run ever gives a best action. It is not known beforehand,
and is at most 1 / A from a uniform start. That is its default, so counts are the least possible.
"""

import math
from typing import Any

from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.theory.constants import mismatch
from dynpg_torch.theory.schedules import least_weight, require_criterion, reward_bound


def smoothness(mdp: TabularMDP, entropy: float = 0.0) -> float:
    """The Lipschitz constant of the softmax policy gradient (Lemmas 3.19(i) and 4.10).

    The entropy bonus adds the term of Mei et al. 2020, Lemma 14.
    """
    reach = mdp.horizon or 1 / (1 - mdp.discount)
    bonus = entropy * (4 + 8 * math.log(mdp.actions)) * reach**3
    return reward_bound(mdp) * (2 - 1 / mdp.actions) * reach**2 + bonus


def pg_step_size(mdp: TabularMDP, entropy: float = 0.0) -> float:
    """The step size of Theorem 3.21: 1 / smoothness."""
    require_criterion(mdp, "Theorem 3.21", finite=False)
    return 1 / smoothness(mdp, entropy)


def pg_bound(mdp: TabularMDP, steps: float, c: float | None = None, mu: Any = None) -> float:
    """Theorem 3.21's bound on the mu-averaged gap after `steps` steps."""
    least_weight(mdp, mu)
    spread = mismatch(mdp, mu) / ((c or 1 / mdp.actions) * (1 - mdp.discount))
    return 16 * mdp.states * spread**2 / (pg_step_size(mdp) * steps)


def pg_steps(mdp: TabularMDP, epsilon: float, c: float | None = None, mu: Any = None) -> int:
    """The steps that bring `pg_bound` down to `epsilon`."""
    return math.ceil(pg_bound(mdp, 1, c, mu) / epsilon)


def simpg_step_size(mdp: TabularMDP) -> float:
    """The step size of Theorem 4.15: 1 / (5 H^2 R)."""
    return 1 / (5 * require_criterion(mdp, "Theorem 4.15", finite=True) ** 2 * reward_bound(mdp))


def simpg_steps(mdp: TabularMDP, epsilon: float, c: float | None = None, mu: Any = None) -> int:
    """The count that Theorem 4.15 prints. It rests on Remark 4.13, so it promises nothing."""
    horizon = require_criterion(mdp, "Theorem 4.15", finite=True)
    least_weight(mdp, mu)
    spread = mismatch(mdp, mu) / (c or 1 / mdp.actions)
    return math.ceil(10 * horizon**5 * reward_bound(mdp) * mdp.states * spread**2 / epsilon)


def npg_step_size(mdp: TabularMDP) -> float:
    """NPG's step in `logits += step * advantage`: that of Theorem 5.27 as the horizon grows."""
    require_criterion(mdp, "NPG's step size", finite=False)
    return (1 - mdp.discount) * math.log(max(mdp.actions, 2)) / reward_bound(mdp)


def npg_bound(mdp: TabularMDP, steps: float) -> float:
    """A bound on NPG's gap in every state, from a uniform start (section 5.4.4)."""
    require_criterion(mdp, "NPG's bound", finite=False)
    return 3 * reward_bound(mdp) / ((1 - mdp.discount) ** 2 * steps)


def npg_steps(mdp: TabularMDP, epsilon: float) -> int:
    """The steps that bring `npg_bound` down to `epsilon`."""
    return math.ceil(npg_bound(mdp, 1) / epsilon)

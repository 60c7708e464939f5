"""Dynamic programming on a `TabularMDP`, in float64 NumPy arrays.

A policy here is a *table*: action probabilities [S, A] or action indices [S].
"""

from dynpg_torch.exact.bellman import back_up, expectation, greedy_bound, q_values, rounding
from dynpg_torch.exact.policies import occupancy, policy_table, policy_values
from dynpg_torch.exact.regularised import regularised_values, soft_maximum, solve_regularised
from dynpg_torch.exact.solver import Solution, backward_induction, solve

__all__ = [
    "Solution",
    "back_up",
    "backward_induction",
    "expectation",
    "greedy_bound",
    "occupancy",
    "policy_table",
    "policy_values",
    "q_values",
    "regularised_values",
    "rounding",
    "soft_maximum",
    "solve",
    "solve_regularised",
]

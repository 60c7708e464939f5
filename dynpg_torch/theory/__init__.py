"""The theorems as code: step sizes, step counts, horizons and bounds."""

from dynpg_torch.theory.constants import (
    action_gap,
    effective_horizon,
    mismatch,
    tie_tolerance,
    uniform_optimal_policy,
)
from dynpg_torch.theory.decomposition import (
    ErrorTerms,
    error_decomposition,
    error_terms,
    residual_bound,
)
from dynpg_torch.theory.domination import (
    entropy_domination,
    entropy_radius,
    pg_domination,
    pg_local_domination,
    simpg_domination,
    stage_domination,
    stage_local_domination,
)
from dynpg_torch.theory.hpmd import (
    hpmd_bound,
    hpmd_local_rate,
    hpmd_steps,
    sampled_hpmd_bound,
    sampled_hpmd_rollouts,
    sampled_hpmd_steps,
)
from dynpg_torch.theory.one_stage import (
    npg_bound,
    npg_step_size,
    npg_steps,
    pg_bound,
    pg_step_size,
    pg_steps,
    simpg_step_size,
    simpg_steps,
    smoothness,
)
from dynpg_torch.theory.sampled import (
    SampledSchedule,
    sampled_dynpg_schedule,
    sampled_simpg_schedule,
)
from dynpg_torch.theory.schedules import Schedule, dynpg_schedule, reward_bound

__all__ = [
    "ErrorTerms",
    "SampledSchedule",
    "Schedule",
    "action_gap",
    "dynpg_schedule",
    "effective_horizon",
    "entropy_domination",
    "entropy_radius",
    "error_decomposition",
    "error_terms",
    "hpmd_bound",
    "hpmd_local_rate",
    "hpmd_steps",
    "mismatch",
    "npg_bound",
    "npg_step_size",
    "npg_steps",
    "pg_bound",
    "pg_domination",
    "pg_local_domination",
    "pg_step_size",
    "pg_steps",
    "residual_bound",
    "reward_bound",
    "sampled_dynpg_schedule",
    "sampled_hpmd_bound",
    "sampled_hpmd_rollouts",
    "sampled_hpmd_steps",
    "sampled_simpg_schedule",
    "simpg_domination",
    "simpg_step_size",
    "simpg_steps",
    "smoothness",
    "stage_domination",
    "stage_local_domination",
    "tie_tolerance",
    "uniform_optimal_policy",
]

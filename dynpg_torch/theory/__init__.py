"""The theorems as code: step sizes, step counts, horizons and bounds."""

from dynpg_torch.theory.schedules import Schedule, dynpg_schedule, reward_bound

__all__ = ["Schedule", "dynpg_schedule", "reward_bound"]

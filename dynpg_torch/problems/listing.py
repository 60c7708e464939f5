"""A model as columns with one row per outcome, as files hold it, with or without time."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.dynamics import Dynamics
from dynpg_torch.problems.models import Outcomes
from dynpg_torch.runtime.memory import require_memory

# The fields of `Outcomes` by name, and "time", counted from 0, if the model varies with it.
Table = dict[str, Array]


def require_steps(steps: int, moves: int) -> None:
    """Refuse a model of so many time steps and moves, if it is past the memory limit."""
    require_memory(40 * steps * moves, f"A model of {steps:,} time steps", "Shorten the horizon")


def split_by_time(table: Table, horizon: int | None) -> tuple[list[Outcomes], int | None]:
    """The outcomes of each time step, or of all at once, and the horizon that goes with them."""
    columns = {name: column for name, column in table.items() if name != "time"}
    if "time" not in table:
        return [Outcomes(**columns)], horizon
    order = np.argsort(table["time"], kind="stable")
    times, starts = np.unique(table["time"][order], return_index=True)
    if not np.array_equal(times, np.arange(len(times))):
        raise ValueError("The column time must count from 0 without gaps.")
    if horizon not in (None, len(times)):
        raise ValueError(f"The file has {len(times)} time steps, but horizon is {horizon}.")
    steps = np.split(order, starts[1:])
    return [Outcomes(**{k: x[rows] for k, x in columns.items()}) for rows in steps], len(times)


def list_outcomes(dynamics: Sequence[Dynamics]) -> Table:
    """The outcomes of every legal move of a model."""
    tables = []
    for t, step in enumerate(dynamics):
        listed = step.transitions.listed
        rows = np.repeat(np.arange(step.rewards.size), np.diff(listed.starts))
        means = step.rewards.ravel()[rows]
        state, action = np.divmod(rows, step.rewards.shape[1])
        table = {
            "state": state.astype(np.int32),
            "action": action.astype(np.int32),
            "next_state": listed.successors,
            "probability": listed.probabilities,
            "reward": means if step.payouts is None else step.payouts,
            "terminated": rows < 0 if listed.terminated is None else listed.terminated,
        }
        if len(dynamics) > 1:
            table["time"] = np.full(len(rows), t, np.int32)
        tables.append({name: column[means > -np.inf] for name, column in table.items()})
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

"""A model from a CSV table with one row per outcome of a move."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from dynpg_torch.problems.assembly import SUM_TOLERANCE, Names
from dynpg_torch.problems.labels import Labels
from dynpg_torch.problems.listing import Table, require_steps
from dynpg_torch.problems.sheet import Sheet, tidy

_ALIASES = {
    "state": "idstatefrom state_from from_state current_state state from source s",
    "action": "action idaction action_id decision a",
    "next_state": "idstateto state_to to_state next_state new_state state_next successor to next "
    "target s_next next_s s' s2",
    "probability": "probability probabilities transition_probability prob proba p",
    "reward": "reward rewards payoff r",
    "cost": "cost costs",
    "terminated": "terminated terminal done",
    "time": "time time_step t period stage",
    "model": "model idmodel idoutcome",
}
HEADINGS = {role: names.split() for role, names in _ALIASES.items()}
_KEYS = ("time", "state", "action", "next_state")


def read_csv(
    path: str | os.PathLike[str],
    *,
    rewards: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    model: Any = None,
    normalize: bool = False,
    terminal_states: Sequence[Any] = (),
    state_names: Sequence[Any] | None = None,
    action_names: Sequence[Any] | None = None,
    **options: Any,
) -> tuple[Table, dict[str, Any]]:
    """The outcomes in a file, and `TabularMDP`'s other arguments. See `TabularMDP.from_csv`."""
    if unknown := set(columns or ()) - set(HEADINGS):
        raise ValueError(f"columns has the key {min(unknown)!r}; its keys are {list(HEADINGS)}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is {decimal!r}; use "." or ",".')

    def read(file: str | os.PathLike[str], required: list[str]) -> Sheet:
        numeric = [] if decimal == "," else ["probability", "reward", "cost"]
        return Sheet(file, HEADINGS, required, numeric, columns or {}, encoding)

    sheet = read(path, ["state", "action", "next_state", "probability"])
    _choose_model(sheet, model)
    for role in ("state", "action", "next_state"):
        sheet.require_filled(role)
    mark = decimal or sheet.decimal_mark(["probability"], ["reward", "cost"])
    states = Labels(sheet, ["state", "next_state"], mark, state_names)
    actions = Labels(sheet, ["action"], mark, action_names)
    labels = {"state": states, "action": actions, "next_state": states}
    if "time" in sheet.columns and len(sheet.columns["time"].texts) > 1:
        labels["time"] = _times(sheet, mark)
    table = {role: names.indices(sheet, role) for role, names in labels.items()}
    if state_names is None:
        _check_spelling(sheet, table, states)
    names = Names(states.names, actions.names)
    if "time" in labels:
        require_steps(len(labels["time"].names), len(names.states) * len(names.actions))
    table["probability"] = _probabilities(sheet, table, mark, names, normalize)
    if rewards is None:
        table["reward"] = _rewards(sheet, mark)
    elif _paying(sheet):
        raise ValueError(f"{path} has its own column for {_paying(sheet)[0]}: leave out `rewards`.")
    else:
        other = read(rewards, ["state"])
        if "model" in other.columns:
            _choose_model(other, model)
        table["reward"] = _joined_rewards(sheet, table, other, labels, decimal)
    if "terminated" in sheet.columns:
        table["terminated"] = sheet.flags("terminated")

    starts = table["state"][table["time"] == 0] if "time" in table else table["state"]
    listed = np.bincount(starts, minlength=len(states.names)) > 0
    if options.get("initial") is None and not listed.all():
        options["initial"] = listed / listed.sum()
    table = _with_endings(sheet, table, states, terminal_states)
    return table, {"state_names": states.names, "action_names": actions.names, **options}


def _choose_model(sheet: Sheet, model: Any) -> None:
    if "model" not in sheet.columns:
        if model is not None:
            raise ValueError(f"{sheet.path} has no column for the model: leave out `model`.")
        return
    if len(sheet.columns["model"].texts) > 1:
        sheet.require_filled("model")
    column = sheet.columns["model"]
    names = np.array([tidy(text) for text in column.texts], object)
    found = sorted(set(names))
    listing = ", ".join(found[:8]) + (", ..." if len(found) > 8 else "")
    if model is None and len(found) > 1:
        raise ValueError(
            f"{sheet.path} holds {len(found)} models: its column {column.heading} has the values "
            f"{listing}. Choose one, such as model={found[0]!r}, or ignore the column with "
            'columns={"model": None}.'
        )
    if model is not None:
        if str(model) not in found:
            raise ValueError(f"{sheet.path} has no model {model!r}, only {listing}.")
        sheet.keep((names == str(model))[column.codes])


def _times(sheet: Sheet, decimal: str) -> Labels:
    sheet.require_filled("time")
    times = Labels(sheet, ["time"], decimal, None)
    if not isinstance(times.names, range) or not np.bincount(times.indices(sheet, "time")).all():
        raise ValueError(
            f"{sheet.path}: the column {sheet.columns['time'].heading} must count time steps in "
            'whole numbers without gaps. If it means something else, pass columns={"time": None}.'
        )
    return times


def _check_spelling(sheet: Sheet, table: Table, states: Labels) -> None:
    """Refuse "Worn" beside "worn", unless each is both left and entered, as "AA" and "Aa" are."""
    size = len(states.names)
    counts = {role: np.bincount(table[role], minlength=size) for role in ("state", "next_state")}
    for pair in states.lookalikes():
        odd, usual = sorted(pair, key=lambda i: min(count[i] for count in counts.values()))
        if not all(count[odd] for count in counts.values()):
            role = "state" if counts["state"][odd] else "next_state"
            raise sheet.error(
                role,
                table[role] == odd,
                f"is nearly the state {states.names[usual]!r}. Spell them alike, or list both in "
                "state_names",
            )


def _probabilities(sheet: Sheet, table: Table, mark: str, names: Names, normalize: bool) -> Array:
    given = sheet.numbers("probability", mark)
    if (bad := (given < 0) | (given == np.inf)).any():
        first = bad.argmax()
        move = names.move(table["state"][first] * len(names.actions) + table["action"][first])
        raise sheet.error("probability", bad, f"is not a probability ({move})")
    moves = table["state"] * len(names.actions) + table["action"]
    groups = pd.factorize(moves + (moves.max() + 1) * table.get("time", 0))[0]
    sums = np.bincount(groups, given)[groups]
    if normalize:
        return given / np.where(sums > 0, sums, 1)
    # Moves that sum to 0 are left to the model, which accepts them if their reward is -inf.
    unit = 100 if np.median(sums[sums > 0] if sums.any() else sums) > 50 else 1
    if (bad := (abs(sums / unit - 1) > SUM_TOLERANCE) & (sums > 0)).any():
        first = bad.argmax()
        rows = sheet.rows[groups == groups[first]]
        listing = ", ".join(map(str, rows[:8])) + (", ..." if len(rows) > 8 else "")
        raise ValueError(
            f"{sheet.path}: the probabilities of {names.move(moves[first])} sum to "
            f"{sums[first]:.8g}, not {unit} (row {listing}). Look for a missing or repeated row; "
            "if they are rounded, or are counts, pass normalize=True."
        )
    return given / unit


def _paying(sheet: Sheet) -> list[str]:
    return [role for role in ("reward", "cost") if role in sheet.columns]


def _rewards(sheet: Sheet, mark: str) -> Array:
    roles = _paying(sheet)
    if not roles:
        raise ValueError(
            f"{sheet.path} has no column for reward or cost. Add one, say what it is called with "
            'columns={"reward": "your heading"}, or give a second file: rewards="rewards.csv".'
        )
    if len(roles) > 1:
        raise ValueError(
            f"{sheet.path} has columns for both reward and cost. Merge them, or leave one out: "
            'columns={"cost": None}.'
        )
    values = sheet.numbers(roles[0], mark)
    values = values if roles == ["reward"] else 0 - values
    if (values == np.inf).any():
        raise sheet.error(roles[0], values == np.inf, "would make the value infinite")
    return values


def _joined_rewards(
    sheet: Sheet, table: Table, other: Sheet, labels: dict[str, Labels], decimal: str | None
) -> Array:
    """Each outcome's reward, looked up in a second file by whichever key columns that has."""
    if "time" in other.columns and "time" not in labels:
        raise ValueError(f"{other.path} has a column for time, so {sheet.path} needs one too.")
    roles = [role for role in _KEYS if role in other.columns]
    keys = pd.MultiIndex.from_arrays([labels[role].indices(other, role) for role in roles])
    if keys.has_duplicates:
        raise other.error(roles[-1], keys.duplicated(), f"repeats a row's {', '.join(roles)}")
    found = keys.get_indexer(pd.MultiIndex.from_arrays([table[role] for role in roles]))
    if (missing := (found < 0) & (table["probability"] > 0)).any():
        first = missing.argmax()
        key = ", ".join(f"{role} {labels[role].names[table[role][first]]!r}" for role in roles)
        raise ValueError(f"{other.path} has no row for {key}. Add one, even if it pays 0.")
    values = _rewards(other, decimal or other.decimal_mark([], ["reward", "cost"]))
    return np.where(found < 0, -np.inf if "next_state" not in roles else 0, values[found])


def _with_endings(sheet: Sheet, table: Table, states: Labels, terminal: Sequence[Any]) -> Table:
    """Add a row that stays put and pays 0 for each state that rightly has no rows."""
    steps = int(table["time"].max()) + 1 if "time" in table else 1
    time = table.get("time", np.zeros_like(table["state"]))
    idle = np.ones((steps, len(states.names)), bool)
    idle[time, table["state"]] = False
    terminal = [terminal] if isinstance(terminal, str | int) else terminal
    ends = [states.find(name) for name in terminal]
    if -1 in ends:
        raise ValueError(f"The terminal state {terminal[ends.index(-1)]!r} is not in {sheet.path}.")
    ending = np.isin(table["next_state"], ends) | table.get("terminated", False)
    if ending.any():
        table = table | {"terminated": ending}
    going = ~ending & (table["probability"] > 0) & (table["reward"] > -np.inf)
    if "time" in table:
        going &= time + 1 < steps
    if (stuck := going & idle[np.minimum(time + 1, steps - 1), table["next_state"]]).any():
        when = " at the next time step" if "time" in table else ""
        raise sheet.error(
            "next_state",
            stuck,
            f"is a state with no rows of its own{when}, so every action is illegal there. Check "
            "its spelling; if the episode ends there, list it in terminal_states",
        )
    step, where = np.nonzero(idle)
    stay = {"time": step, "state": where, "next_state": where, "probability": np.ones(len(where))}
    return {
        role: np.concatenate([column, stay.get(role, np.zeros(len(where), column.dtype))])
        for role, column in table.items()
    }

"""A tabular problem's policy as a CSV table, in the user's own names."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from dynpg_torch.exact.policies import tables_over_time
from dynpg_torch.policies.policy import Policy
from dynpg_torch.policies.saving import check_policy
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.files import replacing

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?", re.ASCII)
# What a spreadsheet would run as a formula, or turn into a number, a date or a time.
_CONVERTED = re.compile(r"\s*[=+\-@＝＋－＠].*|[\t\r].*|[\d\s.,/:%-]+([eE][+-]?\d+)?", re.DOTALL)


def policy_to_csv(
    policy: Policy, mdp: TabularMDP, path: str | os.PathLike[str], deterministic: bool = True
) -> None:
    """Write the action of every state, with the columns `state` and `action`.

    A policy that depends on time gets a first column `t`. A name that a spreadsheet would run
    or convert, such as "=A1" or "1-2", gets an apostrophe in front.

    Args:
        policy: A policy for `mdp`, tabular or neural.
        mdp: The problem, for its names and legal actions.
        path: The file. A failed write leaves the previous one whole.
        deterministic: Write the likeliest action. Otherwise write every action that can be
            taken, with a column `probability`.
    """
    check_policy(policy)
    if not isinstance(mdp, TabularMDP):
        raise ValueError(f"A policy table needs a TabularMDP, not {type(mdp).__name__}.")
    table = tables_over_time(mdp, policy, deterministic)
    states, actions = _cells(mdp.state_names), _cells(mdp.action_names)
    steps = mdp.horizon if policy.horizon or len(mdp.dynamics) > 1 else None
    header = ["t"] * bool(steps) + ["state", "action"] + ["probability"] * (not deterministic)
    # Excel needs a byte-order mark to read accents; without accents it would only be in the way.
    encoding = "utf-8" if all(cell.isascii() for cell in (*states, *actions)) else "utf-8-sig"
    with replacing(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
        file.write(",".join(header) + "\n")
        for t in range(steps or 1):
            chosen, first = table(t), f"{t}," if steps else ""
            if deterministic:
                pairs = zip(states, chosen.tolist(), strict=True)
                rows = [f"{first}{state},{actions[a]}\n" for state, a in pairs]
            else:
                taken = zip(*np.nonzero(chosen), chosen[chosen > 0].tolist(), strict=True)
                rows = [f"{first}{states[s]},{actions[a]},{p}\n" for s, a, p in taken]
            file.write("".join(rows))


def _cells(names: Sequence[Any]) -> list[str]:
    """Names as CSV cells. Each is quoted once here, not once for every time step."""
    return [str(name) if isinstance(name, Real) else _text(str(name)) for name in names]


def _text(name: str) -> str:
    if _PLAIN_NUMBER.fullmatch(name):
        return name
    # A spreadsheet set to split at semicolons or tabs would start a new cell there.
    name = re.sub(r"([;\t\r\n][ \"]*)(?=[=+\-@])", r"\1'", name)
    name = f"'{name}" if _CONVERTED.fullmatch(name) else name
    return '"' + name.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', name) else name

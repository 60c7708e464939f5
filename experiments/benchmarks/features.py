"""Each feature at a small size, the usual size and ten times that, to catch bad growth."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmarks.tabular import DISCOUNT, arrays

SIZES = (100, 10_000, 100_000)


def _seconds(job: Callable[[], Any]) -> float:
    """The mean time of as many calls as fit in a tenth of a second, or of one."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < 0.1:
        job()
        calls += 1
    return (time.perf_counter() - start) / calls


def _command(*words: Any) -> None:
    command = [sys.executable, "-m", "dynpg_torch", *map(str, words)]
    subprocess.run(command, check=True, capture_output=True)


def _jobs(states: int, folder: Path) -> dict[str, Callable[[], Any]]:
    """Jobs on a Garnet with 10 actions and 10 successors, or on a network of `10 * states`."""
    import pandas as pd
    import torch

    import dynpg_torch as dp
    from experiments.training import fit

    matrix, rewards = arrays("garnet", states)
    mdp, finite = (dp.TabularMDP(matrix, rewards, *given) for given in ((None, DISCOUNT), (20,)))
    policy = dp.solve(finite).policy
    table, arrays_file, saved = (folder / name for name in ("m.csv", "m.npz", "p.safetensors"))
    # A tenth of the states, as each has a hundred rows.
    small, pay = arrays("garnet", states // 10)
    listed = small.tocoo()
    columns = (*np.divmod(listed.row, 10), listed.col, listed.data, pay.ravel()[listed.row])
    names = ("state", "action", "next_state", "probability", "reward")
    pd.DataFrame(dict(zip(names, columns, strict=True))).to_csv(table, index=False)
    mdp.to_npz(arrays_file)
    weights = torch.linspace(0.5, 1, 10 * states, requires_grad=True)

    def sampled() -> None:
        fit(dp.DynPG(finite, gradient="sampled", max_env_steps=5_000 * states))

    return {
        "build and check a model": lambda: dp.TabularMDP(matrix, rewards, None, DISCOUNT),
        "read a CSV of 10 rows a state": lambda: dp.TabularMDP.from_csv(table, None, DISCOUNT),
        "solve": lambda: dp.solve(mdp),
        "DynPG, discounted": lambda: fit(dp.DynPG(mdp)),
        "DynPG, 20 steps": lambda: fit(dp.DynPG(finite)),
        "SimPG, 20 steps": lambda: fit(dp.SimPG(finite)),
        "HPMD": lambda: fit(dp.HPMD(mdp)),
        "sampled DynPG, 5,000 steps a state": sampled,
        "evaluate": lambda: dp.evaluate(finite, policy),
        "gradient domination, 10 weights a state": partial(
            dp.estimate_gradient_domination, lambda: weights.pow(4).sum(), [weights]
        ),
        "save_policy": lambda: dp.save_policy(policy, saved),
        "load_policy": lambda: dp.load_policy(saved),
        "policy.act on one observation": lambda: policy.act(3, 0),
        "dynpg --help": lambda: _command("--help"),
        "dynpg solve": lambda: _command("solve", arrays_file),
        "dynpg fit": lambda: _command("fit", arrays_file, "--out", tempfile.mkdtemp(dir=folder)),
    }


def timings(quick: bool) -> dict[str, dict[int, float]]:
    """Seconds by feature and number of states."""
    found: dict[str, dict[int, float]] = {}
    # The first round loads and compiles everything, and is dropped.
    for states in (300, *SIZES[: 1 if quick else None]):
        with tempfile.TemporaryDirectory() as folder:
            for name, job in _jobs(states, Path(folder)).items():
                found.setdefault(name, {})[states] = _seconds(job)
    for name, times in found.items():
        del times[300]
        print(f"{name}: " + ", ".join(f"{s:.3g} s at {n:,}" for n, s in times.items()), flush=True)
    return found

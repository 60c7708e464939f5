"""Each feature at a small size, the usual size and ten times that, to catch bad growth.

The size n is a Garnet's number of states, with 10 actions and 10 successors. Other jobs say in
their names what grows with it.
"""

import statistics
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
Jobs = dict[str, Callable[[], Any]]


def _seconds(job: Callable[[], Any]) -> float:
    """The median of as many calls as fit in a fifth of a second, and of three if they are short."""
    times: list[float] = []
    while sum(times) < (0.2 if len(times) >= 3 else 3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _command(*words: Any) -> None:
    command = [sys.executable, "-m", "dynpg_torch", *map(str, words)]
    subprocess.run(command, check=True, capture_output=True)


def _fit_command(folder: Path, *words: Any) -> None:
    _command("fit", *words, "--out", tempfile.mkdtemp(dir=folder))


def _write_csv(states: int, path: Path) -> None:
    import pandas as pd

    matrix, rewards = arrays("garnet", states)
    listed = matrix.tocoo()
    columns = (*np.divmod(listed.row, 10), listed.col, listed.data, rewards.ravel()[listed.row])
    names = ("state", "action", "next_state", "probability", "reward")
    pd.DataFrame(dict(zip(names, columns, strict=True))).to_csv(path, index=False)


def _tabular_jobs(n: int, folder: Path) -> Jobs:
    import dynpg_torch as dp
    from experiments.training import fit_as_usual as fit

    matrix, rewards = arrays("garnet", n)
    mdp, finite = (dp.TabularMDP(matrix, rewards, *given) for given in ((None, DISCOUNT), (20,)))
    policy, samples = dp.solve(finite).policy, 5_000 * n
    table, model, timed, saved = (folder / x for x in ("m.csv", "m.npz", "t.npz", "p.safetensors"))
    _write_csv(n // 10, table)
    mdp.to_npz(model)
    finite.to_npz(timed)

    return {
        "Python: build and check a model": partial(dp.TabularMDP, matrix, rewards, None, DISCOUNT),
        "Python: read a CSV of 10n rows": partial(dp.TabularMDP.from_csv, table, None, DISCOUNT),
        "Python: solve": partial(dp.solve, mdp),
        "Python: evaluate, 20 steps": partial(dp.evaluate, finite, policy),
        "Python: save 20 tables": partial(dp.save_policy, policy, saved),
        "Python: load 20 tables": partial(dp.load_policy, saved),
        "Python: act on one state": partial(policy.act, 3, 0),
        "Trainer: DynPG, discounted": lambda: fit(dp.DynPG(mdp)),
        "Trainer: DynPG, 20 steps": lambda: fit(dp.DynPG(finite)),
        "Trainer: SimPG, 20 steps": lambda: fit(dp.SimPG(finite)),
        "Trainer: HPMD": lambda: fit(dp.HPMD(mdp)),
        "Trainer: sampled DynPG, 5,000n samples": lambda: fit(
            dp.DynPG(finite, gradient="sampled", max_env_steps=samples)
        ),
        "Command: --help": partial(_command, "--help"),
        "Command: solve": partial(_command, "solve", model),
        "Command: solve a CSV of 10n rows": partial(_command, "solve", table, "--discount", 0.99),
        "Command: evaluate, 20 steps": partial(_command, "evaluate", saved, timed),
        "Command: export 20 tables": partial(_command, "export", saved, folder / "p.pt2"),
        "Command: DynPG, discounted": partial(_fit_command, folder, model),
        "Command: HPMD": partial(_fit_command, folder, model, "--algorithm", "HPMD"),
        "Command: sampled DynPG, 5,000n samples": partial(
            _fit_command, folder, timed, "--gradient", "sampled", "--max-env-steps", samples
        ),
    }


def _neural_jobs(n: int, folder: Path) -> Jobs:
    import torch

    import dynpg_torch as dp
    from experiments.training import fit_as_usual as fit

    call, saved = dp.catalogue.MaxCall(), folder / "n.safetensors"
    policy, prices = fit(dp.DynPG(call, batch_size=256, steps=10)).policy, np.full(5, 100.0, "f")
    stack = dp.policies.Stack([policy.network.at(0)], 1 + n // 100)
    for _ in range(stack.horizon):
        stack.push(policy.network.at(0))
    long = dp.policies.make_policy(call, stack)
    weights = torch.linspace(0.5, 1, 10 * n, requires_grad=True)

    return {
        "Python: evaluate on 10n paths": partial(dp.evaluate, call, policy, episodes=10 * n),
        "Python: save n/100 networks": partial(dp.save_policy, long, saved),
        "Python: load n/100 networks": partial(dp.load_policy, saved),
        "Python: act with one of them": partial(long.act, prices, 0),
        "Python: gradient domination, 10n weights": partial(
            dp.estimate_gradient_domination, lambda: weights.pow(4).sum(), [weights]
        ),
        "Trainer: max-call on 10n paths": lambda: fit(dp.DynPG(call, batch_size=10 * n)),
        "Command: max-call on 10n paths": partial(
            _fit_command, folder, "max-call", "--set", f"batch_size={10 * n}"
        ),
    }


def timings(quick: bool) -> dict[str, dict[int, float]]:
    """Seconds by interface and feature, and by size."""
    found: dict[str, dict[int, float]] = {}
    for n in SIZES[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as folder:
            for name, job in (
                _tabular_jobs(n, Path(folder)) | _neural_jobs(n, Path(folder))
            ).items():
                if name not in found and not name.startswith("Command"):
                    job()  # loads and compiles
                found.setdefault(name, {})[n] = _seconds(job)
    for name, times in found.items():
        print(f"{name}: " + ", ".join(f"{s:.3g} s at {n:,}" for n, s in times.items()), flush=True)
    return found

"""Solving and training on tables, against QuantEcon, mdpsolver and JAX.

Both sides get the same arrays. Building each side's model from them counts as start-up.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import psutil
from scipy import sparse

from experiments.benchmarks.harness import Job, Row, Timing, measure

DISCOUNT, TOLERANCE, HORIZON = 0.99, 1e-6, 100


def arrays(kind: str, size: int, seed: int = 7) -> tuple[Any, np.ndarray]:
    """Transitions [S * A, S] and rewards [S, A]. `size` is S, or a grid's side."""
    rng = np.random.default_rng(seed)
    if kind == "dense":
        return rng.dirichlet(np.ones(size), size * 10), rng.random((size, 10))
    if kind == "garnet":
        states, rewards = size, rng.random((size, 10))
        successors = rng.integers(size, size=(size * 10, 10), dtype=np.int32)
        chances = rng.dirichlet(np.ones(10), size * 10)
    else:
        # Each move slips to either side one time in ten; the last corner ends the costs.
        states, (row, column) = size**2, np.divmod(np.arange(size**2), size)
        down, right = np.array([[-1, 0, 1, 0], [0, 1, 0, -1]])
        moved = np.clip(row[:, None] + down, 0, size - 1) * size
        moved += np.clip(column[:, None] + right, 0, size - 1)
        moved[-1] = states - 1
        successors = np.stack([np.roll(moved, turn, 1) for turn in (0, 1, -1)], 2).reshape(-1, 3)
        chances, rewards = np.tile([0.8, 0.1, 0.1], (states * 4, 1)), -np.ones((states, 4))
        rewards[-1] = 0
    starts = np.arange(0, chances.size + 1, chances.shape[1], dtype=np.int32)
    csr = (chances.ravel(), successors.ravel().astype(np.int32), starts)
    matrix = sparse.csr_array(csr, shape=(rewards.size, states))
    matrix.sum_duplicates()
    return matrix, rewards


def _answer(values: Any) -> dict[str, Any]:
    return {"values": np.asarray(values)[np.linspace(0, len(values) - 1, 16, dtype=int)].tolist()}


def our_solve(kind: str, size: int, horizon: int | None) -> Job:
    """`dp.solve`."""
    import dynpg_torch as dp

    mdp, solve = dp.TabularMDP(*arrays(kind, size), horizon, DISCOUNT), dp.solve
    return lambda seed: _answer(solve(mdp, TOLERANCE).values)


def our_dynpg(size: int) -> Job:
    """Exact DynPG through the Trainer."""
    import dynpg_torch as dp
    from experiments.training import fit_as_usual

    mdp, algorithm = dp.TabularMDP(*arrays("garnet", size), HORIZON, DISCOUNT), dp.DynPG

    def job(seed: int) -> dict[str, Any]:
        start = time.perf_counter()
        fit_as_usual(model := algorithm(mdp))
        seconds = time.perf_counter() - start
        return {"seconds": seconds, **_answer(dp.exact.policy_values(mdp, model.policy, True))}

    return job


def our_memory(kind: str, size: int) -> Job:
    """Building and solving a model: its arrays' size, and the most memory that the job adds."""
    import dynpg_torch as dp

    dp.solve(dp.TabularMDP(*arrays(kind, 300), None, DISCOUNT))  # compile first
    matrix, rewards = arrays(kind, size)
    own = sum(part.nbytes for part in (matrix.data, matrix.indices, matrix.indptr, rewards))

    def job(seed: int) -> dict[str, Any]:
        process = psutil.Process()
        peak = before = process.memory_info().rss
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(
                lambda: dp.solve(dp.TabularMDP(matrix, rewards, None, DISCOUNT), TOLERANCE)
            )
            while not wait([work], 0.002).done:
                peak = max(peak, process.memory_info().rss)
        return {
            "own": own / 1e6,
            "added": (peak - before) / 1e6,
            "bound": work.result().error_bound,
        }

    return job


def quantecon(kind: str, size: int, horizon: int | None) -> Job:
    """Backward induction, or modified policy iteration with its fastest number of sweeps."""
    from quantecon.markov import DiscreteDP, backward_induction

    matrix, rewards = arrays(kind, size)
    if kind == "dense":
        model = DiscreteDP(rewards, matrix.reshape(*rewards.shape, -1), DISCOUNT)
    else:
        pairs = np.divmod(np.arange(rewards.size), rewards.shape[1])
        model = DiscreteDP(rewards.ravel(), sparse.csr_matrix(matrix), DISCOUNT, *pairs)
    if horizon:
        return lambda seed: _answer(backward_induction(model, horizon)[0][0])

    def job(seed: int) -> dict[str, Any]:
        tries = []
        for k in (3, 10, 20, 50):
            start = time.perf_counter()
            values = model.solve("mpi", epsilon=TOLERANCE, max_iter=10**5, k=k).v
            tries.append({"seconds": time.perf_counter() - start, "k": k, **_answer(values)})
        return min(tries, key=lambda one: one["seconds"])

    return job


def mdpsolver(kind: str, size: int) -> Job:
    """Its default modified policy iteration. Loading the model is not timed."""
    from mdpsolver import model as make

    matrix, rewards = arrays(kind, size)
    matrix, actions = sparse.csr_array(matrix), rewards.shape[1]

    def nested(entries: np.ndarray) -> list[Any]:
        rows = [row.tolist() for row in np.split(entries, matrix.indptr[1:-1])]
        return [rows[i : i + actions] for i in range(0, len(rows), actions)]

    lists = {"tranMatProbs": nested(matrix.data), "tranMatColumns": nested(matrix.indices)}

    def job(seed: int) -> dict[str, Any]:
        model = make()  # a used model would start from its last answer
        model.mdp(discount=DISCOUNT, rewards=rewards.tolist(), **lists)
        start = time.perf_counter()
        model.solve(tolerance=TOLERANCE)
        return {"seconds": time.perf_counter() - start, **_answer(model.getValueVector())}

    return job


def _bandit(states: int, actions: int) -> np.ndarray:
    return np.random.default_rng(7).random((states, actions))


def our_ascent(states: int, actions: int, steps: int) -> Job:
    """One paper-preset stage through the Trainer."""
    import dynpg_torch as dp
    from experiments.training import fit_as_usual

    rows = states * actions
    moves = sparse.csr_array((np.ones(rows), np.zeros(rows, int), range(rows + 1)), (rows, states))
    mdp, algorithm = dp.TabularMDP(moves, _bandit(states, actions), 1), dp.DynPG

    def job(seed: int) -> dict[str, Any]:
        fit_as_usual(model := algorithm(mdp, preset="paper", lr=0.5, steps=steps))
        return _answer(model.policy(np.arange(states), 0).probs[:, 0])

    return job


def jax_ascent(states: int, actions: int, steps: int) -> Job:
    """The same steps in closed form, under `jit` and `scan`, in float64."""
    import jax

    jax.config.update("jax_enable_x64", True)
    q = jax.numpy.asarray(_bandit(states, actions))

    @jax.jit
    def ascend(q: Any) -> Any:
        def step(logits: Any, _: None) -> tuple[Any, None]:
            pi = jax.nn.softmax(logits)
            return logits + 0.5 / states * pi * (q - (pi * q).sum(1, keepdims=True)), None

        return jax.nn.softmax(jax.lax.scan(step, 0 * q, length=steps)[0])[:, 0]

    return lambda seed: _answer(ascend(q))


def _row(job: str, ours: Timing, peers: list[Timing], target: float, note: str = "") -> Row:
    best = min(peers, key=lambda timing: timing.median)
    values = np.array(ours.answers[0]["values"])
    apart = max(np.abs(values - peer.answers[0]["values"]).max() for peer in peers)
    others = [f"{peer.name} {peer.median:.3g} s" for peer in peers if peer is not best]
    note = "; ".join(filter(None, [note, f"answers {apart:.0e} apart", *others]))
    timings = [ours, *peers]
    return Row(job, ours.median, best.median, best.name, target, apart < 2e-6, "s", note, timings)


def rows(quick: bool) -> list[Row]:
    """Every tabular comparison."""
    states, side, dense = (5_000, 50, 200) if quick else (100_000, 300, 1_000)
    found = []
    for kind, size, target in (("garnet", states, 2), ("grid", side, 2), ("dense", dense, 1)):
        peers = [
            measure("QuantEcon", quantecon, kind, size, None, repeats=3),
            measure("mdpsolver", mdpsolver, kind, size, repeats=1, warm_up=False),
        ]
        ours = measure("dynpg_torch", our_solve, kind, size, None)
        found.append(_row(f"solve: {kind}, size {size:,}", ours, peers, target))

    peers = [measure("QuantEcon", quantecon, "garnet", states, HORIZON, repeats=3)]
    ours = measure("dynpg_torch", our_solve, "garnet", states, HORIZON, repeats=3)
    found.append(_row(f"solve: garnet, size {states:,}, {HORIZON} steps", ours, peers, 2))
    ours = measure("dynpg_torch", our_dynpg, states, repeats=3)
    found.append(_row(f"DynPG: garnet, size {states:,}, {HORIZON} steps", ours, peers, 1))

    for kind, size in (("garnet", 10 * states), ("grid", round((10 * states) ** 0.5))):
        ours = measure("dynpg_torch", our_memory, kind, size, repeats=1, warm_up=False)
        own, added, bound = map(ours.answer, ("own", "added", "bound"))
        job, note = f"memory: {kind}, size {size:,}", f"the arrays take {own:,.0f} MB"
        found.append(
            Row(job, added, 3 * own, "3 x the model", 1, bound <= TOLERANCE, "MB", note, [ours])
        )

    for *shape, steps in ((7, 2, 5_000_000), (500, 6, 100_000), (100_000, 10, 200)):
        sizes = (*shape, steps // (20 if quick else 1))
        ours = measure("dynpg_torch", our_ascent, *sizes, repeats=3)
        peers = [measure("JAX", jax_ascent, *sizes, repeats=3)]
        found.append(_row("paper steps: {:,} x {}, {:,} steps".format(*sizes), ours, peers, 1))
    return found

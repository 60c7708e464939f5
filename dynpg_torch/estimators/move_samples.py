"""Simulated steps from every move of a tabular model, kept as counts and means for N runs."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.estimators.tabular import STEP_WORK, Sampler
from dynpg_torch.kernels.bulk_draws import Statistics, draw_runs, estimate_runs
from dynpg_torch.kernels.compile import spread
from dynpg_torch.runtime.memory import require_memory


class MoveSamples:
    """Steps are dealt to the moves in turn, so all runs still going have equally many of each.

    Attributes:
        rows: The legal rows of `Moves` in the order dealt: every state's first action, then every
            state's second, and so on.
        dealt: The steps dealt so far to each run that is still going.
        stats: What each run has seen.
    """

    def __init__(self, sampler: Sampler, runs: int) -> None:
        self.sampler, moves = sampler, sampler.moves
        outcomes, rows = len(moves.successors), sampler.legal.size
        require_memory(
            8 * runs * (2 * outcomes + 3 * rows), f"Keeping {runs:,} runs' samples", "Lower runs"
        )
        legal = np.flatnonzero(sampler.legal)
        move = legal % len(moves.owners)
        self.rows = legal[(move - moves.firsts[moves.owners[move]]).argsort(kind="stable")]
        self.dealt = 0
        self.stats = Statistics(np.zeros((runs, outcomes), np.int64), *np.zeros((2, runs, rows)))

    @property
    def seen(self) -> Array:
        """The steps taken from each row [rows]."""
        rounds, extra = divmod(self.dealt, len(self.rows))
        seen = np.zeros(self.sampler.legal.size, np.int64)
        seen[self.rows] = rounds + (np.arange(len(self.rows)) < extra)
        return seen

    def draw(self, runs: Array, steps: int, seed: int) -> None:
        """Deal `steps` more steps to each of `runs` [n]."""
        key = np.random.SeedSequence([seed, self.dealt]).generate_state(1, np.uint64)[0]
        before = self.seen
        self.dealt += steps
        arguments = (self.sampler.moves, runs, before, self.seen - before, key, self.stats)
        spread(draw_runs, len(runs), STEP_WORK * len(runs) * len(self.sampler.chances), *arguments)

    def estimates(self, runs: Array, shrink: bool) -> tuple[Array, Array]:
        """The outcomes' frequencies [n, outcomes] and the rows' mean rewards [n, rows].

        The best of many noisy means is too high. With `shrink`, a state's means are pulled
        together as far as their noise could explain their differences.
        """
        mdp, seen = self.sampler.mdp, self.seen
        chances, rewards = (np.empty((len(runs), part.shape[1])) for part in self.stats[:2])
        reach = float(mdp.horizon or 1 / (1 - mdp.discount))
        estimate_runs(self.sampler.moves, runs, seen, self.stats, shrink, reach, chances, rewards)
        return chances, rewards

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {"dealt": self.dealt, "stats": list(self.stats)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take up a `state_dict`."""
        self.dealt, self.stats = saved["dealt"], Statistics(*saved["stats"])

"""Taking a segment of sampled steps: all in the kernel if it can be, otherwise one at a time."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.algorithms.learners.mirror_rules import divergence_of, update_of
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.tabular import STEP_WORK, Sampler
from dynpg_torch.kernels.compile import spread
from dynpg_torch.kernels.rollouts import Walk
from dynpg_torch.kernels.sampled_ascent import (
    Rule,
    Runs,
    ascend_runs,
    refresh_runs,
    settle_runs,
    tally_runs,
)
from dynpg_torch.runtime.ranks import Ranks
from dynpg_torch.updates.gradient import Optimisation
from dynpg_torch.updates.mirror import mirror_step


class StochasticSteps:
    """Steps all runs. A user's optimiser gets their logits as one parameter [N, L, M].

    Attributes:
        stepwise: Whether each step needs Python.
        state: That of the optimiser and the scheduler.
    """

    def __init__(self, sampler: Sampler, settings: Settings) -> None:
        self.sampler, self.settings = sampler, settings
        self.mirror, self.divergence = update_of(settings) == "mirror", divergence_of(settings)
        Optimisation.check(update_of(settings), settings.lr, settings.optimizer, settings.scheduler)
        self.stepwise = self.mirror or settings.optimizer is not None
        self.state: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {"state": self.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take up a `state_dict`."""
        self.state = saved["state"]

    def take(
        self, walk: Walk, rule: Rule, runs: Runs, ranks: Ranks, count: int, rate: float
    ) -> None:
        """Take `count` steps, of size `rate` unless the optimiser or the scheduler sets it."""
        settings, moves, optimisation = self.settings, self.sampler.moves, None
        if settings.optimizer or settings.scheduler:
            held = np.nan_to_num(runs.logits, neginf=0) if settings.optimizer else np.zeros(1)
            parameters = [torch.from_numpy(held).requires_grad_()]
            optimisation = Optimisation(
                parameters, rate, settings.optimizer, settings.scheduler, self.state
            )
        if optimisation and not settings.optimizer:
            rates = _scheduled(optimisation, count)
        else:
            rates = np.full(count, rate)

        if not self.stepwise and ranks.size == 1:
            work = STEP_WORK * len(runs.keys) * count * rule.batch
            spread(ascend_runs, len(runs.keys), work, moves, walk, rule, runs, rates)
        for size in rates if self.stepwise or ranks.size > 1 else ():
            sums = self._tally(walk, rule, runs, ranks)
            if runs.halted.all():
                break
            size = 0.0 if self.stepwise else max(size, 1e-300)
            settle_runs(moves.firsts, walk.top, rule, runs, sums, size)
            if self.stepwise:
                gradient = sums[..., : len(moves.owners)]
                if optimisation:
                    logits = _optimised(optimisation, gradient)
                else:
                    logits = self._mirrored(rule, runs, gradient, rate)
                moving = ~runs.halted[:, None, None] & (runs.logits > -np.inf)
                np.copyto(runs.logits, logits, where=moving)
                refresh_runs(moves.firsts, walk.top, runs.logits, runs.tables, runs.halted)
        self.state = optimisation.state() if optimisation else []

    def _tally(self, walk: Walk, rule: Rule, runs: Runs, ranks: Ranks) -> Array:
        """One batch's tallies [N, L, M + S], summed over the ranks."""
        sums = np.zeros((*runs.logits.shape[:2], runs.logits.shape[2] + len(rule.mu)))
        counts = np.zeros((len(sums), 2), np.int64)
        tally_runs(self.sampler.moves, walk, rule, runs, sums, counts)
        if ranks.size > 1:
            sums, counts = (ranks.sum(torch.from_numpy(part)).numpy() for part in (sums, counts))
        runs.spent[:] += counts[:, 0]
        runs.halted[:] |= counts[:, 1] > 0
        return sums

    def _mirrored(self, rule: Rule, runs: Runs, advantages: Array, rate: float) -> Array:
        sampler = self.sampler
        if rule.adaptive:
            sizes = np.sqrt(runs.memory[..., 2])[..., sampler.moves.owners]
            advantages = advantages / np.where(sizes > 0, sizes, 1)
        q = np.where(runs.logits > -np.inf, advantages, -np.inf)
        tables = (torch.from_numpy(sampler.table(x, -np.inf)) for x in (runs.logits, q))
        logits, gains = (table.flatten(0, 2) for table in tables)
        moved = mirror_step(logits, gains, self.divergence, rate).numpy()
        return sampler.listed(moved.reshape(*q.shape[:2], sampler.mdp.states, -1))


def _scheduled(optimisation: Optimisation, count: int) -> Array:
    """The scheduler's next `count` step sizes."""
    optimizer, scheduler = optimisation.parts
    optimizer.step()  # it has no gradient to follow, but torch warns if the scheduler goes first
    rates = np.empty(count)
    for i in range(count):
        rates[i] = optimizer.param_groups[0]["lr"]
        scheduler.step()
    return rates


def _optimised(optimisation: Optimisation, gradient: Array) -> Array:
    (parameter,) = optimisation.parts[0].param_groups[0]["params"]
    parameter.grad = torch.from_numpy(-gradient)
    for part in optimisation.parts:
        part.step()
    logits = parameter.detach().numpy()
    if not np.isfinite(logits).all():
        raise ValueError("The logits overflowed: lower the optimiser's step size.")
    return logits

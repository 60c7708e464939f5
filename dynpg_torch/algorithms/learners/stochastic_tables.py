"""Stochastic gradient ascent on tables from fresh episodes, as published."""

import math

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.algorithms.learners.mirror_rules import update_of
from dynpg_torch.algorithms.learners.stochastic_plan import stochastic_plan
from dynpg_torch.algorithms.learners.stochastic_steps import StochasticSteps
from dynpg_torch.algorithms.learners.table_runs import TableRuns
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.exact import q_values
from dynpg_torch.kernels import sampled_ascent as kernels
from dynpg_torch.kernels.rollouts import Walk, split
from dynpg_torch.problems.layouts import plain
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory

_STEP_SECONDS = 4e-8  # one simulated step
_UPDATE_COST, _PYTHON_COST = 5, 4000  # of a gradient step in the kernel and outside, in those steps
_CHUNK_COST, _LARGEST_STEP = 1e7, 1e10
_CHUNKS, _POINTS = 25, 50
_GROWTH = 1.4  # of the step count between early points, so that a log axis is covered


class StochasticTables(TableRuns):
    """DynPG, DynNPG, DynAC, SimPG, PG and NPG with one batch of episodes a step.

    Attributes:
        logits: Those of the L tables being trained [N, L, M].
        memory: Each state's baseline, visits and summed squared gradients [N, L, S, 3].
        critic: DynAC's Q [N, M].
        halted: Bool [N], whether the run is out of environment steps.
        finished: Each run's finished stages [N].
        steps: Each run's gradient steps [N].
        squares: The squared norm [N] of the last gradient.
        due: The gradient step of the next point on the curves.
    """

    reads = frozenset(
        {"epsilon", "stages", "runs", "update", "divergence", "lr", "steps", "batch_size", "mu"}
        | {"optimizer", "scheduler", "entropy", "estimator", "truncation", "initial_logits"}
        | {"record_every"}
    )
    remembered = (
        *TableRuns.remembered,
        *("logits", "memory", "critic", "halted", "finished", "steps", "squares", "due", "stepper"),
    )

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        name, runs, moves = settings.algorithm, self.runs, len(self.sampler.cells)
        update = update_of(settings)
        _check(problem, settings, update)
        self.estimator = _estimator(settings, update)
        self.plan = stochastic_plan(problem, settings, moves, update != "gradient")
        self.stages, self.total = len(self.plan.steps), float(self.plan.steps.sum())
        self.stepper = StochasticSteps(self.sampler, settings)
        self.start = self._initial_logits()

        # Discounted DynAC needs only the last finished table, and the one being trained.
        self.forgets = name == "DynAC" and problem.horizon is None
        count = problem.horizon or (2 if self.forgets else self.stages)
        self.allocate(count, problem.horizon or 1)
        root = np.random.SeedSequence(settings.seed).generate_state(1, np.uint64)[0]
        self.keys = np.array([split(root, run) for run in range(runs)], np.uint64)
        self.logits = np.zeros((runs, count if name == "SimPG" else 1, moves))
        self.memory = np.zeros((*self.logits.shape[:2], problem.states, 3))
        self.critic = np.zeros((runs, moves if name == "DynAC" else 0))
        self.halted, self.squares = np.zeros(runs, bool), np.zeros(runs)
        self.finished, self.steps = np.zeros((2, runs), np.int64)
        self.due = 0

        self.costs = self.plan.costs + _UPDATE_COST
        work = min(
            self.plan.steps @ self.costs, (settings.max_env_steps or math.inf) * _UPDATE_COST
        )
        self.seconds = float(runs * work * _STEP_SECONDS)
        if settings.record_every:
            points = min(self.total, settings.max_env_steps or math.inf) / settings.record_every
            require_memory(48 * runs * points, "Every run's curves", "Raise record_every")

    def _initial_logits(self) -> Array:
        given, mdp = self.settings.initial_logits, self.problem
        if given is None:
            return np.zeros(len(self.sampler.cells))
        table = np.asarray(plain(given, "initial_logits"), float)
        if (
            table.shape != (mdp.states, mdp.actions)
            or not np.isfinite(self.sampler.listed(table)).all()
        ):
            raise ValueError(
                f"initial_logits must have shape ({mdp.states}, {mdp.actions}) and be finite for "
                "legal actions."
            )
        return self.sampler.listed(table)

    @property
    def top(self) -> int:
        """The table that takes an episode's first action."""
        if not self.settings.backward:
            return self.tables.shape[1] - 1
        return self.stage % self.tables.shape[1]

    @property
    def fraction(self) -> float:
        """The share of the steps or of the budget that has been used."""
        return max(self.gradient_steps / self.total, super().fraction)

    def in_hand(self, runs: slice = slice(None)) -> Array:
        """Without a horizon, a run in stages acts with its last finished one."""
        if self.problem.horizon or not self.settings.backward:
            return self.tables[runs]
        return self._one_each(runs, (self.finished[runs] - 1).clip(0))

    def _one_each(self, runs: slice, stages: Array) -> Array:
        """The table [n, 1, M] of each run's own stage [n]."""
        return self.tables[np.arange(self.runs)[runs], stages % self.tables.shape[1]][:, None]

    def advance(self, generator: torch.Generator) -> None:
        """Take steps in segments, which end at stages' ends and at the curves' points."""
        if self.plan.costs.max() > _LARGEST_STEP:
            raise ValueError(
                f"One gradient step would take {self.plan.costs.max():.1e} environment steps, and "
                f"the limit is {_LARGEST_STEP:.0e}. Set steps, batch_size or max_env_steps, or "
                'leave out preset="paper".'
            )
        first, left = self.top, _CHUNK_COST
        last = self.gradient_steps + self.total / _CHUNKS
        while left > 0 and self.gradient_steps < last and not self.done:
            if not self.step:
                self._begin_stage()
            outside = self.stepper.stepwise or self.ranks.size > 1
            cost = self.runs * self.costs[self.stage] + _PYTHON_COST * outside
            if not self.points:
                self._record()
            count = min(self.plan.steps[self.stage] - self.step, self.due - self.gradient_steps)
            count = max(int(min(count, left // cost)), 1)
            self._take(count)
            left -= count * cost + _PYTHON_COST
        staged = self.settings.backward and self.problem.horizon
        self.write(self.policy, 0, slice(first, self.stage + 1) if staged else slice(None))

    def extend(self) -> None:
        """Carry on with a single run whose stages do not depend on its budget."""
        if self.runs > 1 or (self.settings.backward and not self.settings.steps):
            super().extend()
        self.halted[:], self.done = False, self.stage == self.stages

    def bandit(self) -> tuple[Array, Array]:
        """The live logits, and the critic's Q or else that of the frozen tables."""
        mdp, top = self.problem, min(self.stage, len(self.plan.steps) - 1)
        logits = self.logits[0, 0] if self.step or self.done else self.start
        t = (mdp.horizon or top + 1) - 1 - top
        if self.forgets:
            q = self.sampler.table(self.critic[0], -np.inf)
        else:
            q = q_values(mdp, self.value_of.of_stacks(self.tables[:1, :top])[0], t)
        return logits, q

    def _begin_stage(self) -> None:
        going, legal, top = ~self.halted, self.sampler.legal, self.top
        if self.critic.size:
            self._fit_critic()
        now = legal[top + 1 - self.logits.shape[1] : top + 1] if len(legal) > 1 else legal
        self.logits[going], self.memory[going] = np.where(now, self.start, -np.inf), 0
        kernels.refresh_runs(self.sampler.moves.firsts, top, self.logits, self.tables, self.halted)
        self.stepper.state = []

    def _fit_critic(self) -> None:
        """Algorithm 7: each move's mean of one reward and the last critic's value after it."""
        sampler, top, legal = self.sampler, self.top, self.sampler.legal
        count = int(legal[top % len(legal)].sum())
        episodes = self.plan.steps[self.stage] * self.plan.costs[self.stage]
        draws = int(min(max(episodes // count, 1), _LARGEST_STEP // count, self.budget // count))
        self.halted |= draws < 1
        walk = Walk(top, 1, float(self.problem.discount), 0.0)
        for run in np.flatnonzero(~self.halted):
            tables, tail = self.tables[run], self.problem.terminal_rewards
            if self.stage:
                tail = sampler.state_sums(tables[top - 1] * self.critic[run])
            key = np.uint64(
                split(self.keys[run], -1 - self.stage * self.ranks.size - self.ranks.rank)
            )
            sums, _ = sampler.sum_returns(walk, tables, tail, 1, self.ranks.share(draws), key)
            self.critic[run] = self.ranks.sum(torch.from_numpy(sums)).numpy() / draws
            self.spent[run] += draws * count

    def _take(self, count: int) -> None:
        settings, plan, stage = self.settings, self.plan, self.stage
        discount = self.problem.discount ** (0.5 if settings.estimator == "geometric" else 1.0)
        stride = int(settings.backward or self.problem.horizon is not None)
        walk = Walk(self.top, stride, discount, float(settings.entropy or 0))
        rule = kernels.Rule(
            estimator=self.estimator,
            mu=self.mu.cumsum(),
            tail=self.problem.terminal_rewards,
            length=int(plan.lengths[stage]),
            batch=int(plan.batches[stage]),
            baseline=not settings.paper and self.estimator != kernels.EVERY_MOVE,
            adaptive=not (settings.paper or settings.lr),
            limit=min(settings.max_env_steps or 2**62, 2**62),
            rank=self.ranks.rank,
            ranks=self.ranks.size,
        )
        runs = kernels.Runs(*(getattr(self, name) for name in kernels.Runs._fields))
        rate = float(plan.rates[stage])
        self.stepper.take(walk, rule, runs, self.ranks, count, rate)
        self.step += count
        self.gradient_steps, self.env_steps = int(self.steps.max()), int(self.spent.max())
        self.done = bool(self.halted.all())
        live = self.top
        if self.step >= plan.steps[stage] and not self.done:
            self.stage, self.step = stage + 1, 0
            self.finished[~self.halted] = self.stage
            self.done = self.stage == self.stages
            if self.stack is not None and not self.halted[0]:
                self.frozen.push(self.logits_of(self.tables[0, stage : stage + 1]))
        if self.done or self.gradient_steps >= self.due:
            self._record(live)

    def _record(self, live: int = 0) -> None:
        others = {"gradient_norm": np.sqrt(self.squares)}
        if self.settings.backward and self.problem.horizon is None:
            stages = np.minimum(self.finished, self.stage - (live != self.top))
            values = self.value_of(self._one_each(slice(None), stages))
            others["live_gap"] = (self.value_of.optimum - values).clip(0)
        self.record(self.steps, **others)
        # Points depend on one run's cost alone, and drawing them never outweighs the training.
        cost, taken = self.costs[min(self.stage, len(self.costs) - 1)], self.gradient_steps
        least = (len(self.sampler.chances) * (self.problem.horizon or 50) / 20 - 10_000) / cost
        most = min(self.total / _POINTS, 2 * _CHUNK_COST / cost)
        spacing = max(min(taken * (_GROWTH - 1), most), least, 1)
        self.due = taken + (self.settings.record_every or int(spacing))


def _estimator(settings: Settings, update: str) -> int:
    if update != "gradient":
        return kernels.EVERY_MOVE
    if settings.backward:
        return kernels.FIRST_STEP
    return kernels.GEOMETRIC_STEP if settings.estimator == "geometric" else kernels.EVERY_STEP


def _check(problem: TabularMDP, settings: Settings, update: str) -> None:
    stationary = not settings.backward and problem.horizon is None
    natural = update != "gradient"
    causes = {
        "epsilon": (not settings.paper, 'applies to preset="paper", or to the default method'),
        "stages": (not settings.backward, "applies to DynPG, DynNPG and DynAC"),
        "entropy": (not stationary, "applies to PG and NPG"),
        "estimator": (not stationary or natural, "applies to PG's plain gradient"),
        "truncation": (
            not stationary or settings.estimator == "geometric",
            "applies to the truncated episodes of PG and NPG",
        ),
        "update": (natural and settings.algorithm == "SimPG", "needs stages: use DynPG"),
    }
    for name, (refused, cause) in causes.items():
        if refused and name in settings.options():
            raise ValueError(f"With sampled tables, {name} {cause}. Leave it out here.")
    if settings.estimator not in (None, "truncated", "geometric"):
        raise ValueError(f'estimator is {settings.estimator!r}; give "truncated" or "geometric".')

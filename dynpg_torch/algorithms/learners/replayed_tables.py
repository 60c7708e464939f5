"""The default for sampled tables: train on stored samples, and draw more until Q settles."""

import math

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch.algorithms.learners.table_runs import TableRuns
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.move_samples import MoveSamples
from dynpg_torch.kernels.compile import spread
from dynpg_torch.kernels.replay import GREEDY, NATURAL, PROJECTED, Plan, train_runs
from dynpg_torch.problems.tabular import TabularMDP

_GROWTH = 4
_FIRST_COMPARED = 4**3  # draws of each move from which Q's error halves with each round
# Draws of each move. With fewer, two rounds could agree only because both missed a rare outcome.
_FEWEST_DRAWS, _MOST_DRAWS = 4**6, 4**15
_SETTLED = 0.0025  # of the values' size; the policy's loss is of second order in Q's error
_STACK_BLOCK = 64


class ReplayedTables(TableRuns):
    """Each round quadruples the samples of every move, and trains to convergence on all of them.

    DynPG's stages take the greedy step. SimPG and PG take projected gradient steps on the
    probabilities, and NPG natural ones, each four times as long as the last.

    Attributes:
        rounds: Rounds finished.
        running: The runs [n] that have not settled.
        q: Their Q [n, M] at time 0 in the last round.
        errors: How far off that may be [n, M].
        values: Each run's critic [N, S + 1].
        steps: Each run's gradient steps [N].
        norms: Each run's gradient norm [N] at the uniform policy on the last bandit.
    """

    reads = frozenset({"epsilon", "stages", "runs"})
    remembered = (
        *TableRuns.remembered,
        *("samples", "rounds", "running", "q", "errors", "values", "steps", "norms"),
    )

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings, greedy=settings.backward)
        if settings.stages and not settings.backward:
            raise ValueError(f"{settings.algorithm} has one stage: leave out stages.")
        self.samples = MoveSamples(self.sampler, self.runs)
        self.allocate(problem.horizon or 1, problem.horizon or 1)
        self.rounds, self.running = 0, np.arange(self.runs)
        self.q, self.errors = np.zeros((2, self.runs, len(self.sampler.cells)))
        self.values = np.zeros((self.runs, problem.states + 1))
        self.steps, self.norms = np.zeros(self.runs, np.int64), np.zeros(self.runs)
        reach = problem.horizon or 1 / (1 - problem.discount)
        self.plan = Plan(
            update=GREEDY if self.greedy else NATURAL if settings.algorithm == "NPG" else PROJECTED,
            discount=float(problem.discount),
            finite=problem.horizon is not None,
            terminal=np.append(problem.terminal_rewards, 0),
            leaks=bool((self.sampler.moves.successors < 0).any()),
            passes=settings.stages or math.ceil(1000 + 60 * reach),
            tolerance=-1.0 if settings.stages else (settings.epsilon or 0.0) / 10,
        )

    @property
    def fraction(self) -> float:
        """Most runs take seven to twelve rounds."""
        return max(self.rounds / 12, super().fraction)

    def advance(self, generator: torch.Generator) -> None:
        """Run one round."""
        if not self.points:
            self.record(self.steps, gradient_norm=self.norms)
        runs, draws = self.running, _GROWTH**self.rounds
        steps = int(min(draws * len(self.samples.rows) - self.env_steps, max(self.budget, 0)))
        self.samples.draw(runs, steps, self.settings.seed)
        self.spent[runs] += steps
        self.env_steps, self.rounds = self.env_steps + steps, self.rounds + 1

        # Shrunk means could agree from round to round while wrong, so shrinking ends first.
        sample = self.samples.estimates(runs, shrink=_GROWTH * draws < _FEWEST_DRAWS)
        if self.greedy:
            self.values[runs] = 0
        q, passes, sizes = self._train(self.plan, runs, sample, self.tables, self.values)
        self.steps[runs] += passes * ((self.problem.horizon or 1) if self.greedy else 1)
        going = np.full(len(runs), draws < _MOST_DRAWS)
        q, shortfalls = self._centred(q)
        if draws >= _FIRST_COMPARED:
            # One change may be small by luck, so the earlier ones count too, scaled to this round.
            self.errors = np.maximum(abs(q - self.q), self.errors / math.sqrt(_GROWTH))
        if draws >= _FEWEST_DRAWS and self.env_steps >= draws * len(self.samples.rows):
            # A move that trails by more than its error is not in doubt.
            doubt = (self.errors - shortfalls).max(1)
            going &= doubt > (self.settings.epsilon or _SETTLED * sizes)
        self.norms[runs] = self._uniform_norms(q)
        self.running, self.q, self.errors = runs[going], q[going], self.errors[going]
        self.done = not going.any() or self.budget <= 0
        self.gradient_steps = int(self.steps.max())
        if runs[0] == 0:
            self.write(self.policy)
            self.stage = (self.problem.horizon or int(passes[0])) if self.greedy else 0
            if self.stack is not None and (self.done or not going[0]):
                self._stack_stages((sample[0][:1], sample[1][:1]))
        self.record(self.steps, gradient_norm=self.norms)

    def extend(self) -> None:
        """Go on with the runs that had not settled."""
        self.done = not len(self.running)

    def _train(
        self, plan: Plan, runs: Array, sample: tuple[Array, Array], tables: Array, values: Array
    ) -> tuple[Array, Array, Array]:
        """Returns Q [n, M] at time 0, the passes taken [n] and the values' sizes [n]."""
        q, report = np.empty((len(runs), tables.shape[2])), np.empty((len(runs), 2))
        arguments = (self.sampler.moves, plan, runs, *sample, tables, values, q, report)
        spread(train_runs, len(runs), 20 * sample[0].size, *arguments)
        return q, report[:, 0].astype(np.int64), report[:, 1]

    def _centred(self, q: Array) -> tuple[Array, Array]:
        """Q less an offset that no choice depends on, and how far each move trails the best."""
        moves, legal = self.sampler.moves, self.sampler.legal[-1]
        best = np.maximum.reduceat(q, moves.firsts[:-1], 1)
        offset = 0 if self.plan.leaks else best.mean(1, keepdims=True)
        return np.where(legal, q - offset, 0), best[:, moves.owners] - q

    def _uniform_norms(self, q: Array) -> Array:
        sums, owners = self.sampler.state_sums, self.sampler.moves.owners
        legal = self.sampler.legal[-1].astype(float)
        uniform = legal / sums(legal)[owners]
        gradient = uniform * (q - sums(uniform * q)[:, owners]) / self.problem.states
        return np.sqrt((gradient**2).sum(1))

    def _stack_stages(self, sample: tuple[Array, Array]) -> None:
        """Train run 0's last round again, keeping every stage now that their number is known."""
        self.frozen.filled.zero_()
        values = np.zeros((1, self.problem.states + 1))
        for first in range(0, self.stage, _STACK_BLOCK):
            count = min(_STACK_BLOCK, self.stage - first)
            tables = np.zeros((1, count, self.tables.shape[2]), np.uint8)
            plan = self.plan._replace(passes=count, tolerance=-1.0)
            self._train(plan, np.zeros(1, np.int64), sample, tables, values)
            self.frozen.push(self.actions_of(tables[0]))

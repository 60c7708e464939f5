"""Stochastic HPMD on a table: Monte Carlo Q, from rollouts that grow in length and number."""

import math

import numpy as np
import torch

from dynpg_torch import theory
from dynpg_torch.algorithms.learners.mirror_rules import divergence_of
from dynpg_torch.algorithms.learners.table_runs import TableRuns
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.seeds import draw_seed, seeded
from dynpg_torch.updates.mirror import Homotopy, mirror_step

_ITERATIONS = 30
_GROWTH = 130  # of an iteration's share of the budget, from the first to the last
_ROLLOUTS = 1000  # for each move, in a default budget
_BUDGETS = (10**7, 10**9)
_CHUNK_STEPS = 2 * 10**7
_STEP_SECONDS = 2e-8


class SampledMirror(TableRuns):
    """By default the budget is spread over a fixed number of iterations, each larger than the last.

    The paper preset takes the published rollouts until the budget runs out.

    Attributes:
        total: One run's budget of simulator steps.
        logits: [N, M].
        sums: The current iteration's summed returns [N, M].
        counts: Its rollouts so far [N], for each move.
        steps: Each run's mirror steps [N].
        halted: Bool [N], whether the run has finished.
        turn: The next run to roll out.
    """

    reads = frozenset({"lr", "steps", "divergence", "tau", "runs"})
    remembered = (*TableRuns.remembered, "logits", "sums", "counts", "steps", "halted", "turn")

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.divergence = divergence_of(settings)
        self.moves, self.stages = len(self.sampler.cells), 1
        self.allocate(1, 1)
        self.logits, self.sums = np.zeros((2, self.runs, self.moves))
        self.counts, self.steps = np.zeros((2, self.runs), np.int64)
        self.halted, self.turn = np.zeros(self.runs, bool), 0
        steps, lr = settings.at_stage("steps", 0), settings.at_stage("lr", 0)
        tau = 1.0 if settings.tau is None else settings.tau

        sweep = self.moves * math.ceil(6 / (1 - problem.discount))
        self.total: float = settings.max_env_steps or np.clip(_ROLLOUTS * sweep, *_BUDGETS).item()
        if settings.paper:
            self.iterations = steps or math.inf
            size = lr or math.sqrt(math.log(max(problem.actions, 2)))
            self.homotopy = Homotopy(size, problem.discount, 0.5, tau)
            if steps and not settings.max_env_steps:
                self.total = self._published_cost(steps)
        else:
            self.iterations = steps or min(max(int(self.total // sweep), 8), _ITERATIONS)
            low, high = problem.reward_range
            size = lr or 4 / (high - low or theory.reward_bound(problem))
            self.homotopy = Homotopy(size, _GROWTH ** (-1 / self.iterations), 1.5, tau)
        self.seconds = self.runs * self.total * _STEP_SECONDS
        if self.total < (least := self.moves * self._length(0)):
            raise ValueError(
                f"One rollout from each state and action may take {least:,} steps: raise "
                "max_env_steps, or use DynPG."
            )

    def _published_cost(self, steps: int) -> float:
        if steps * math.log(self.problem.discount or 1e-8) < -100:
            raise ValueError(
                f"The published rollouts explode long before {steps} steps: take fewer."
            )
        sizes = (theory.sampled_hpmd_rollouts(self.problem, k) for k in range(steps))
        return self.moves * sum(map(math.prod, sizes))

    def _length(self, step: int) -> int:
        if self.settings.paper:
            return theory.sampled_hpmd_rollouts(self.problem, step)[0]
        wanted = (2 + 4 * (step + 1) / self.iterations) / (1 - self.problem.discount)
        return max(1, int(min(wanted, self.total / (self.moves * self.iterations))))

    def _missing(self, run: int, sweep: int) -> int:
        """The rollouts a move that the iteration still lacks, if each round takes `sweep` steps."""
        step, count = int(self.steps[run]), int(self.counts[run])
        if self.settings.paper:
            return theory.sampled_hpmd_rollouts(self.problem, step)[1] - count
        share = (_GROWTH ** ((step + 1) / self.iterations) - 1) / (_GROWTH - 1)
        return max(int(share * self.total - self.spent[run]) // sweep, 1 - count)

    def _affordable(self, run: int, sweep: int) -> int:
        return int(self.total - self.spent[run]) // sweep

    def advance(self, generator: torch.Generator) -> None:
        """Give the next runs a turn each. The curves get a point when all have had theirs."""
        if not self.points:
            self.record(self.steps)
        enough = self.spent.sum() + _CHUNK_STEPS
        while self.turn < self.runs and self.spent.sum() < enough:
            if not self.halted[self.turn]:
                self._roll_out(self.turn)
            self.turn += 1
        self.step = self.gradient_steps = int(self.steps.max())
        self.env_steps = int(self.spent.max())
        self.write(self.policy)
        if self.turn == self.runs:
            self.turn, self.done = 0, bool(self.halted.all())
            self.stage = int(self.done)
            self.record(self.steps)

    def _roll_out(self, run: int) -> None:
        """Take one run's turn, which ends in a mirror step if the iteration has its rollouts."""
        length, start = self._length(int(self.steps[run])), int(self.spent[run])
        sweep, stream = self.moves * length, self.ranks.own(seeded(self.settings.seed, run, start))
        probabilities = self.sampler.table(self.tables[run, 0], 0.0)
        # Episodes that end early leave steps over, so this may go round many times.
        while (rollouts := min(self._missing(run, sweep), self._affordable(run, sweep))) > 0:
            if self.spent[run] - start >= _CHUNK_STEPS:
                return
            rollouts = min(rollouts, max(_CHUNK_STEPS // sweep, 1))
            own = self.ranks.share(rollouts)
            q, taken = self.sampler.q(probabilities, own, length, draw_seed(stream))
            self.sums[run] += self.ranks.sum(torch.from_numpy(self.sampler.listed(q) * own)).numpy()
            self.counts[run] += rollouts
            self.spent[run] += self.ranks.total(taken)
        count = int(self.counts[run])
        self._update(run, count / (count + max(self._missing(run, sweep), 0)))
        step = int(self.steps[run])
        self.halted[run] = (
            step >= self.iterations or self._affordable(run, self.moves * self._length(step)) < 1
        )

    def _update(self, run: int, share: float) -> None:
        """Step on the mean returns. An iteration cut short takes only its `share` of the step."""
        means = self.sums[run] / max(self.counts[run], 1)
        logits, q = (
            torch.tensor(self.sampler.table(x, -np.inf)) for x in (self.logits[run], means)
        )
        step, keep = self.homotopy.at(int(self.steps[run]))
        logits = mirror_step(logits, q, self.divergence, share * step, keep**share)
        self.logits[run] = self.sampler.listed(logits.numpy())
        self.tables[run, 0] = self.sampler.listed(logits.softmax(1).numpy())
        self.sums[run], self.counts[run] = 0, 0
        self.steps[run] += 1

    @property
    def fraction(self) -> float:
        """The share of the budget that is spent."""
        return 1.0 if self.done else float(self.spent.mean() / self.total)

"""DynAC with a table, on counted transitions."""

import numpy as np
import torch

from dynpg_torch.algorithms.learners.contest import Entry
from dynpg_torch.algorithms.learners.episodic import EPISODES_FOR_TARGET, EpisodicLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.acting import following
from dynpg_torch.estimators.counted_model import CountedModel
from dynpg_torch.estimators.counts import Counts
from dynpg_torch.estimators.exploration import Curious
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import Table, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.updates.greedy import rank_actions

# A policy has improved when the model says that it gained this share of its value.
_WORTHWHILE = 1e-3


class ReplayTable(EpisodicLearner):
    """Each round explores optimistically, then runs every stage exactly on all that was seen.

    The counts judge a policy far more finely than its own few episodes could, so the policy
    handed over is the one that is best under them.

    Attributes:
        counts: The transitions seen.
        record: The actions [T, S] of the last policy that made progress.
        explored: How many different moves had been tried by then.
    """

    remembered = (*EpisodicLearner.remembered, "counts", "record", "explored")
    largest_round = 50_000

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        states, actions = int(problem.observation_space.n), int(problem.action_space.n)
        table = Table(states, actions, problem.horizon).requires_grad_(False)
        self.policy = make_policy(problem, table)
        self.counts = Counts(states, actions, problem.horizon is not None)
        self.record = np.zeros((problem.horizon or 1, states), np.int32)
        self.explored = 0
        self._model: CountedModel | None = None

    def restore(self, snapshot: dict) -> None:
        """Take up a snapshot. The model is built again from its counts."""
        super().restore(snapshot)
        self._model = None

    def _fit(self) -> CountedModel:
        if self._model is None:
            self._model = CountedModel(self.counts, self.problem.horizon, self.problem.discount)
        return self._model

    def _count(self, parts: list[Visits]) -> Visits:
        visits = Visits.joined(parts)
        self.counts.add(visits)
        self._model = None
        return visits

    def train_round(self, generator: torch.Generator) -> None:
        """Gather a round of episodes, and make the policy greedy in the new model."""
        if len(self.counts.keys):
            model = self._fit()
            (hopes, prize), tried = model.hopeful(), model.tried
            prize -= min(model.value, 0)
        else:
            hopes = np.zeros((1, *self.counts.legal.shape))
            tried = hopes.astype(int)
            prize = 1.0
        behaviour = Curious(hopes, tried, prize, self.ranks.own(generator))
        self._count(self.play(behaviour, generator, self.round_steps))

        model = self._fit()
        rank_actions(self.policy.network, torch.from_numpy(model.q))
        self.stage += len(model.q)
        self.gradient_steps += len(model.q)
        self.curves["value"] = model.value
        explored = int(np.count_nonzero(model.tried))
        gain = model.value - model.value_of(self.record)
        if explored > self.explored or gain > _WORTHWHILE * abs(model.value) + 1e-6 * model.span:
            self.progressed, self.explored = self.env_steps, explored
            self.record = model.q.argmax(2).astype(np.int32)
        if self.settings.target_return is not None:
            self.done = self._earns(self.settings.target_return, generator)

    def _earns(self, target: float, generator: torch.Generator) -> bool:
        """Whether greedy episodes show the target to be met. It gives up once they fall short."""
        trials = Entry(0, {})
        while trials.count < 10 * EPISODES_FOR_TARGET and self.budget > 0:
            parts = self.play(following(self.policy), generator, self.round_steps / 5)
            plain = self.returns(self._count(parts))[1]
            trials.record(plain, plain)
            self.curves["return"] = trials.plain
            if trials.plain < target:
                break
            error = trials.squares**0.5 / max(trials.count, 1)
            if trials.count >= EPISODES_FOR_TARGET and trials.plain - 2 * error >= target:
                return True
        return False

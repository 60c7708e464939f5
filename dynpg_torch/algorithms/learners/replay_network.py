"""DynAC with networks, on replayed transitions."""

import math
from typing import Any

import torch
from torch import Tensor

from dynpg_torch.algorithms.learners.actor_critic import NETWORK_SETTINGS, TIMED, ActorCritic
from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.exploration import Wandering
from dynpg_torch.estimators.replay import Replay
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import make_policy
from dynpg_torch.problems.environment import GymnasiumProblem

_STAGES = 20
_FEWEST_STEPS, _MOST_STEPS, _ROWS_A_STEP = 16, 128, 30
_FORESIGHT = 1.2
_TRIAL_EVERY = 3


class ReplayNetwork(ContestedLearner):
    """Each round shapes the critic's features, runs stages, moves the actor, and plays episodes.

    Attributes:
        replay: The episodes kept.
        lost: Whether every step so far has paid the same, and no episode has ended.
    """

    reads = ContestedLearner.reads | NETWORK_SETTINGS
    remembered = (*ContestedLearner.remembered, "replay", "lost")

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        timed = (problem.horizon or math.inf) <= TIMED
        self.pair = ActorCritic(problem, settings, problem.horizon if timed else None)
        self.begin(make_policy(problem, self.pair.actor))
        self.replay, self.lost = Replay(), False

    def remember(self, visits: Visits, generator: torch.Generator) -> None:
        """Store the episodes."""
        self.replay.add(visits, generator)

    def learn(self, generator: torch.Generator) -> None:
        """Train on the replay, then play the result, greedily in every third episode."""
        blind = self.replay.visits is None
        if self.replay.visits is not None:
            self._train(self.replay.visits, generator)

        def explores(number: Any) -> Any:
            return (number % _TRIAL_EVERY > 0) | blind

        behaviour = Wandering(self.actor, self.ranks.own(generator), explores, self.lost, blind)
        parts = self.play(behaviour, generator, self.round_steps)
        trials = [part.episodes(~explores(torch.arange(len(part.lengths)))) for part in parts]
        if not blind:
            self.enter(Visits.joined(trials))
        self.remember(Visits.joined(parts), generator)

    def _discount(self) -> float:
        """Look no further ahead than the data can support, and further as they grow."""
        if self.pair.horizon:
            return self.problem.discount
        steps = min(_FORESIGHT * max(self.env_steps, 1000) ** 0.5, self.problem.horizon or math.inf)
        return min(self.problem.discount, 1 - 1 / steps)

    def _train(self, visits: Visits, generator: torch.Generator) -> None:
        steps = min(max(self.round_steps // _ROWS_A_STEP, _FEWEST_STEPS), _MOST_STEPS)
        descent = self.pair.descent(self.stage, steps)
        rewards = self._rewards(visits)
        self.pair.improve(visits, rewards, self._discount(), _STAGES, descent, generator)
        self.stage += _STAGES
        self.gradient_steps += _STAGES + descent.taken
        self.curves["gradient_norm"] = descent.gradient_norm

    def _rewards(self, visits: Visits) -> Tensor:
        """The rewards [n]. While they say nothing, unusual observations earn a little more."""
        least, most = torch.aminmax(visits.reward[visits.moves])
        self.lost = bool(least == most) and not bool(visits.terminal.any())
        if not self.lost:
            return visits.reward
        features = self.actor.observations.features(visits.x).flatten(1)
        std, mean = torch.std_mean(features, 0, correction=0)
        novelty = ((features - mean) / std.clamp_min(1e-12)).square().mean(1).sqrt().roll(-1)
        return visits.reward + novelty * (0.1 * (float(least.abs()) or 1.0))

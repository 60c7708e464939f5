"""DynAC with networks, on replayed transitions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dynpg_torch.algorithms.learners.actor_critic import (
    NETWORK_SETTINGS,
    ActorCritic,
    policy_horizon,
)
from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.exploration import Wandering
from dynpg_torch.estimators.replay import Replay
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import DiscreteActions, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem

_STAGES = 20
_FEWEST_STEPS, _MOST_STEPS, _ROWS_A_STEP = 8, 200, 20
# The peak of a parabola asks more of the features than the best of a few actions does.
_BOX_EFFORT = 3
_FORESIGHT = 1.4
_TRIAL_SHARE = 0.25
_CURIOSITY = 0.1


class ReplayNetwork(ContestedLearner):
    """Each round shapes the critic's features, runs stages, moves the actor, and plays episodes.

    Attributes:
        replay: The episodes kept.
        lost: Whether no episode has ended yet, and no reward has depended on the state.
        explored: The steps spent exploring.
    """

    reads = ContestedLearner.reads | NETWORK_SETTINGS
    remembered = (*ContestedLearner.remembered, "replay", "lost", "explored")

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.pair = ActorCritic(problem, settings, policy_horizon(problem.horizon))
        self.begin(make_policy(problem, self.pair.actor))
        self.replay, self.lost, self.explored = Replay(), True, 0

    def remember(self, visits: Visits, generator: torch.Generator) -> None:
        """Store the episodes."""
        self.replay.add(visits, generator)

    def learn(self, generator: torch.Generator) -> None:
        """Explore, train on the replay, and try the result if trials have not had their share."""
        blind = self.replay.visits is None
        behaviour = Wandering(self.actor, self.ranks.own(generator), self.lost and not blind, blind)
        parts = self.play(behaviour, generator, self.round_steps, self.learning_budget)
        self.explored += sum(len(part.moves) for part in parts)
        self._train(self.replay.add(Visits.joined(parts), generator), generator)
        # Greedy episodes teach little, and a good policy's may be far longer than the rest.
        spare = self.explored >= (1 - _TRIAL_SHARE) * self.env_steps
        if spare or self.round_steps >= self.length or self.learning_budget <= 0:
            self.enter(generator, self.round_steps * _TRIAL_SHARE)

    def _discount(self) -> float:
        """Look no further ahead than the data can support, and further as they grow."""
        if self.pair.horizon:
            return self.problem.discount
        steps = min(_FORESIGHT * max(self.env_steps, 1000) ** 0.5, self.problem.horizon or math.inf)
        return min(self.problem.discount, 1 - 1 / steps)

    def _train(self, visits: Visits, generator: torch.Generator) -> None:
        effort = 1 if isinstance(self.actor.actions, DiscreteActions) else _BOX_EFFORT
        steps = min(max(effort * self.round_steps // _ROWS_A_STEP, _FEWEST_STEPS), _MOST_STEPS)
        descent = self.pair.descent(self.stage, steps)
        rewards = self._rewards(visits)
        self.pair.improve(visits, rewards, self._discount(), _STAGES, descent, generator)
        self.stage += _STAGES
        self.gradient_steps += _STAGES + descent.taken
        self.curves["gradient_norm"] = descent.gradient_norm

    def _rewards(self, visits: Visits) -> Tensor:
        """The rewards [n]. While they say nothing, unusual observations earn a little more."""
        least, most = torch.aminmax(visits.reward[visits.moves])
        self.lost = self.lost and not visits.terminal.any() and self._pays_for_effort_only(visits)
        if not self.lost or least < most:
            return visits.reward
        features = self.actor.observations.features(visits.x).flatten(1)
        std, mean = torch.std_mean(features, 0, correction=0)
        novelty = ((features - mean) / std.clamp_min(1e-12)).square().mean(1).sqrt().roll(-1)
        return visits.reward + novelty * (_CURIOSITY * (float(least.abs()) or 1.0))

    def _pays_for_effort_only(self, visits: Visits) -> bool:
        """Whether the action alone, such as its squared size, explains every reward."""
        head, moves = self.actor.actions, visits.moves
        if isinstance(head, DiscreteActions):
            terms = one_hot(visits.action[moves], head.n).double()
        else:
            actions = head.to_space(visits.action[moves]).reshape(len(moves), -1).double()
            terms = torch.cat([actions[:, :1] ** 0, actions, actions.abs(), actions**2], 1)
        rewards = visits.reward[moves]
        fitted = terms @ (torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (rewards @ terms))
        return bool((fitted - rewards).abs().max() <= 1e-4 * rewards.abs().max())

"""DynAC with networks, on replayed transitions."""

import math

import torch
from torch import Tensor

from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.action_critic import ActionCritic, Backup, spread_network
from dynpg_torch.estimators.exploration import Wandering
from dynpg_torch.estimators.readouts import DiscreteReadout, QuadraticReadout, Readout
from dynpg_torch.estimators.replay import Replay
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import GaussianActions, Network, make_network, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.updates.descent import Descent
from dynpg_torch.updates.greedy import copy_logits, imitate_actions, imitate_values

_HIDDEN, _ACTOR_HIDDEN = (64, 128), (64, 64)
_STAGES, _BATCH, _RATE, _ACTOR_RATE = 20, 256, 0.004, 0.01
_FEWEST_STEPS, _MOST_STEPS, _ROWS_A_STEP = 16, 128, 30
# Up to this horizon the policy depends on time. Past it, one policy serves every step.
TIMED = 100
_FORESIGHT = 1.2
_TRIAL_EVERY = 3


class ReplayNetwork(ContestedLearner):
    """Each round plays episodes, shapes the critic's features, runs stages, and moves the actor.

    Attributes:
        replay: The episodes kept.
        lost: Whether every step so far has paid the same, and no episode has ended.
    """

    reads = ContestedLearner.reads | {"hidden", "activation", "lr", "steps", "batch_size"}
    remembered = (*ContestedLearner.remembered, "replay", "lost")

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        observations, head = self.environments.observations, self.environments.head
        spreads = head.n if isinstance(head, GaussianActions) else 0
        own = not isinstance(settings.policy, str)
        self.horizon = problem.horizon if not own and (problem.horizon or math.inf) <= TIMED else None
        shape = (settings.hidden or _HIDDEN, settings.activation or "relu", self.horizon)
        self.critic = ActionCritic(observations, 1 + 2 * spreads if spreads else head.n, *shape)
        if own:
            network = make_network(problem, settings.policy)  # type: ignore[arg-type]
        else:
            hidden = settings.hidden or (_ACTOR_HIDDEN if spreads else _HIDDEN)
            network = spread_network(observations, head.n, hidden, *shape[1:], spreads)
        self.copies_critic = not own and not spreads
        self.begin(make_policy(problem, network.cpu()))
        self.replay, self.lost = Replay(), False

    def remember(self, visits: Visits, generator: torch.Generator) -> None:
        """Store the episodes."""
        self.replay.add(visits, generator)

    def learn(self, generator: torch.Generator) -> None:
        """Train on the replay, then play the result, greedily in every third episode."""
        blind = self.replay.visits is None
        if self.replay.visits is not None:
            self._train(self.replay.visits, generator)

        def explores(number):  # type: ignore[no-untyped-def]
            return (number % _TRIAL_EVERY > 0) | blind

        behaviour = Wandering(self.actor, self.ranks.own(generator), explores, self.lost, blind)
        parts = self.play(behaviour, generator, self.round_steps)
        trials = [part.episodes(~explores(torch.arange(len(part.lengths)))) for part in parts]
        if not blind:
            self.enter(Visits.joined(trials))
        self.remember(Visits.joined(parts), generator)

    def _discount(self) -> float:
        """Look no further ahead than the data can support, and further as they grow."""
        if self.horizon:
            return self.problem.discount
        steps = min(_FORESIGHT * max(self.env_steps, 1000) ** 0.5, self.problem.horizon or math.inf)
        return min(self.problem.discount, 1 - 1 / steps)

    def _train(self, visits: Visits, generator: torch.Generator) -> None:
        head, critic, settings = self.actor.actions, self.critic, self.settings
        readout: Readout = (
            QuadraticReadout(visits, head)
            if isinstance(head, GaussianActions)
            else DiscreteReadout(visits)
        )
        outputs = critic.outputs(visits)
        critic.network.fit_scaler(visits.x)
        inputs = critic.network.inputs(visits.x, visits.t)
        backup = Backup(visits, readout, self._rewards(visits, inputs), self._discount(), self.horizon)

        steps = min(max(self.round_steps // _ROWS_A_STEP, _FEWEST_STEPS), _MOST_STEPS)
        steps = settings.at_stage("steps", self.stage) or steps
        batch = settings.batch_size or _BATCH
        descent = Descent(steps, batch, settings.at_stage("lr", self.stage) or _RATE)
        rows = visits.moves[torch.randint(len(visits.moves), (steps * batch,), generator=generator)]
        if self.stage:
            critic.shape_features(inputs, rows, backup(outputs), readout, descent)
        outputs = critic.run_stages(inputs, outputs, backup, _STAGES)
        self._move_actor(visits, rows, outputs, readout, descent)
        self.stage += _STAGES
        self.gradient_steps += _STAGES + descent.taken
        self.curves["gradient_norm"] = descent.gradient_norm

    def _rewards(self, visits: Visits, inputs: Tensor) -> Tensor:
        """The rewards [n]. While they say nothing, unusual observations earn a little more."""
        least, most = torch.aminmax(visits.reward[visits.moves])
        self.lost = bool(least == most) and not bool(visits.terminal.any())
        if not self.lost or not inputs.is_floating_point():
            return visits.reward
        novelty = inputs.flatten(1).square().mean(1).sqrt().roll(-1)
        return visits.reward + novelty * (0.1 * (float(least.abs()) or 1.0))

    def _move_actor(
        self, visits: Visits, rows: Tensor, outputs: Tensor, readout: Readout, descent: Descent
    ) -> None:
        network, head = self.actor.network, self.actor.actions
        assert isinstance(network, Network)
        if self.copies_critic:
            copy_logits(network, self.critic.network, outputs)
            return
        network.fit_scaler(visits.x)
        inputs = network.inputs(visits.x[rows], visits.t[rows])
        descent.rate *= _ACTOR_RATE / _RATE
        if isinstance(readout, DiscreteReadout):
            imitate_values(network, inputs, readout.legal(outputs).T[rows], descent)
        elif isinstance(head, GaussianActions):
            best = (readout.centre + readout.radius * readout.peaks(outputs[:, rows])).T
            stakes = outputs[1:, rows].abs().sum(0)
            imitate_actions(network, head, inputs, best, stakes, descent)

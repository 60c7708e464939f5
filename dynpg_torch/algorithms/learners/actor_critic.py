"""A network critic, and an actor that is moved to the critic's best actions."""

from typing import Any

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.action_critic import ActionCritic, Backup, spread_network
from dynpg_torch.estimators.readouts import DiscreteReadout, QuadraticReadout, Readout
from dynpg_torch.estimators.visits import Visits
from dynpg_torch.policies import GaussianActions, Network, make_network
from dynpg_torch.policies.actions import actions_of
from dynpg_torch.policies.observations import observations_of
from dynpg_torch.updates.descent import Descent
from dynpg_torch.updates.greedy import copy_logits, imitate_actions, imitate_values

NETWORK_SETTINGS = frozenset({"hidden", "activation", "lr", "steps", "batch_size"})
_TIMED = 100
_HIDDEN, _ACTOR_HIDDEN = (64, 128), (64, 64)
_BATCH, _RATE, _ACTOR_RATE = 256, 0.016, 0.01


def policy_horizon(horizon: int | None) -> int | None:
    """The horizon, if it is short enough for the policy to depend on time."""
    return horizon if horizon is not None and horizon <= _TIMED else None


class ActorCritic(nn.Module):
    """Fits Q to episodes, then the actor to Q.

    Args:
        problem: Gives the spaces.
        settings: The networks' shapes, and the size of a fit.
        horizon: If given, the critic also depends on the time step, as does an MLP actor.
    """

    started: Tensor

    def __init__(self, problem: Any, settings: Settings, horizon: int | None) -> None:
        super().__init__()
        self.settings, self.horizon = settings, horizon
        self.head = actions_of(problem.action_space)
        observations, n = observations_of(problem.observation_space), self.head.n
        spreads = n if isinstance(self.head, GaussianActions) else 0
        activation = settings.activation or "tanh"
        width = 1 + 2 * n if spreads else n
        self.critic = ActionCritic(
            observations, width, settings.hidden or _HIDDEN, activation, horizon
        )
        if isinstance(settings.policy, nn.Module):
            self.actor = make_network(problem, settings.policy).cpu()
        else:
            hidden = settings.hidden or (_ACTOR_HIDDEN if spreads else _HIDDEN)
            self.actor = spread_network(observations, n, hidden, activation, horizon, spreads)
        self.copies_critic = isinstance(settings.policy, str) and not spreads
        self.register_buffer("started", torch.tensor(False))

    def descent(self, stage: int, steps: int) -> Descent:
        """The size of a fit: the user's settings for `stage`, or else `steps` steps."""
        at_stage = self.settings.at_stage
        batch = self.settings.batch_size or _BATCH
        return Descent(at_stage("steps", stage) or steps, batch, at_stage("lr", stage) or _RATE)

    def values(self, visits: Visits) -> Tensor:
        """The best Q [n] at each row."""
        return self._readout(visits).best(self.critic.outputs(visits))[0]

    def improve(
        self,
        visits: Visits,
        rewards: Tensor,
        discount: float,
        stages: int,
        descent: Descent,
        generator: torch.Generator,
    ) -> None:
        """Shape the critic's features, run `stages` stages on `rewards` [n], and move the actor."""
        critic, readout = self.critic, self._readout(visits)
        outputs = critic.outputs(visits)
        critic.network.fit_scaler(visits.x)
        inputs = critic.inputs(visits)
        backup = Backup(visits, readout, rewards, discount, self.horizon)
        count = descent.steps * descent.batch
        rows = visits.moves[torch.randint(len(visits.moves), (count,), generator=generator)]
        # Before its first stage the critic is all zeros, and its targets say little.
        if self.started:
            critic.shape_features(inputs, rows, backup(outputs), readout, descent)
        else:
            critic.whiten(inputs)
            self.started.fill_(True)
        outputs = critic.run_stages(inputs, outputs, backup, stages)
        self._move_actor(visits, rows, outputs, readout, descent)

    def _readout(self, visits: Visits) -> Readout:
        if isinstance(self.head, GaussianActions):
            return QuadraticReadout(visits, self.head)
        return DiscreteReadout(visits)

    def _move_actor(
        self, visits: Visits, rows: Tensor, outputs: Tensor, readout: Readout, descent: Descent
    ) -> None:
        network = self.actor
        assert isinstance(network, Network)
        if self.copies_critic:
            copy_logits(network, self.critic.network, outputs)
            return
        network.fit_scaler(visits.x)
        inputs = network.inputs(visits.x[rows], visits.t[rows])
        descent.rate *= _ACTOR_RATE / _RATE
        if isinstance(readout, DiscreteReadout):
            imitate_values(network, inputs, readout.legal(outputs).T[rows], descent)
        elif isinstance(self.head, GaussianActions):
            best = (readout.centre + readout.radius * readout.peaks(outputs[:, rows])).T
            stakes = outputs[1:, rows].abs().sum(0)
            imitate_actions(network, self.head, inputs, best, stakes, descent)

"""SimPG, PG and NPG in an environment: one policy, stepped on whole episodes from `reset`."""

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.contested import ContestedLearner
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.acting import following
from dynpg_torch.estimators.critic import neural_critic
from dynpg_torch.estimators.visits import Visits, running_sums
from dynpg_torch.policies import Network, Table, make_network, make_policy
from dynpg_torch.problems.environment import GymnasiumProblem
from dynpg_torch.updates.batch import Batch
from dynpg_torch.updates.descent import Descent, trainable
from dynpg_torch.updates.gradient import descend
from dynpg_torch.updates.natural import natural_step

_HIDDEN, _TRACE = (64, 64), 0.9
_BASELINE_STEPS, _BASELINE_BATCH, _BASELINE_RATE, _BASELINE_TRACE = 24, 256, 0.005, 0.98
_STEPS, _RATE, _TABLE_RATE, _MAX_KL = 20, 0.002, 0.1, 0.05
_CLIP = 0.2
_TRIAL_EVERY = 2


class WholeEpisodes(ContestedLearner):
    """Each round samples episodes, fits a baseline, and steps the policy within a KL limit.

    NPG takes one natural step. SimPG and PG take Adam steps on PPO's clipped objective.

    Attributes:
        baseline: The value of a state, and of the time step if there is a horizon.
        common: For a table with a horizon, a round's change [S, A] to all time steps alike. Each
            step's own logits see few samples, so they move more slowly.
    """

    reads = ContestedLearner.reads | {"hidden", "activation", "lr", "batch_size"}
    remembered = (*ContestedLearner.remembered, "optimiser")
    patience, largest_round = 50_000, 2000

    def __init__(self, problem: GymnasiumProblem, settings: Settings) -> None:
        super().__init__(problem, settings)
        assert settings.policy is not None
        hidden, horizon = settings.hidden or _HIDDEN, problem.horizon
        network = make_network(problem, settings.policy, hidden, settings.activation, horizon)
        self.begin(make_policy(problem, network.cpu()))
        self.baseline = neural_critic(self.environments.observations, "mlp", hidden, horizon)
        self.optimiser = torch.optim.Adam(trainable(self.actor))
        self.common: Tensor | None = None
        if isinstance(network, Table) and horizon is not None:
            self.common = nn.Parameter(torch.zeros_like(network.logits[0]))
            self.optimiser.add_param_group({"params": [self.common]})

    def learn(self, generator: torch.Generator) -> None:
        """Take one round's step, and now and then enter the policy in the contest."""
        behaviour = following(self.actor, self.ranks.own(generator))
        steps = self.settings.batch_size or self.round_steps
        visits = Visits.joined(self.play(behaviour, generator, min(steps, self.budget)))
        batch = self._batch(visits, generator)
        if not self.step and isinstance(self.actor.network, Network):
            self.actor.network.fit_scaler(visits.x)
        lr = self.settings.at_stage("lr", 0)
        if self.settings.algorithm == "NPG":
            self.curves["gradient_norm"] = natural_step(self.actor, batch, lr or torch.inf, _MAX_KL)
            self.gradient_steps += 1
        else:
            self._ascend(batch, lr or (_TABLE_RATE if self.settings.policy == "tabular" else _RATE))
        self.step += 1
        if self.step % _TRIAL_EVERY == 0 or self.learning_budget <= 0:
            self.enter(generator, steps / 2)

    def _batch(self, visits: Visits, generator: torch.Generator) -> Batch:
        """The moves with their standardised advantages. The baseline is refitted afterwards."""
        problem, moves = self.problem, visits.moves
        discount = problem.discount
        ended = visits.terminal | (visits.last & ~visits.cut & (problem.horizon is not None))
        t = visits.clock
        values = self.baseline(visits.x, t) * ~ended * bool(self.step)
        errors = (visits.reward + discount * values.roll(-1) - values) * ~visits.last
        advantages, targets = (
            running_sums(errors, discount * trace * (~visits.last).double(), self.length)
            for trace in (_TRACE if self.step else 1.0, _BASELINE_TRACE)
        )
        rows = moves[torch.randperm(len(moves), generator=generator)]
        descent = Descent(_BASELINE_STEPS, _BASELINE_BATCH, _BASELINE_RATE)
        self.baseline.fit(visits.x[rows], (values + targets)[rows], descent, t[rows])
        std, mean = torch.std_mean(advantages[moves], correction=0)
        q = (advantages[moves] - mean) / std.clamp_min(1e-12)
        mask = None if visits.legal is None else visits.legal[moves]
        return Batch(visits.x[moves], q, t[moves], None, visits.action[moves], mask)

    def _ascend(self, batch: Batch, rate: float) -> None:
        def log_probs() -> Tensor:
            assert batch.actions is not None
            outputs = batch.outputs(self.actor)
            if self.common is not None:
                outputs = outputs + self.common[batch.x]
            return self.actor.actions.log_prob(outputs, batch.actions)

        self.optimiser.param_groups[0]["lr"] = rate
        if self.common is not None:
            self.optimiser.param_groups[1]["lr"] = rate
            self.optimiser.param_groups[0]["lr"] = rate / self.length**0.5
        before = log_probs().detach()
        for _ in range(_STEPS):
            shift = log_probs() - before
            if (shift.expm1() - shift).mean() > _MAX_KL:
                break
            # A move whose chance has changed enough in the right direction pulls no further.
            ratio = shift.exp()
            loss = -(ratio * batch.q).minimum(ratio.clamp(1 - _CLIP, 1 + _CLIP) * batch.q).mean()
            self.curves["gradient_norm"] = descend(loss, self.optimiser)
            self.gradient_steps += 1
        if self.common is not None and isinstance(table := self.actor.network, Table):
            table.logits.add_(self.common.data)
            self.common.data.zero_()

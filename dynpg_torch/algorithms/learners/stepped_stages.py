"""DynPG, DynNPG and DynAC on a simulator, with a fresh sample for every inner step."""

import copy
import math
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from dynpg_torch.algorithms.learners.simulated_steps import SimulatedSteps
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.choices import choices_for, usual_width
from dynpg_torch.estimators.rollin import roll_in
from dynpg_torch.estimators.trajectories import Step, walk
from dynpg_torch.policies import MLP, Stack, Table, make_policy
from dynpg_torch.policies.stack import frozen_copy
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import apply
from dynpg_torch.runtime.seeds import draw_seed
from dynpg_torch.updates.batch import Batch
from dynpg_torch.updates.descent import Descent

_STEPS = {"gradient": 200, "natural": 30, "mirror": 10}
_BATCH, _STEPS_A_CHUNK, _NEGLIGIBLE = 1024, 25, 0.01
_CRITIC_BATCHES, _CRITIC_STEPS, _CRITIC_RATE = 16, 200, 0.01
_SECONDS_A_CALL = 3e-4
# The mean range of a state's logits when a stage starts.
_SOFT_GAP = 1.0


class SteppedStages(SimulatedSteps):
    """The published loop: sample a state, an action and a return, and take one step.

    States come from `sample_states` or a random roll-in, and frozen policies act stochastically.
    The paper preset starts each stage afresh and has no baseline; otherwise a stage starts from
    the last one's policy, softened, and Q is centred.
    """

    reads = SimulatedSteps.reads | {"stages", "critic"}

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings, None)
        if problem.horizon is not None and settings.stages is not None:
            raise ValueError("The horizon sets the number of stages: leave out stages.")
        self.stages = stages = settings.stages or episode_length(problem, _NEGLIGIBLE)
        self.critic = self.new_critic()
        self.start: Any = copy.deepcopy(self.live.network)
        stack = make_policy(problem, Stack([frozen_copy(self.start)], problem.horizon))
        if problem.horizon is None:
            self.policy = make_policy(problem, frozen_copy(self.start))
            self.stack = stack if self.critic is None else None
        else:
            self.policy = stack
        depth = (stages + 1) / 2 if self.critic is None else 1
        steps = stages * self._steps()
        # Each state may also take two steps of a roll-in for every time step before it.
        affordable = self.budget / (steps * (depth + stages) + stages * self._critic_cost(stages))
        self.batch = settings.batch_size or int(max(min(_BATCH, affordable), 2))
        self.seconds = steps * depth * _SECONDS_A_CALL

    def _steps(self) -> int:
        return self.settings.at_stage("steps", self.stage) or _STEPS[self.update]

    def _critic_cost(self, stages: int) -> int:
        return 0 if self.critic is None else _CRITIC_BATCHES * (stages + 1)

    @property
    def _frozen(self) -> Stack | None:
        stack = self.policy if self.problem.horizon else self.stack
        return stack and stack.network  # type: ignore[return-value]

    def paper_rate(self) -> float:
        """The step sizes of Klein 2024, Theorems 4.24, 5.18 and 5.27."""
        reach = sum(self.problem.discount**k for k in range(self.stage + 1))
        return (0.5 if self.update == "gradient" else math.log(max(self.stepper.head.n, 2))) / reach

    def train_chunk(self, generator: torch.Generator) -> None:
        """Take some of the stage's steps, and freeze it after the last."""
        t = 0 if self.problem.horizon is None else self.problem.horizon - 1 - self.stage
        total, own = self._steps(), self.ranks.own(generator)
        count, n = min(_STEPS_A_CHUNK, total - self.step), self.share(self.batch)
        states = self._states(count * n, t, own)
        if not self.step:
            self.optimizer_state = []
            if self.settings.paper:
                self.live.network.load_state_dict(self.start.state_dict())
            x = self.ranks.gather(self.stepper.look(states, t).x)
            self.fit_scalers(x)
            if self.stage and not self.settings.paper:
                self._soften(x)
        for state in states.split(n):
            first, q = self._returns(state, t, own)
            batch = self.pooled(Batch(first.view.x, q, t, None, first.raw, first.view.mask))
            if not self.settings.paper:
                batch = replace(batch, q=batch.q - batch.q.mean())
            self.take_step(batch, self.step / total, generator)
        if self.step == total:
            self._freeze(t, own)

    @torch.no_grad()
    def _soften(self, x: Tensor) -> None:
        """Keep the last stage's preferences but not its certainty, which would stall this one."""
        network: Any = self.live.network
        if not self.discrete:
            network.log_std.copy_(self.start.log_std)
            return
        logits = apply(network, x)
        factor = _SOFT_GAP / max(float((logits.amax(1) - logits.amin(1)).mean()), _SOFT_GAP)
        if isinstance(network, Table):
            network.logits.mul_(factor)
        elif isinstance(network.body, MLP):
            for parameter in network.body.layers[-1].parameters():
                parameter.mul_(factor)
        else:
            # The user's module has no known last layer to scale.
            network.body.load_state_dict(self.start.body.state_dict())

    def _states(self, n: int, t: int, generator: torch.Generator) -> Tensor:
        given = self.problem.sample_states(n, t, generator)
        if given is not None:
            return given
        head = self.stepper.head
        choices = choices_for(head, usual_width(head), head.n)
        with self.sampling():
            if self.problem.horizon is not None:
                paths = roll_in(self.stepper, choices, None, 1.0, n, draw_seed(generator))
                states = next(islice(paths, t, None))
            else:
                length = min(max(episode_length(self.problem, 1 / math.e), 2), n)
                width = math.ceil(n / length)
                paths = roll_in(self.stepper, choices, None, 1.0, width, draw_seed(generator))
                states = torch.cat(list(islice(paths, length)))
        return states[torch.randperm(len(states), generator=generator)[:n]]

    def _returns(self, state: Tensor, t: int, generator: torch.Generator) -> tuple[Step, Tensor]:
        """The first step of episodes that `live` starts and the future ends, and their returns."""
        frozen, depth = self._frozen, self.stage if self.critic is None else 0

        def network_at(now: int) -> nn.Module:
            if now == t or frozen is None:
                return self.live.network
            return frozen.networks[self.stage - (now - t)]

        q, discount = torch.zeros(len(state), dtype=torch.float64), self.problem.discount
        with self.sampling():
            times = range(t, t + 1 + depth)
            steps = list(walk(self.stepper, network_at, state, times, draw_seed(generator)))
        for step in steps:
            q.index_add_(0, step.rows, step.rewards, alpha=discount ** (step.t - t))
        self.note_rewards(torch.cat([step.rewards for step in steps]))
        if self.critic is not None and self.stage:
            after = self.stepper.look(steps[0].after, t + 1)
            q += discount * self.critic(after.x) * steps[0].running
        return steps[0], q

    def _freeze(self, t: int, generator: torch.Generator) -> None:
        if (frozen := self._frozen) is not None:
            frozen.push(self.live.network)
        if self.problem.horizon is None:
            self.policy.network.load_state_dict(self.live.network.state_dict())
        self.done = self.stage + 1 == self.stages
        if self.critic is not None and not self.done:
            states = self._states(_CRITIC_BATCHES * self.share(self.batch), t, generator)
            first, q = self._returns(states, t, generator)
            descent = Descent(_CRITIC_STEPS, _BATCH, _CRITIC_RATE)
            self.critic.fit(self.ranks.gather(first.view.x), self.ranks.gather(q), descent)
        self.stage, self.step = self.stage + 1, 0

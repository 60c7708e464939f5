"""SimPG, PG, NPG and HPMD on a simulator: one policy, stepped on whole episodes."""

import math
from dataclasses import replace

import torch

from dynpg_torch.algorithms.learners.simulated import HIDDEN
from dynpg_torch.algorithms.learners.simulated_steps import SimulatedSteps
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.critic import neural_critic
from dynpg_torch.estimators.trajectories import Step, advantages_along, walk
from dynpg_torch.problems.problem import episode_length
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import joined
from dynpg_torch.runtime.seeds import draw_seed
from dynpg_torch.updates.batch import Batch
from dynpg_torch.updates.descent import Descent

_STEPS = {"gradient": 400, "natural": 100, "mirror": 60}
_VISITS, _FEWEST, _MOST = 16_384, 32, 2048
_NEGLIGIBLE, _TRACE = 0.02, 0.9
_BASELINE_STEPS, _BASELINE_BATCH, _BASELINE_RATE = 12, 1024, 0.01
_STEPS_A_CHUNK = 4


class SimulatedEpisodes(SimulatedSteps):
    """With a horizon, the policy and its baseline are given the time step.

    The paper preset has no baseline: it weighs each action by the sampled return after it.

    Attributes:
        baseline: The value of a state, fitted after each step.
        length: The steps of an episode: the horizon, or until the discount is negligible.
    """

    reads = SimulatedSteps.reads | {"entropy", "tau", "critic"}

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings, problem.horizon)
        if settings.critic == "tabular" or (settings.paper and settings.critic is not None):
            raise ValueError(
                "The baseline is a network, and the paper preset has none: leave out critic."
            )
        self.policy, self.stages = self.live, 1
        self.baseline = None
        if not settings.paper:
            kind = "mlp" if settings.critic is None else settings.critic
            self.baseline = neural_critic(
                self.stepper.observations, kind, settings.hidden or HIDDEN, problem.horizon
            )
        self.length = episode_length(problem, _NEGLIGIBLE)
        self.total = settings.at_stage("steps", 0) or _STEPS[self.update]
        usual = min(max(_VISITS // self.length, _FEWEST), _MOST)
        affordable = max(self.budget / self.total / self.length, 4)
        self.episodes = settings.batch_size or int(min(usual, affordable))

    @property
    def fraction(self) -> float:
        """The share of the steps, or of the budget, that is spent."""
        return max(super().fraction, self.step / self.total)

    def paper_rate(self) -> float:
        """The step sizes of Klein 2024, Theorems 4.15 and 3.21, and of stochastic HPMD."""
        actions = max(self.stepper.head.n, 2)
        if self.update == "mirror":
            return math.sqrt(math.log(actions))
        if self.problem.horizon is not None:
            return 1 / (5 * self.length**2)
        if self.update == "natural":
            return math.log(actions) * (1 - self.problem.discount)
        return (1 - self.problem.discount) ** 2 / (2 - 1 / actions)

    def train_chunk(self, generator: torch.Generator) -> None:
        """Take a few steps, each on fresh episodes."""
        for _ in range(min(_STEPS_A_CHUNK, self.total - self.step)):
            own, progress = self.ranks.own(generator), self.fraction
            with self.sampling():
                state = self.problem.reset(self.share(self.episodes), own)
                times = range(self.length)
                steps = list(
                    walk(self.stepper, lambda t: self.live.network, state, times, draw_seed(own))
                )
            batch = self._batch(steps, generator)
            if not self.step:
                # The policy's last layer starts at 0, so new scaling leaves its actions alone.
                self.fit_scalers(batch.x)
            self.take_step(batch, progress, generator)
        self.done = self.step == self.total
        self.stage = int(self.done)

    def _batch(self, steps: list[Step], generator: torch.Generator) -> Batch:
        discount, last = self.problem.discount, steps[-1]
        view = joined([s.view for s in steps])
        x, rewards = view.x, torch.cat([s.rewards for s in steps])
        t = torch.cat([torch.full_like(s.rows, s.t) for s in steps])
        weights = discount ** t.double() / (len(steps[0].rows) * self.ranks.size)
        self.note_rewards(rewards)
        self.curves["value"] = float(self.ranks.sum(weights @ rewards))
        values, beyond = torch.zeros_like(rewards), torch.zeros_like(last.rewards)
        fitted = self.baseline is not None and self.step > 0
        if self.baseline is not None and fitted:
            values = self.baseline(x, t)
            if self.problem.horizon is None:
                beyond = self.baseline(self.stepper.look(last.after, 0).x)
        q = advantages_along(steps, values, beyond, discount, _TRACE if fitted else 1.0)
        batch = self.pooled(Batch(x, q, t, weights, torch.cat([s.raw for s in steps]), view.mask))
        if self.baseline is None:
            return batch
        assert isinstance(batch.t, torch.Tensor) and batch.weights is not None
        order = torch.randperm(len(batch.x), generator=generator)
        count = _BASELINE_STEPS * (1 if fitted and self.update == "gradient" else 4)
        descent = Descent(count, _BASELINE_BATCH, _BASELINE_RATE)
        targets = self.ranks.gather(q + values)[order]
        self.baseline.fit(batch.x[order], targets, descent, batch.t[order])
        shares = batch.weights / batch.weights.sum()
        return replace(batch, q=batch.q - shares @ batch.q)

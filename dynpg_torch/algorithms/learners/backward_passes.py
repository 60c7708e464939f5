"""Sampled DynPG and DynAC with a horizon: passes from the last time step to the first."""

import copy
import math
from itertools import islice

import torch
from torch import Tensor

from dynpg_torch.algorithms.learners.sampled_stages import SURE, SampledStages
from dynpg_torch.algorithms.learners.stage_samples import Block, Samples
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.choices import DiscreteChoices
from dynpg_torch.estimators.rollin import actions_steer, roll_in, step_seed
from dynpg_torch.estimators.rollouts import Future, Shortcut
from dynpg_torch.policies import Stack, make_policy
from dynpg_torch.policies.stack import frozen_copy
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.stepper import outputs_of
from dynpg_torch.runtime.seeds import draw_seed
from dynpg_torch.updates.descent import Descent

_SCOUT_EFFORTS = (1 / 64, 1 / 16, 1 / 16, 1 / 16, 1 / 16, 1 / 16)
_SCOUT_BUDGET, _FEWEST_SCOUTS = 0.2, 32
_PATH_BYTES = 1 << 30
_JUDGED = 2048
# Past this horizon neighbouring stages are alike, and each of DynPG's does less.
_LONG = 24
_NARROW, _BROADEST = 3.5, 4


class BackwardPasses(SampledStages):
    """Cheap scouting passes while they improve the policy, then one at full effort.

    The first pass trains on the states that random actions reach, and each later one on those
    of the policy so far. Where actions only decide when to stop, one pass is all there is.

    Attributes:
        previous: The policy as the last pass left it.
        passes: Passes finished.
        scouting: Whether the current pass is a cheap one.
        steers: Whether actions affect the next state.
        plan: The current pass's roll-in seed, paths a rank, and bounds on its steps.
        values: Each path's sampled value at the time step trained last, if known.
    """

    reads = SampledStages.reads | {"critic"}
    remembered = (*SampledStages.remembered, "passes", "scouting", "steers", "plan", "values")

    def __init__(self, problem: Simulator, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.horizon = int(problem.horizon or 0)
        self.policy = make_policy(problem, Stack([frozen_copy(self.live)], self.horizon))
        self.previous = copy.deepcopy(self.trained)
        self.passes, self.scouting, self.steers = 0, True, True
        self.plan: dict = {}
        self.values: Tensor | None = None
        self._paths: list[list[Tensor]] = []

    @property
    def trained(self) -> Stack:
        """The stored policies."""
        assert isinstance(self.policy.network, Stack)
        return self.policy.network

    @property
    def fraction(self) -> float:
        """Scouting counts as the first quarter."""
        within = self.stage % self.horizon / self.horizon
        if self.scouting:
            return 0.25 * (1 - 0.5 ** (self.passes + within))
        return 1.0 if self.done else 0.25 * self.steers + (1 - 0.25 * self.steers) * within

    def restore(self, snapshot: dict) -> None:
        """Take up a snapshot. Its paths are drawn again from their seed when needed."""
        super().restore(snapshot)
        self._paths = []

    def train_chunk(self, generator: torch.Generator) -> None:
        """Train one time step."""
        t = self.horizon - 1 - self.stage % self.horizon
        if t == self.horizon - 1:
            self._start_pass(generator)
        plan, last = self.plan, t == self.horizon - 1
        blocks = self._blocks(t, self.ranks.own(generator))
        if self.passes and not plan["fits"]:
            self.live.load_state_dict(self.previous.at(t).state_dict())
        if self.critic is None:
            future = Future([self.trained.at(k) for k in range(t + 1, self.horizon)])
        else:
            future = Future((), None if last else self.critic)
        guide = self.previous.at(t) if self.passes else self.live
        # The first fits of a pass have the furthest to go.
        pace = plan["pace"] + 1 / (1 + plan["fits"])
        wide = self.scouting or not self.passes
        samples, mattered = self.train_stage(
            blocks, t, future, guide, wide, pace, generator, leaps=self.scouting
        )
        if self.passes:
            self.trained.networks[self.horizon - 1 - t] = frozen_copy(self.live)
        else:
            self.trained.push(self.live)
        plan["fits"] += mattered
        plan["costs"] += self.cost / len(samples.q) / self.horizon
        self.stage += 1
        self._keep_values(samples)
        if not t:
            self._end_pass(generator)
        elif self.critic is not None:
            self.train_critic(blocks, t, Future([self.live], future.critic), pace, generator)

    def worth_searching(self) -> bool:
        """Scouts are meant to be cheap."""
        return not self.scouting and super().worth_searching()

    def _descent(self, rows: int, pace: float) -> Descent:
        descent = super()._descent(rows, pace)
        if not self.steers and self.settings.lr is None:
            # Close exercise dates have close boundaries, so gentle fits average out the noise.
            descent.rate *= min(pace, 1.0)
        return descent

    def _start_pass(self, generator: torch.Generator) -> None:
        horizon = self.horizon
        if not self.passes:
            self.steers = self._steers(generator)
        # Steps a state for each action tried: measured by the last pass, or else the most.
        rolled = self.critic is None and (self.steers or self.given_states)
        depth = self.plan.get("costs", (horizon + 1) / 2 if rolled else 1)
        scout_cost = horizon * (self.choices(True).count * depth + 3)
        affordable = _SCOUT_BUDGET * self.budget >= _FEWEST_SCOUTS * scout_cost
        self.scouting &= self.steers and affordable and self.passes < self._most_scouts()
        effort = _SCOUT_EFFORTS[self.passes] if self.scouting else 1.0
        shrink = min(1.0, _LONG / horizon) if self.critic is None else 1.0
        budget = self.budget * (_SCOUT_BUDGET if self.scouting else 0.98)
        count = self.choices(self.scouting or not self.passes).count
        rows = min(
            self.rows_at(effort) * self._breadth(),
            max(self.allowance(effort) * shrink / (count * depth), 256) if rolled else math.inf,
            budget / horizon / (count * depth + 2 + (self.critic is not None)),
            _PATH_BYTES / horizon / self.state_bytes,
        )
        self.plan = {
            "seed": draw_seed(generator),
            "rows": self.share(rows),
            "width": self.width,
            "pace": shrink,
            "fits": 0,
            "costs": 0.0,
        }
        self.values, self._paths = None, []
        if not self.given_states:
            with self.sampling():
                self._roll_in()

    def _breadth(self) -> float:
        """A lone pass without rollouts takes more states if they are wide or the horizon short."""
        if self.steers or self.settings.batch_size or self.stepper.observations.states:
            return 1.0
        entries = math.prod(self.stepper.observations.shape)
        return min(max((entries / _NARROW) ** 2, _LONG / self.horizon, 1), _BROADEST)

    def _most_scouts(self) -> int:
        return len(_SCOUT_EFFORTS) if self.settings.max_env_steps is None else 3

    def _steers(self, generator: torch.Generator) -> bool:
        choices = self.choices(False)
        if not isinstance(choices, DiscreteChoices) or choices.count < choices.head.n:
            return True
        if self.given_states or self.budget < 64 * self.horizon * (choices.count + 2):
            return not self.given_states
        with self.sampling():
            found = actions_steer(self.stepper, choices, self.live, generator)
        return bool(found)

    def _block_seed(self, block: int) -> int:
        return self.plan["seed"] + block * self.ranks.size + self.ranks.rank

    def _roll_in(self) -> None:
        rows, choices = self.plan["rows"], self.choices(self.scouting, self.plan["width"])
        network_at = self.previous.at if self.passes else None
        wild = 0.25**self.passes if self.scouting and self.discrete else 0.0
        for block, start in enumerate(range(0, rows, self.block)):
            n = min(self.block, rows - start)
            paths = roll_in(self.stepper, choices, network_at, wild, n, self._block_seed(block))
            self._paths.append(list(islice(paths, self.horizon)))

    def _blocks(self, t: int, generator: torch.Generator) -> list[Block]:
        rows = self.plan["rows"]
        if self.given_states:
            return self.drawn_blocks(rows, t, generator)
        if not self._paths:
            # After a resume. These steps were counted when they were first taken.
            self.stepper.limit = math.inf
            self._roll_in()
        known = self.values is not None and len(self.values) == rows * self.ranks.size
        blocks = []
        for block, path in enumerate(self._paths):
            shortcut = None
            if known and self.values is not None:
                start = self.ranks.rank * rows + block * self.block
                shortcut = Shortcut(path[t + 1], self.values[start : start + len(path[t])].cpu())
            blocks.append(Block(path[t], step_seed(self._block_seed(block), t), shortcut))
        return blocks

    def _keep_values(self, samples: Samples) -> None:
        self.values = None
        if self.steers or self.given_states or self.critic is not None:
            return
        if not self.ranks.total(int(not samples.whole)):
            # Every action was tried, in order, so the chosen one's index is its place.
            chosen = self.stepper.head.greedy(outputs_of(self.live, samples.view))
            self.values = self.ranks.gather(samples.q.gather(0, chosen[None])[0])

    def _end_pass(self, generator: torch.Generator) -> None:
        self.passes, self.values, self._paths = self.passes + 1, None, []
        self.done = not self.scouting
        affordable = self.budget / (2 * self.horizon) * (0.03 if self.scouting else 0.9)
        if affordable >= 8 * self.ranks.size:
            own = self.ranks.own(generator)
            state = self.problem.reset(self.share(min(_JUDGED, affordable)), own)
            returns, gain = self.compare(
                self.trained, self.previous, state, self.horizon, draw_seed(own)
            )
            if gain < -SURE and self.passes > 1:
                self.trained.load_state_dict(self.previous.state_dict())
            else:
                self.curves["value"] = float(returns.mean())
            # The first pass saw none of the policy's own states, so it proves nothing.
            self.scouting &= gain > SURE or self.passes == 1
        self.previous = Stack([frozen_copy(self.live)], self.horizon)
        if not self.done:
            self.previous = copy.deepcopy(self.trained)
        self.narrow()

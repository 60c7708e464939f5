"""Exact stages for a network, warm-started from the next time step's."""

import math

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch import exact
from dynpg_torch.algorithms.learners.exact_stages import ExactStages
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.updates.gradient import descend

_ROWS = 4096
_STEPS_PER_CHECK = 3


class FittedStages(ExactStages):
    """Raises the likelihood of the near-best actions until the network takes one in every state.

    The plain gradient vanishes wherever a warm start is confidently wrong; this one does not.
    The frozen network acts greedily.
    """

    reads = frozenset({"epsilon", "stages", "lr", "steps", "mu", "hidden", "activation"})

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.epsilon = settings.epsilon or 1e4 * self.epsilon

    def stages_per_chunk(self) -> int:
        """Few, as a stage may take many steps."""
        return min(super().stages_per_chunk(), 1 + 20_000 // self.q.size)

    def train_stage(self, best: Array, choice: Array, generator: torch.Generator) -> Array:
        """Fit until the stage's share of epsilon is met, or its steps run out."""
        mdp, batch = self.problem, self.batch()
        tolerance = self.epsilon * (1 / mdp.horizon if mdp.horizon else (1 - mdp.discount) / 4)
        good = torch.from_numpy(self.q >= best[:, None] - tolerance).to(batch.x.device)
        lr = self.settings.at_stage("lr", self.stage) or 5e-3
        optimizer = torch.optim.Adam(self.live.parameters(), lr)
        limit = self.settings.at_stage("steps", self.stage) or 300
        while True:
            with torch.no_grad():
                actions = batch.outputs(self.live).argmax(1).cpu().numpy()
            regret = best - exact.expectation(actions, self.q)
            if regret.max() <= tolerance or self.step >= limit:
                return actions
            wrong = (regret > tolerance) * (1 + regret / regret.max())
            weights = self.mu * (1 + 5 * wrong)
            weights = torch.from_numpy(weights / np.sum(weights))
            rows = torch.arange(len(weights))
            if len(rows) > _ROWS:
                rows = torch.multinomial(weights, _ROWS, True, generator=generator)
                weights = torch.full((_ROWS,), 1 / _ROWS)
            rows, weights = rows.to(good.device), weights.to(good.device)
            for _ in range(min(_STEPS_PER_CHECK, limit - self.step)):
                log = self.live.outputs(rows, mask=batch.q[rows] > -math.inf).log_softmax(1)
                likelihood = log.masked_fill(~good[rows], -math.inf).logsumexp(1)
                descend(-(weights * likelihood).sum(), optimizer)
                self.step += 1
                self.gradient_steps += 1

"""A network trained on exact Q, all at once: the defaults of SimPG, PG, NPG and HPMD."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from dynpg_torch import theory
from dynpg_torch.algorithms.learners.mirror_rules import update_of
from dynpg_torch.algorithms.learners.mirror_table import MirrorSteps
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.model import Assessment, all_logits
from dynpg_torch.policies import Network
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.updates.mirror import mirror_fit, mirror_step
from dynpg_torch.updates.natural import SAFE_KL, natural_step

_FIT_STEPS = 40
_FIT_RATE = 0.03
_PATIENCE = 12  # steps without a clearly better policy, or half of the run if that is more
_SHARPNESS = 1024.0
_LEVEL = 2e-3  # how near its limit HPMD's network must be for it to stop


class MirrorNetwork(MirrorSteps):
    """Each step fits the network to a table's step, or for NPG is a trust-region natural step.

    A fit can go wrong, so the run ends on the best network that it has seen.

    Attributes:
        greedy: Whether a network is judged by its likeliest actions, as its target is sharp.
        levels: Whether tied actions must end level. If not, a greedy network is made sharp.
        record: The best network's score, the step of the last clear gain, and its weights.
        held: Q [T, S, A], once the likeliest actions are optimal. HPMD levels ties on it, as the
            fit's own errors would break them in any later Q.
        rate: The fit's step size. It falls when only the fit's own noise is left.
    """

    reads = MirrorSteps.reads | {"hidden", "activation"}
    remembered = ("record", "held", "rate")

    def __init__(self, problem: TabularMDP, settings: Settings) -> None:
        super().__init__(problem, settings)
        self.natural = update_of(settings) == "natural"
        fast = self.schedule == "fast"
        default = 1e-4 * min(1.0, self.reward) if fast else self.reward / 100
        self.tolerance = settings.epsilon or default
        self.default_epsilon(self.tolerance)
        self.greedy = fast and not self.entropy
        self.levels = fast and self.homotopy.tau > 0
        self.held: Array | None = None
        self.rate = _FIT_RATE
        self.pace = 0.1 + 10 * self.pace
        self.record: dict[str, Any] = {"score": math.inf, "step": 0, "weights": None}

    def take_steps(self, count: int, generator: torch.Generator) -> bool:
        """Take steps, each of them a fit."""
        for _ in range(count):
            self._step(generator)
            self.moved()
            if self._review() or self.step == self.limit:
                self._finish()
                return True
        return False

    def _step(self, generator: torch.Generator) -> None:
        now, policy = self.now, self.policy
        weights = self.mu * (1 + 3 * now.regret / (now.regret.mean() or 1)).clip(max=100)
        batch = now.batch(weights / weights.sum(), policy.device)
        if self.natural:
            natural_step(policy, batch, max_kl=SAFE_KL, entropy=self.entropy, iterations=30)
            return
        logits = all_logits(self.problem, policy).flatten(0, 1).to(batch.q.device)
        margin = 0.0 if self.entropy else self._margin(now)
        q = batch.q if self.held is None else torch.from_numpy(self.held[0]).to(batch.q)
        target = mirror_step(logits, q, self.divergence, *self.weights(), margin)
        mirror_fit(policy, batch, target, _FIT_STEPS, generator, self.rate)

    def _margin(self, now: Assessment) -> float:
        """Q's differences below this are not worth a network's capacity."""
        ties = float(theory.tie_tolerance(self.problem, now.best).max())
        return max(ties, self.tolerance / (4 * theory.effective_horizon(self.problem)))

    def _likeliest(self) -> Assessment:
        p = self.now.probabilities
        return self.assess((p.argmax(-1)[..., None] == np.arange(p.shape[-1])).astype(float))

    def _review(self) -> bool:
        """Keep the network if it is the best so far, and say whether to stop."""
        judged = self._likeliest() if self.greedy else self.now
        loss, record = self.loss(judged), self.record
        if self.levels and loss <= self.tolerance and self.held is None:
            self.held = judged.q
        level = self._unevenness(judged) if self.levels else 0.0
        score = loss / self.tolerance if loss > self.tolerance else level
        if score < 0.98 * record["score"]:
            record["step"] = self.step
        elif (self.entropy and self.schedule == "fast") or self.held is not None:
            self.rate /= 2
        if score <= record["score"]:
            record.update(score=score, weights=copy.deepcopy(self.policy.network.state_dict()))
        if self.epsilon and loss <= self.epsilon and level <= _LEVEL:
            return True
        patience = max(_PATIENCE, self.step // 2)
        return self.limit == math.inf and self.step - record["step"] >= patience

    def _unevenness(self, judged: Assessment) -> float:
        q = judged.q if self.held is None else self.held
        tied = q >= q.max(-1, keepdims=True) - self._margin(judged)
        return float(np.abs(self.now.probabilities - tied / tied.sum(-1, keepdims=True)).max())

    def _finish(self) -> None:
        self.policy.network.load_state_dict(self.record["weights"])
        for module in self.policy.network.modules():
            if isinstance(module, Network) and self.greedy and not self.levels:
                module.gain.mul_(_SHARPNESS)
        self.moved(0)

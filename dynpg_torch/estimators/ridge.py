"""Q as a linear function of features, factorised once and then fitted to many targets.

Q(s, a) is a value that all actions share, plus an advantage. The advantage is penalised far more,
since it is small, and noise in it changes the policy.
"""

import torch
from torch import Tensor

_VALUE_PENALTY, _ADVANTAGE_PENALTY = 10.0, 100.0
# The penalties above hold for features whose variances sum to this.
_VARIANCE = 64.0
_ADVANTAGE_WEIGHTS = 512


class _Ridge:
    """Centres features [n, k], and appends a constant that the penalties barely touch."""

    def __init__(self, features: Tensor, moved: Tensor) -> None:
        self.mean = features.mean(0)
        self.features = features.new_empty(len(features), features.shape[1] + 1)
        centred = torch.sub(features, self.mean, out=self.features[:, :-1])
        self.unit = max(float(centred.square().sum()) / len(features) / _VARIANCE, 1e-8)
        self.constant = 8 * self.unit**0.5
        self.features[:, -1] = self.constant
        self.moved = moved.float()

    def layer(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weight [c, k] and bias [c] of the linear layer that has `weights` [c, k + 1]."""
        return weights[:, :-1], weights[:, -1] * self.constant - weights[:, :-1] @ self.mean

    def _eye(self, size: int) -> Tensor:
        return self.unit * torch.eye(size, dtype=torch.float64)


class DiscreteRidge(_Ridge):
    """One advantage for each of `count` actions.

    Args:
        features: [n, k].
        moved: The rows to fit, bool [n].
        actions: The indices taken [n].
        count: The number of actions.
    """

    def __init__(self, features: Tensor, moved: Tensor, actions: Tensor, count: int) -> None:
        super().__init__(features, moved)
        self.actions, self.count = actions, count
        parts = (self.features[moved & (actions == action)] for action in range(count))
        grams = torch.stack([part.T @ part for part in parts]).double()
        eye = self._eye(grams.shape[1])
        # Actions meet only in the shared value, so each is eliminated by itself.
        self.own = torch.linalg.inv(grams + _ADVANTAGE_PENALTY * eye)
        self.kept = _ADVANTAGE_PENALTY * self.unit * self.own
        self.shared = torch.linalg.inv((self.kept @ grams).sum(0) + _VALUE_PENALTY * eye)

    def fit(self, targets: Tensor) -> Tensor:
        """Weights [A, k + 1] whose outputs are each action's Q, for `targets` [n]."""
        spread = targets.new_zeros(self.count, len(targets))
        spread.scatter_(0, self.actions[None], (targets * self.moved)[None])
        moments = (spread @ self.features).double()[..., None]
        value = self.shared @ (self.kept @ moments).sum(0)
        return (self.kept @ value + self.own @ moments)[..., 0].float()


class QuadraticRidge(_Ridge):
    """An advantage that is a parabola in each action coordinate.

    Args:
        features: [n, k].
        moved: The rows to fit, bool [n].
        terms: Each coordinate of the actions taken, then its square [2m, n].
    """

    def __init__(self, features: Tensor, moved: Tensor, terms: Tensor) -> None:
        super().__init__(features, moved)
        self.terms, size = terms, self.features.shape[1]
        # With many coordinates the advantage uses only the features' leading directions.
        leading = max(_ADVANTAGE_WEIGHTS // len(terms), 8)
        self.axes = torch.linalg.eigh(self.features.T @ self.features)[1][:, -leading:]
        # A few far-out actions leave the usual ones' terms small, which must not stiffen the fit.
        spreads = terms[:, moved].var(1, correction=0).clamp(1e-3, 1).double()
        own = (_ADVANTAGE_PENALTY * spreads).repeat_interleave(self.axes.shape[1])
        gram = self.unit * torch.cat([own.new_full((size,), _VALUE_PENALTY), own]).diag()
        for rows in moved.nonzero()[:, 0].split(4096):
            part = self.features[rows]
            crossed = terms.T[rows, :, None] * (part @ self.axes)[:, None]
            design = torch.cat([part, crossed.flatten(1)], 1)
            gram += design.T @ design
        self.inverse = torch.linalg.inv(gram)

    def fit(self, targets: Tensor) -> Tensor:
        """Weights [1 + 2m, k + 1] whose outputs are the value and each term's coefficient."""
        targets = (targets * self.moved)[None]
        moments = torch.cat([targets, self.terms * targets]) @ self.features
        flat = torch.cat([moments[0], (moments[1:] @ self.axes).flatten()])
        solved, size = (self.inverse @ flat.double()).float(), moments.shape[1]
        return torch.cat(
            [solved[None, :size], solved[size:].view(len(self.terms), -1) @ self.axes.T]
        )

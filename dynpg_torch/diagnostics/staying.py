"""How likely SGD is to stay in the region where gradient domination holds."""

import math
from dataclasses import dataclass

import torch
from scipy.stats import binomtest

from dynpg_torch.diagnostics.isolation import untouched
from dynpg_torch.diagnostics.objective import LossFn, Objective, Params, trainable
from dynpg_torch.optim import HeavyBall, PowerDecay
from dynpg_torch.runtime.seeds import own_global_rng


@dataclass(frozen=True)
class StayProbability:
    """The outcome of `estimate_stay_probability`.

    Attributes:
        probability: The share of runs that never left.
        interval: An exact (Clopper-Pearson) 95% interval for it.
        exits: The step at which each of the other runs left, in order. If some are near the last
            step, longer runs would lower the estimate.
    """

    probability: float
    interval: tuple[float, float]
    exits: tuple[int, ...]


def estimate_stay_probability(
    loss_fn: LossFn,
    params: Params,
    *,
    lr: float,
    exponent: float,
    momentum: float = 0.0,
    max_distance: float | None = None,
    max_loss: float | None = None,
    full_loss_fn: LossFn | None = None,
    steps: int = 200,
    runs: int = 100,
    seed: int = 0,
) -> StayProbability:
    """Simulate SGD from the current parameters, and count the runs that stay in a region.

    Klein 2024, Theorems 6.7 (a ball) and 6.16 (a sublevel set) say that the probability tends to
    1 as `lr` shrinks, and that the predicted rate holds for the runs that stay. Parameters,
    gradients, buffers and generators end as they began.

    Args:
        loss_fn: Returns a fresh minibatch loss at each call.
        params: The module, tensor or tensors to train.
        lr: The first step size.
        exponent: Step n has size ``lr * n ** -exponent``.
        momentum: Heavy-ball momentum.
        max_distance: The region's radius round the current parameters.
        max_loss: The region's greatest loss: the level plus the greatest gap.
        full_loss_fn: Returns the loss without noise. `max_loss` needs it.
        steps: The length of each run.
        runs: The number of runs.
        seed: Seeds torch's global generator for the runs.
    """
    if max_distance is None and max_loss is None:
        raise ValueError("Give the region: max_distance, max_loss or both.")
    if (max_loss is None) != (full_loss_fn is None):
        raise ValueError(
            "Pass max_loss and full_loss_fn together: a minibatch loss cannot tell whether a run "
            "is inside the region."
        )
    if steps < 1 or runs < 1 or not (max_distance is None or max_distance > 0):
        raise ValueError("steps, runs and max_distance must be positive.")
    tensors = trainable(params)
    exits = []
    with untouched(tensors) as journal, own_global_rng(seed):
        objective = Objective(loss_fn, tensors)

        @torch.no_grad()
        def is_inside(x: torch.Tensor) -> bool:
            if not (x - objective.start).norm() < (max_distance or math.inf):
                return False
            objective.load(x)
            return full_loss_fn is None or max_loss is None or full_loss_fn().item() <= max_loss

        with journal:
            objective(objective.start)
            if not is_inside(objective.start):
                raise ValueError(f"The loss starts above max_loss = {max_loss}. Train further.")
        for _ in range(runs):
            x = objective.start.clone()
            optimizer = HeavyBall([x], lr, momentum)
            decay = PowerDecay(optimizer, exponent)
            for step in range(1, steps + 1):
                x.grad = objective(x).gradient
                optimizer.step()
                decay.step()
                if not is_inside(x):
                    exits.append(step)
                    break
    test = binomtest(runs - len(exits), runs)
    low, high = test.proportion_ci()
    return StayProbability(float(test.statistic), (float(low), float(high)), tuple(sorted(exits)))

"""Exact softmax gradient ascent on a whole MDP: the inner loop of SimPG and PG."""

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.kernels.compile import kernel


@kernel
def ascend_policy(
    starts: Array,
    successors: Array,
    weights: Array,
    rewards: Array,
    terminal: Array,
    discount: float,
    finite: bool,
    mu: Array,
    entropy: float,
    logits: Array,
    lr: float,
    steps: int,
    target: float,
) -> int:
    """Step `logits` in place up the mu-averaged value, until that reaches `target`.

    Args:
        starts: [M, S * A + 1], where each move's outcomes begin. M is T, or 1 for a fixed model.
        successors: [outcomes].
        weights: [outcomes], the chance of going on to each successor.
        rewards: [M, S, A], -inf for illegal actions.
        terminal: [S], the values at the horizon.
        discount: The discount.
        finite: Whether T is a horizon. Otherwise it is 1 and the policy is stationary.
        mu: [S], the first state's distribution.
        entropy: The weight of the entropy bonus.
        logits: [T, S, A].
        lr: The step size.
        steps: The most steps to take.
        target: The value to stop at.

    Returns:
        The steps taken.
    """
    length, states, actions = logits.shape
    pi, paid = np.empty(logits.shape), np.empty(logits.shape)
    values, visits = np.empty((length + 1, states)), np.empty((length + 1, states))
    system = np.empty((0, 0) if finite else (states, states))
    last = len(rewards) - 1
    for s in range(states):
        values[length, s] = terminal[s]

    for taken in range(steps):
        for t in range(length):
            _softmax(logits[t], rewards[min(t, last)], entropy, pi[t], paid[t])
        if not finite:
            _chain(starts[0], successors, weights, discount, pi[0], paid[0], system, values[1])
            _solve_both(system, values[1], mu, visits[0])

        # `paid` becomes Q, with the entropy bonus of its own step.
        for t in range(length - 1, -1, -1):
            model = min(t, last)
            for s in range(states):
                values[t, s] = 0.0
                for a in range(actions):
                    later = 0.0
                    for i in range(
                        starts[model, s * actions + a], starts[model, s * actions + a + 1]
                    ):
                        later += weights[i] * values[t + 1, successors[i]]
                    paid[t, s, a] += discount * later
                    values[t, s] += pi[t, s, a] * paid[t, s, a]
        value = 0.0
        for s in range(states):
            value += mu[s] * values[0, s]
            if finite:
                visits[0, s] = mu[s]
        if value >= target:
            return taken

        for t in range(length):
            model = min(t, last)
            for s in range(states):
                visits[t + 1, s] = 0.0
            for s in range(states):
                for a in range(actions):
                    flow = visits[t, s] * pi[t, s, a]
                    logits[t, s, a] += lr * flow * (paid[t, s, a] - values[t, s])
                    for i in range(
                        starts[model, s * actions + a], starts[model, s * actions + a + 1]
                    ):
                        visits[t + 1, successors[i]] += discount * flow * weights[i]
    return steps


@kernel
def _softmax(logits: Array, rewards: Array, entropy: float, pi: Array, paid: Array) -> None:
    """Fill `pi` and `paid` [S, A] with the policy and `rewards - entropy * log(pi)`."""
    for s in range(len(pi)):
        top, total = -np.inf, 0.0
        for a in range(pi.shape[1]):
            if rewards[s, a] > -np.inf:
                top = max(top, logits[s, a])
        for a in range(pi.shape[1]):
            pi[s, a] = np.exp(logits[s, a] - top) if rewards[s, a] > -np.inf else 0.0
            total += pi[s, a]
        top += np.log(total) if entropy else 0.0
        for a in range(pi.shape[1]):
            pi[s, a] /= total
            paid[s, a] = rewards[s, a] + entropy * (top - logits[s, a]) if pi[s, a] else 0.0


@kernel
def _chain(
    starts: Array,
    successors: Array,
    weights: Array,
    discount: float,
    pi: Array,
    paid: Array,
    system: Array,
    means: Array,
) -> None:
    """Fill `system` [S, S] with I - discount * P, and `means` [S] with the mean of `paid`."""
    states, actions = pi.shape
    for s in range(states):
        means[s] = 0.0
        for j in range(states):
            system[s, j] = 1.0 if j == s else 0.0
        for a in range(actions):
            means[s] += pi[s, a] * paid[s, a]
            for i in range(starts[s * actions + a], starts[s * actions + a + 1]):
                system[s, successors[i]] -= discount * pi[s, a] * weights[i]


@kernel
def _solve_both(system: Array, values: Array, mu: Array, visits: Array) -> None:
    """Turn `values` into system^-1 values, and fill `visits` with mu system^-1.

    The rows are diagonally dominant, so elimination needs no pivoting, and a band stays a band.
    """
    n = len(values)
    for k in range(n):
        visits[k] = mu[k]
        for i in range(k + 1, n):
            if system[i, k]:
                factor = system[i, k] / system[k, k]
                system[i, k] = factor
                values[i] -= factor * values[k]
                for j in range(k + 1, n):
                    system[i, j] -= factor * system[k, j]
    for k in range(n):
        visits[k] /= system[k, k]
        for j in range(k + 1, n):
            visits[j] -= system[k, j] * visits[k]
    for k in range(n - 1, -1, -1):
        for j in range(k + 1, n):
            values[k] -= system[k, j] * values[j]
        values[k] /= system[k, k]
        for j in range(k):
            visits[j] -= system[k, j] * visits[k]

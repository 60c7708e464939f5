"""Sparse tabular problems of any size: gridworlds and random models."""

import numpy as np
from numpy import ndarray as Array
from scipy import sparse

from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory

_BYTES_PER_OUTCOME = 26  # as built here, and again as the model's own copy


def gridworld(
    size: int = 10,
    slip: float = 0.2,
    horizon: int | None = None,
    discount: float | None = None,
) -> TabularMDP:
    """Walk from the top left corner of a square to the bottom right, at a cost of 1 a step.

    State `row * size + column` is a cell. The actions go up, right, down and left, and a move
    into a wall stays put. The goal is absorbing and ends the episode.

    Args:
        size: The number of cells along a side.
        slip: The chance of moving at right angles to the chosen direction, half to each side.
        horizon: The number of steps, or None for no limit.
        discount: 1 with a horizon and 0.95 without, unless given.
    """
    if size < 2 or not 0 <= slip <= 1:
        raise ValueError(f"size is {size} and slip {slip}; give size from 2 and slip from 0 to 1.")
    _require(size**2 * 4 * 3, "Use a smaller size")
    cell = np.arange(size**2, dtype=np.int32)
    row, column = np.divmod(cell, size)
    strides = [row > 0, column < size - 1, row < size - 1, column > 0]
    neighbours = cell[:, None] + np.stack(strides, 1) * np.array([-size, 1, size, -1], np.int32)
    goal = cell == cell[-1]
    neighbours[goal] = cell[-1]
    directions = [[action, (action - 1) % 4, (action + 1) % 4] for action in range(4)]
    successors = neighbours[:, directions].reshape(-1, 3)
    chances = np.broadcast_to([1 - slip, slip / 2, slip / 2], successors.shape)
    return TabularMDP(
        _matrix(successors, chances, len(cell)),
        goal - 1.0,
        horizon,
        _discount(horizon, discount),
        initial=0,
        terminated=goal,
        action_names=["up", "right", "down", "left"],
    )


def tied_gridworld(
    size: int = 5, horizon: int | None = None, discount: float | None = None
) -> TabularMDP:
    """`gridworld` without slips, so that right and down are both optimal away from the walls."""
    return gridworld(size, 0.0, horizon, discount)


def garnet(
    states: int = 100,
    actions: int = 5,
    successors: int = 5,
    horizon: int | None = None,
    discount: float | None = None,
    seed: int = 0,
) -> TabularMDP:
    """A random model: each move has a reward in [0, 1] and a few successors, all drawn uniformly.

    Args:
        states: The number of states.
        actions: The number of actions.
        successors: The number of different states that each move can lead to.
        horizon: The number of steps, or None for no end.
        discount: 1 with a horizon and 0.95 without, unless given.
        seed: Picks the model.
    """
    if actions < 1 or not 1 <= successors <= states:
        raise ValueError("Give at least one action, and successors from 1 to states.")
    rng, moves = np.random.default_rng(seed), states * actions
    _require(moves * successors, "Use fewer states, actions or successors")
    chances = rng.standard_exponential((moves, successors))
    chances /= np.einsum("mk->m", chances)[:, None]
    matrix = _matrix(_subsets(rng, moves, successors, states), chances, states)
    return TabularMDP(matrix, rng.random((states, actions)), horizon, _discount(horizon, discount))


def _subsets(rng: np.random.Generator, count: int, size: int, states: int) -> Array:
    """Rows [count, size] of different states, in rising order."""
    if 4 * size > states:
        keys = rng.random((count, states), np.float32)
        return np.sort(keys.argpartition(size - 1)[:, :size])
    drawn = rng.integers(states, size=(count, size), dtype=np.int32)
    rows, block = np.arange(count), drawn
    while len(rows):
        block.sort()
        if block is not drawn:
            drawn[rows] = block
        row, place = np.nonzero(block[:, 1:] == block[:, :-1])
        drawn[rows[row], place] = rng.integers(states, size=len(row))
        rows = rows[np.unique(row)]
        block = drawn[rows]
    return drawn


def _matrix(successors: Array, chances: Array, states: int) -> sparse.csr_array:
    moves, width = successors.shape
    index = np.int32 if successors.size < 2**31 else np.int64
    starts = np.arange(moves + 1, dtype=index) * width
    return sparse.csr_array((chances.ravel(), successors.ravel(), starts), (moves, states))


def _discount(horizon: int | None, discount: float | None) -> float:
    return (0.95 if horizon is None else 1.0) if discount is None else discount


def _require(outcomes: int, way_out: str) -> None:
    require_memory(_BYTES_PER_OUTCOME * outcomes, f"A model of {outcomes:,} outcomes", way_out)

"""One time step of a tabular model, stored dense or sparse."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray as Array
from scipy import sparse

from dynpg_torch.kernels import sparse as loops
from dynpg_torch.kernels.compile import spread


def _unsigned(indices: Array) -> Array:
    return indices.view(f"u{indices.itemsize}")


def checksum(*arrays: Array | None, start: int = 0) -> int:
    """A CRC of the arrays' contents."""
    for array in arrays:
        if array is not None:
            start = zlib.crc32(np.ascontiguousarray(array).data, start)
    return start


class SparseTransitions:
    """Transition probabilities [S * A, S] as a list of outcomes per move, in CSR form.

    A successor may repeat within a row, with another reward or `terminated` flag.

    Attributes:
        starts: [rows + 1], where each row's outcomes begin.
        successors: [outcomes].
        probabilities: [outcomes].
        terminated: bool [outcomes], or None if no outcome ends the episode.
        csr: `(starts, successors, weights)` for the kernels. Ending outcomes weigh 0 there.
    """

    def __init__(
        self,
        starts: Array,
        successors: Array,
        probabilities: Array,
        states: int,
        terminated: Array | None = None,
    ) -> None:
        index = np.int32 if max(len(successors), states) < 2**31 else np.int64
        self.starts, self.successors = (
            starts.astype(index, copy=False),
            successors.astype(index, copy=False),
        )
        self.probabilities, self.states = probabilities, states
        self.terminated = terminated if terminated is not None and terminated.any() else None
        weights = probabilities if self.terminated is None else probabilities * ~self.terminated
        self.csr = (_unsigned(self.starts), _unsigned(self.successors), weights)
        self.size = len(successors)
        self.leaks = self.terminated is not None

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The chance [rows, S] of going on to each state. It shares this object's arrays."""
        shape = (len(self.starts) - 1, self.states)
        return sparse.csr_array((self.csr[2], self.successors, self.starts), shape=shape)

    @cached_property
    def widest(self) -> int:
        """The most terms in one row's sum, which bounds its rounding error."""
        return int(np.diff(self.starts).max())

    @cached_property
    def cumulative(self) -> Array:
        """Running sums of each row's probabilities [outcomes], for sampling."""
        return loops.accumulate_rows(self.csr[0], self.probabilities)

    @property
    def listed(self) -> "SparseTransitions":
        """These transitions as a list of outcomes."""
        return self

    @cached_property
    def checksum(self) -> int:
        """A CRC of the model."""
        return checksum(self.starts, self.successors, self.probabilities, self.terminated)

    def back_up(
        self, rewards: Array, discount: float, values: Array, q: Array
    ) -> tuple[Array, Array]:
        """Fill `q` [S, A] from next values [S]; return its row maxima and their actions."""
        best, choice = np.empty(self.states), np.empty(self.states, np.int64)
        arguments = (*self.csr, rewards, discount, values, q, best, choice)
        spread(loops.back_up, self.states, self.size + q.size, *arguments)
        return best, choice

    def take(self, rows: Array) -> "SparseTransitions":
        """The given rows; with one a state, a chain [S, S]."""
        starts = loops.starts_of_rows(self.starts, rows)
        successors, weights = np.empty(starts[-1], starts.dtype), np.empty(starts[-1])
        new = (_unsigned(starts), _unsigned(successors), weights)
        spread(loops.copy_rows, len(rows), len(weights), *self.csr, rows, *new)
        return SparseTransitions(starts, successors, weights, self.states)

    def mix(self, probabilities: Array) -> "SparseTransitions":
        """The chain [S, S] under action probabilities [S, A]."""
        rows = np.flatnonzero(probabilities)
        used = self if len(rows) == probabilities.size else self.take(rows)
        weights = used.csr[2] * np.repeat(probabilities.ravel()[rows], np.diff(used.starts))
        firsts = np.append(0, np.count_nonzero(probabilities, axis=1).cumsum())
        return SparseTransitions(used.starts[firsts], used.successors, weights, self.states)


class DenseTransitions:
    """Transition probabilities as one array [S * A, S], with `SparseTransitions`' methods."""

    leaks = False

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.size = matrix, matrix.size
        self.states = self.widest = matrix.shape[1]

    @cached_property
    def listed(self) -> SparseTransitions:
        """These transitions as a list of outcomes."""
        csr = sparse.csr_array(self.matrix)
        return SparseTransitions(csr.indptr, csr.indices, csr.data, self.states)

    @cached_property
    def checksum(self) -> int:
        """A CRC of the model."""
        return checksum(self.matrix)

    def back_up(
        self, rewards: Array, discount: float, values: Array, q: Array
    ) -> tuple[Array, Array]:
        """Fill `q` [S, A] from next values [S]; return its row maxima and their actions."""
        q[:] = rewards + discount * (self.matrix @ values).reshape(q.shape)
        return q.max(1), q.argmax(1)

    def take(self, rows: Array) -> "DenseTransitions":
        """The chain [S, S] made of one row a state."""
        return DenseTransitions(self.matrix[rows])

    def mix(self, probabilities: Array) -> "DenseTransitions":
        """The chain [S, S] under action probabilities [S, A]."""
        cube = self.matrix.reshape(*probabilities.shape, -1)
        return DenseTransitions((probabilities[:, None] @ cube)[:, 0])


Transitions = SparseTransitions | DenseTransitions


@dataclass(frozen=True)
class Dynamics:
    """The model at one time step.

    Attributes:
        transitions: Row `s * A + a` is the move from state `s` by action `a`.
        rewards: Mean rewards [S, A], -inf for illegal actions.
        payouts: The reward of each listed outcome, or None if it is the move's mean.
    """

    transitions: Transitions
    rewards: Array
    payouts: Array | None = None

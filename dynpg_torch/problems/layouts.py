"""Bringing users' arrays to one layout: a matrix whose row `s * A + a` is a move."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import sparse

from dynpg_torch.runtime.memory import require_memory

Matrix: TypeAlias = Array | sparse.csr_array
_LAYOUTS = {"sas": "SAS", "quantecon": "SAS", "ass": "ASS", "pymdptoolbox": "ASS"}
_FORMS = (
    "an array (S, A, S) or (A, S, S), a list of A sparse matrices (S, S), or one sparse matrix "
    "(S*A, S)"
)


def check_layout(layout: str | None) -> str | None:
    """ "SAS", "ASS" or None, from any of the ways to spell them."""
    if layout is None:
        return None
    name = "".join(filter(str.isalpha, str(layout))).lower()
    if name not in _LAYOUTS:
        raise ValueError(f'layout is {layout!r}; use "SAS" (QuantEcon) or "ASS" (pymdptoolbox).')
    return _LAYOUTS[name]


def plain(data: Any, name: str) -> Any:
    """A NumPy array, a SciPy sparse matrix, or a list where it holds sparse matrices."""
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        if data.layout == torch.strided:
            return data.numpy()
        data = data.to_sparse_coo().coalesce()
        return sparse.coo_array((data.values().numpy(), tuple(data.indices().numpy())), data.shape)
    if sparse.issparse(data):
        return data
    if isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object):
        first = data
        while isinstance(first, list | tuple | np.ndarray) and len(first):
            first = first[0]
        if sparse.issparse(first) or getattr(first, "is_sparse", False):
            return [plain(item, name) for item in data]
        data = list(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length.") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def has_time_axis(transitions: Any) -> bool:
    """Whether the first axis of `plain` transitions is time."""
    if isinstance(transitions, list):
        first = transitions[0]
        return isinstance(first, list) or first.shape[0] != first.shape[1]
    return transitions.ndim == 4


def as_matrix(data: Any, layout: str | None, name: str) -> tuple[Matrix, str]:
    """Per-transition numbers as a new float64 matrix [S * A, S], and the layout they were in."""
    if isinstance(data, list):
        shapes = {item.shape for item in data}
        if len(shapes) > 1 or data[0].shape[0] != data[0].shape[1]:
            raise ValueError(f"{name} lists matrices of shapes {shapes}; each must be (S, S).")
        data, layout = sparse.vstack(data, format="csr"), "ASS"
    shape = data.shape
    if len(shape) == 3:
        layout = layout or _guess_layout(shape, name)
        if shape[0 if layout == "SAS" else 1] != shape[2]:
            raise ValueError(f"{name} has shape {shape}, which does not fit layout={layout!r}.")
    elif len(shape) != 2 or not shape[1] or shape[0] % shape[1]:
        raise ValueError(f"{name} has shape {shape}; give {_FORMS}.")
    if 0 in shape:
        raise ValueError(f"{name} has shape {shape}; a model needs a state and an action.")
    states = shape[-1]

    if sparse.issparse(data):
        require_memory(12 * data.nnz, f"A copy of {name}", "Drop its smallest entries")
        data = data if len(shape) == 2 else data.reshape(-1, states)
        matrix = sparse.csr_array(data, dtype=np.float64, copy=True)
        if layout == "ASS":
            matrix = matrix[np.arange(matrix.shape[0]).reshape(-1, states).T.ravel()]
        return matrix, layout or "SAS"
    require_memory(8 * data.size, f"A dense copy of {name}", "Give it as a sparse matrix")
    if layout == "ASS":
        data = data.reshape(-1, states, states).swapaxes(0, 1)
    return np.array(data, np.float64, order="C").reshape(-1, states), layout or "SAS"


def _guess_layout(shape: tuple[int, ...], name: str) -> str:
    if shape[0] == shape[1] == shape[2] > 1:
        raise ValueError(
            f'{name} has shape {shape}, with as many states as actions. Pass layout="SAS" for '
            '[state, action, next state] or layout="ASS" for [action, state, next state].'
        )
    if shape[2] not in shape[:2]:
        raise ValueError(f"{name} has shape {shape}; give {_FORMS}.")
    return "SAS" if shape[0] == shape[2] else "ASS"


def per_move(data: Array, states: int, actions: int) -> Array | None:
    """A number, or an array (S,), (S, A) or (S*A,), as [S, A]. None for any other shape."""
    if isinstance(data, list) or data.shape not in (
        (),
        (states,),
        (states, actions),
        (states * actions,),
    ):
        return None
    if sparse.issparse(data):
        data = data.toarray()  # type: ignore[attr-defined]
    return np.broadcast_to(data.reshape(states if data.ndim else 1, -1), (states, actions))

"""Models in NumPy's .npz files, read without pickle."""

import difflib
import json
import os
import zipfile
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray as Array
from scipy import sparse

from dynpg_torch.problems.dynamics import DenseTransitions
from dynpg_torch.problems.listing import Table, list_outcomes
from dynpg_torch.problems.quantecon import from_pairs
from dynpg_torch.runtime.files import replacing
from dynpg_torch.runtime.memory import require_memory

if TYPE_CHECKING:
    from dynpg_torch.problems.tabular import TabularMDP

FORMAT_VERSION = 1
_COLUMNS = ("state", "action", "next_state", "probability", "reward")
_CSR = ("data", "indices", "indptr", "shape")
_ALIASES = {
    "transitions": "p t q transition",
    "rewards": "r reward",
    "rewards_by_time": "",
    "horizon": "",
    "discount": "beta gamma",
    "initial": "mu initial_distribution",
    "action_mask": "mask",
    "layout": "",
    "terminal_rewards": "",
    "reward_noise": "",
    "terminated": "terminal done",
    "state_names": "",
    "action_names": "",
    "s_indices": "",
    "a_indices": "",
}
_NAMES = {alias: name for name, others in _ALIASES.items() for alias in (name, *others.split())}


def write_npz(mdp: "TabularMDP", path: str | os.PathLike[str]) -> None:
    """Write everything that `read_npz` needs to rebuild `mdp`."""
    arrays: dict[str, Any] = {
        "dynpg_version": FORMAT_VERSION,
        "horizon": mdp.horizon,
        "discount": mdp.discount,
        "initial": mdp.initial,
        "terminal_rewards": mdp.terminal_rewards if mdp.terminal_rewards.any() else None,
        "reward_noise": mdp.reward_noise,
        "state_names": _stored(mdp.state_names),
        "action_names": _stored(mdp.action_names),
    }
    moves = mdp.dynamics[0].transitions
    if any(step.transitions is not moves or step.payouts is not None for step in mdp.dynamics):
        arrays |= list_outcomes(mdp.dynamics)
    else:
        rewards = [step.rewards for step in mdp.dynamics]
        arrays |= {"rewards_by_time": rewards} if len(rewards) > 1 else {"rewards": rewards[0]}
        arrays["layout"] = "SAS"
        if isinstance(moves, DenseTransitions):
            arrays["transitions"] = moves.matrix.reshape(mdp.states, mdp.actions, mdp.states)
        else:
            shape = moves.matrix.shape
            csr = (moves.probabilities, moves.successors, moves.starts, shape)
            arrays |= dict(zip(_CSR, csr, strict=True), format="csr", ends=moves.terminated)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **{name: value for name, value in arrays.items() if value is not None})


def _stored(names: Any) -> str:
    """Names as JSON, since an array of mixed or nested names would need pickle."""
    if isinstance(names, range):
        return json.dumps({"range": [names.start, names.stop, names.step]})
    return json.dumps(names, default=lambda x: x.item() if isinstance(x, np.generic) else str(x))


def _restored(text: str) -> Any:
    def hashable(name: Any) -> Any:
        return tuple(map(hashable, name)) if isinstance(name, list) else name

    names = json.loads(text)
    return range(*names["range"]) if isinstance(names, dict) else list(map(hashable, names))


def read_npz(
    path: str | os.PathLike[str], given: dict[str, Any]
) -> tuple[Table | None, dict[str, Any]]:
    """A file's outcome columns, if it lists them, and `TabularMDP`'s arguments.

    Arguments in `given` that are not None replace the file's.
    """
    arrays = _load(path)
    version = arrays.pop("dynpg_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(f"{path} has the newer format version {version}. Upgrade dynpg_torch.")
    table = _table(arrays, path) if "next_state" in arrays else None
    matrices = _sparse(arrays, path) if "format" in arrays else {}
    arguments = matrices | _arguments(arrays, path)
    for name in ("state_names", "action_names"):
        if isinstance(arguments.get(name), str):
            arguments[name] = _restored(arguments[name])
    if (by_time := arguments.pop("rewards_by_time", None)) is not None:
        if given.get("horizon") not in (None, len(by_time)):
            raise ValueError(f"{path} has {len(by_time)} time steps: leave out `horizon`.")
        arguments |= {"rewards": by_time.__getitem__, "horizon": len(by_time)}
    arguments |= {name: value for name, value in given.items() if value is not None}
    if table is not None:
        return table, arguments
    if missing := [name for name in ("transitions", "rewards") if name not in arguments]:
        raise ValueError(
            f"{path} has no {' or '.join(missing)}; it holds {sorted(arrays)}. Save it as "
            "np.savez(path, transitions=P, rewards=R)."
        )
    pairs = arguments.pop("s_indices", None), arguments.pop("a_indices", None)
    if any(indices is not None for indices in pairs):
        placed = from_pairs(arguments["transitions"], arguments["rewards"], *pairs)
        arguments |= {"transitions": placed[0], "rewards": placed[1], "layout": "SAS"}
    elif "q" in arrays:
        arguments.setdefault("layout", "quantecon")
    return None, arguments


def _load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Arrays by lower-case name, with scalars as Python values."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not an .npz file. Write it with np.savez.")
        damaged = f"{path} is truncated or damaged. Copy or save it again."
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        except zipfile.BadZipFile as error:
            raise ValueError(damaged) from error
        require_memory(size, f"Unpacking {path}", "Save the transitions as a sparse matrix")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name.lower(): np.asarray(archive[name]) for name in archive}
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" not in str(error):
                raise ValueError(damaged) from error
            raise ValueError(
                f"{path} holds Python objects (a sparse matrix, a ragged list or None), and "
                "reading them could run code. Build the TabularMDP and save it with its to_npz."
            ) from error
    return {name: array if array.ndim else array.item() for name, array in arrays.items()}


def _arguments(arrays: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    keys: dict[str, str] = {}
    for key in arrays:
        if key in _NAMES and keys.setdefault(_NAMES[key], key) != key:
            raise ValueError(
                f"{path} has both {keys[_NAMES[key]]!r} and {key!r}, and either could be the "
                f"{_NAMES[key]}. Keep one."
            )
        near = [] if key in (*_NAMES, *_CSR) else difflib.get_close_matches(key, _ALIASES, 1, 0.85)
        if near:
            raise ValueError(f"{path} has the array {key!r}. Rename it to {near[0]!r} or drop it.")
    return {name: arrays[key] for name, key in keys.items()}


def _table(arrays: dict[str, Any], path: str | os.PathLike[str]) -> Table:
    """Take the outcome columns out of `arrays`."""
    if missing := [name for name in _COLUMNS if name not in arrays]:
        raise ValueError(f"{path} lists outcomes, but has no array {missing[0]!r}.")
    present = [name for name in (*_COLUMNS, "terminated", "time") if name in arrays]
    table: dict[str, Array] = {name: np.asarray(arrays.pop(name)) for name in present}
    for name, column in table.items():
        kinds = "biuf" if name in ("probability", "reward", "terminated") else "iu"
        if column.shape != (table["state"].size,) or column.dtype.kind not in kinds:
            wanted = "integers" if kinds == "iu" else "numbers"
            raise ValueError(f"In {path}, {name} must be a vector of {wanted}, one per outcome.")
    return table


def _sparse(arrays: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """The transitions of a file in `scipy.sparse.save_npz`'s layout, and which of them end."""
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # compiled code trusts the indices
        matrices = {"transitions": matrix}
        if "ends" in arrays:
            ends = (arrays["ends"], arrays["indices"], arrays["indptr"])
            matrices["terminated"] = sparse.csr_array(ends, shape=matrix.shape)
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise ValueError(f"{path} holds a damaged sparse matrix: {error}") from error
    return matrices

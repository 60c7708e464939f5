"""A policy as one safetensors file: its weights, and a JSON header that describes its parts."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dynpg_torch.policies.blueprint import Blueprint, build, describe, find, probe
from dynpg_torch.policies.part import PARTS
from dynpg_torch.policies.policy import Policy
from dynpg_torch.runtime.files import replacing
from dynpg_torch.runtime.memory import require_memory

FORMAT_VERSION = 1
# One key, as safetensors writes several in random order and equal policies give equal files.
_KEY = "dynpg_torch.policy"


def check_policy(policy: Any) -> None:
    """Refuse anything but a `Policy`, with a hint for the model or solution that holds one."""
    if type(policy) is not Policy:
        hint = ": pass its .policy" if hasattr(policy, "policy") else ", such as model.policy"
        raise ValueError(f"Got {type(policy).__name__} in place of a Policy{hint}.")


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write a policy to one safetensors file. A failed write leaves the previous file whole.

    Args:
        policy: Such as `model.policy`.
        path: The file, by convention ending in `.safetensors`. Missing folders are made.
    """
    check_policy(policy)
    blueprint = describe(policy)
    tensors = _tensors(policy, blueprint)
    header = {
        "version": FORMAT_VERSION,
        "checksum": _checksum(blueprint, tensors),
        "policy": blueprint,
        "probe": probe(policy, blueprint),
    }
    with replacing(path) as draft:
        # safetensors makes its file private to the owner, whatever the umask says.
        draft.touch()
        mode = draft.stat().st_mode
        try:
            save_file(tensors, draft, {_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        draft.chmod(mode)


def load_policy(path: str | os.PathLike[str], network: nn.Module | None = None) -> Policy:
    """Read a policy written by `save_policy`, on the CPU and in evaluation mode.

    This needs neither the problem nor Lightning, and runs no code from the file.

    Args:
        path: The file.
        network: If the policy was trained with your own module, one of the same architecture.
            The weights go into copies of it.

    Raises:
        ValueError: The file is cut short, damaged, not a policy, from a newer release or past
            the memory limit; or `network` is missing or does not fit.
    """
    header, tensors = _read(Path(path))
    blueprint = header["policy"]
    own = [entry["own"] for entry in find(blueprint, "own").values()]
    if own and not isinstance(network, nn.Module):
        raise ValueError(
            f"{path} holds the weights of your own network ({own[0]}), and a file never names code "
            "to run. Pass one of the same architecture: load_policy(path, network=module)."
        )
    if network is not None and not own:
        raise ValueError(f"{path} holds one of the library's networks: leave out `network`.")
    try:
        # Constructors draw initial weights, which must not move the global generator.
        with torch.random.fork_rng(devices=[]):
            policy = _assemble(blueprint, tensors, network)
        outputs, saved = torch.tensor(probe(policy, blueprint)), torch.tensor(header["probe"])
        # Loose enough for another machine's rounding, even in half precision.
        if (outputs - saved).norm() > 0.02 * saved.norm():
            raise RuntimeError("The shapes match, but its outputs differ: check its activations.")
    except (RuntimeError, KeyError, TypeError, IndexError, AttributeError) as error:
        cause = f"the {type(network).__name__} given as `network`" if own else "its own header"
        detail = " ".join(str(error).split())
        raise ValueError(f"The weights in {path} do not fit {cause}. {detail}") from error
    check_policy(policy)
    return policy.eval()


def _tensors(policy: Policy, blueprint: Blueprint) -> dict[str, Tensor]:
    """The weights by name. A stack's share one tensor each, with a first axis for its steps."""
    tensors = policy.state_dict()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is not a tensor. Keep the network's state in buffers.")
    for name, entry in find(blueprint, "steps").items():
        for key in policy.get_submodule(f"{name}.0").state_dict():
            steps = [tensors.pop(f"{name}.{step}.{key}") for step in range(entry["steps"])]
            tensors[f"{name}.{key}"] = torch.stack(steps)
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in seen else tensor  # tied weights
        seen.add(storage)
    return tensors


def _checksum(blueprint: Blueprint, tensors: dict[str, Tensor]) -> int:
    total = zlib.crc32(json.dumps(blueprint).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        start = file.read(9)
    require_memory(path.stat().st_size, str(path), "Load it on a larger machine")
    try:
        with safe_open(path, "pt") as file:
            header = _header((file.metadata() or {}).get(_KEY), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} {_diagnosis(start)}") from error
    blueprint = header.get("policy", {})
    if header.get("checksum") != _checksum(blueprint, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or save it again.")
    if unknown := {entry["part"] for entry in find(blueprint, "part").values()} - set(PARTS):
        raise ValueError(
            f"{path} uses the part {min(unknown)!r}, which this release does not have. Upgrade "
            "dynpg_torch."
        )
    return header, tensors


def _diagnosis(start: bytes) -> str:
    """Why safetensors could not open a file that begins with these 9 bytes."""
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04\x95", b"\x80\x05\x95")):
        return (
            "is not a policy file but a zip or pickle archive, such as a checkpoint or a .pt2 "
            "export. Read a checkpoint with load_from_checkpoint, then save its .policy."
        )
    # The format opens with its header's length in 8 bytes, and then the header's brace.
    if not any(start[4:8]) and start[8:] in (b"", b"{"):
        return f"is {'truncated or damaged' if start else 'empty'}. Copy or save it again."
    return "is not a policy file: it is not in the safetensors format that save_policy writes."


def _header(text: str | None, path: Path) -> dict[str, Any]:
    if text is None:
        raise ValueError(f"{path} is a safetensors file, but not a policy from save_policy.")
    try:
        header = json.loads(text)
        newer = header["version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged header. Copy or save it again.") from error
    if newer:
        raise ValueError(
            f"{path} has the newer format version {header['version']}, and this release reads up "
            f"to version {FORMAT_VERSION}. Upgrade dynpg_torch."
        )
    return header


def _assemble(blueprint: Blueprint, tensors: dict[str, Tensor], own: nn.Module | None) -> Policy:
    # load_state_dict is quadratic in a module's children, so further steps are loaded one by one.
    later: dict[str, list[nn.Module]] = {}
    for name, entry in find(blueprint, "steps").items():
        keys = [key.removeprefix(f"{name}.") for key in tensors if key.startswith(f"{name}.")]
        stacked = {key: tensors.pop(f"{name}.{key}") for key in keys}
        if {len(tensor) for tensor in stacked.values()} != {entry["steps"]}:
            raise IndexError(f"{name} should hold {entry['steps']} steps.")
        later[name] = []
        for step in range(entry["steps"]):
            weights = {key: tensor[step] for key, tensor in stacked.items()}
            if step:
                later[name].append(_filled(build(entry["each"], tensors, own), weights))
            else:
                tensors |= {f"{name}.0.{key}": tensor for key, tensor in weights.items()}
    policy = _filled(build(blueprint, tensors, own), tensors)
    for name, networks in later.items():
        policy.get_submodule(name).extend(networks).requires_grad_(False)
    return policy


def _filled(module: Any, weights: dict[str, Tensor]) -> Any:
    # Assigning keeps the file's dtypes; cloning lets go of the mapped file.
    module.load_state_dict({key: tensor.clone() for key, tensor in weights.items()}, assign=True)
    return module

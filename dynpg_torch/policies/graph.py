"""`Policy.act` as tensor operations alone, with no Python branch on the data, for export."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dynpg_torch.policies.observations import Observations
from dynpg_torch.policies.policy import Policy
from dynpg_torch.policies.stack import Stack


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes: a scan's body can hold none of its own."""
    found = dict(network.named_parameters()) | dict(network.named_buffers())
    for prefix, module in network.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


class StackGraph(nn.Module):
    """A `Stack` as one network, and its weights with a first axis for the step.

    Running every step's network on every row would cost H times too much, and gathering weights
    row by row would take a network's memory per row. So rows are sorted by step and cut into
    equal blocks that each hold one step, and a scan runs one network a block. Padding at most
    doubles the rows.
    """

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.horizon, self.depth = stack.horizon, len(stack.networks)
        # In a list, so that its own weights stay out of the exported file.
        self.template = [copy.deepcopy(stack.networks[0]).cpu().eval()]
        steps = [_tensors(network) for network in stack.networks]
        self.names = list(steps[0])
        for i, name in enumerate(self.names):
            self.register_buffer(f"weight{i}", torch.stack([step[name].detach() for step in steps]))

    def _block(self, carry: Tensor, step: Tensor, x: Tensor, *stacked: Tensor) -> list[Tensor]:
        weights = [tensor.index_select(0, step).squeeze(0) for tensor in stacked]
        named = dict(zip(self.names, weights, strict=True))
        return [carry.clone(), functional_call(self.template[0], named, (x,))]

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """Outputs [n, k] for packed observations at steps [n]."""
        n = x.shape[0]
        rows = torch.arange(n)
        steps, order = (self.horizon - 1 - t).clamp_max(self.depth - 1).sort()
        new = (steps != steps[(rows - 1).clamp_min(0)]) | (rows == 0)
        starts = new.nonzero()[:, 0]
        size = ((n - 1) // new.sum() + 1).item()
        torch._check(size >= 1)
        place = (rows - starts[new.long().cumsum(0) - 1]) % torch.full((), size, dtype=torch.int64)
        heads = (place == 0).nonzero()
        torch._check(heads.shape[0] >= 1)
        blocks = order[(heads + torch.arange(size)).clamp_max(n - 1)]
        _, outputs = torch.ops.higher_order.scan(
            self._block, [torch.zeros(1)], [steps[heads], x[blocks]], tuple(self.buffers())
        )
        unsorted = torch.zeros_like(order).scatter(0, order, rows)
        return outputs[((place == 0).long().cumsum(0) - 1)[unsorted], place[unsorted]]


class ActGraph(nn.Module):
    """A copy of a policy on the CPU, from a batch `obs`, `t` [n] and `mask` to greedy actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        stacks = {id(part): StackGraph(part) for part in policy.modules() if type(part) is Stack}
        self.policy = copy.deepcopy(policy, stacks)
        self.horizon = policy.horizon
        self.cpu().eval().requires_grad_(False)
        if any(x.is_floating_point() and x.itemsize < 4 for x in self.state_dict().values()):
            self.float()  # CPU runtimes lack most half-precision operators
        leaves = [leaf for _, leaf in policy.observations.leaves]
        self.has_boxes = any(leaf["kind"] == "box" for leaf in leaves)
        self.has_categories = any(leaf["kind"] == "discrete" for leaf in leaves)
        # One entry for each column of `obs`; a count of 0 marks a Box's column.
        for name, key in (("first", "start"), ("counts", "n")):
            columns = [x for leaf in leaves for x in leaf.get(key, [0] * math.prod(leaf["shape"]))]
            self.register_buffer(name, torch.tensor(columns) if self.has_categories else None)
        self.register_buffer("invalid_obs_t_or_mask", torch.zeros(1, dtype=torch.int64))

    first: Tensor
    counts: Tensor
    invalid_obs_t_or_mask: Tensor

    def forward(self, obs: Tensor, t: Tensor, mask: Tensor | None = None) -> Tensor:
        """Actions [n, ...] in the problem's own space."""
        x, invalid = self._pack(obs)
        if self.horizon is not None:
            invalid = invalid | (t < 0) | (t >= self.horizon)
        outputs = self.policy.outputs(x, t, mask)
        if mask is not None:
            invalid = invalid | ~(outputs > -math.inf).any(1)
        actions = self.policy.actions.to_space(self.policy.actions.greedy(outputs))
        # ONNX has no assertion, but every runtime refuses an index that is out of range.
        zeros = self.invalid_obs_t_or_mask.index_select(0, invalid.long())
        return actions + zeros.reshape(-1, *[1] * (actions.dim() - 1))

    def _pack(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """What `Observations.pack` gives, and which rows [n] it would refuse."""
        observations = self.policy.observations
        columns = obs.reshape(obs.shape[0], -1)
        if not self.has_categories:
            x = obs if obs.is_floating_point() else obs.float()
            invalid = ~(x.reshape(columns.shape).abs() < math.inf).all(1)
            return (x if observations.spec["kind"] == "box" else x.double()), invalid
        x = (columns.double() if self.has_boxes else columns) - self.first
        valid = (x >= 0) & (x < self.counts)
        if self.has_boxes:
            free = self.counts == 0
            valid = (valid & (x == x.floor())) | (free & (x.abs() < math.inf))
        return (x.double() if observations.states is None else x[:, 0]), ~valid.all(1)


def example_obs(observations: Observations, n: int) -> Tensor:
    """A batch in the shape and dtype of the exported `obs`."""
    leaves = [leaf for _, leaf in observations.leaves]
    kinds = {leaf.get("dtype", "float32") for leaf in leaves if leaf["kind"] == "box"}
    if observations.spec["kind"] != "group":
        dtype = getattr(torch, kinds.pop()) if kinds else torch.int64
        return torch.zeros(n, *observations.spec["shape"], dtype=dtype)
    dtype = torch.float64 if "float64" in kinds else torch.float32 if kinds else torch.int64
    return torch.zeros(n, sum(math.prod(leaf["shape"]) for leaf in leaves), dtype=dtype)

"""The processes of a run. With one process every method does nothing."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dynpg_torch.runtime.seeds import draw_seed, seeded


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together.

    All ranks must make the same calls to `sum` and `gather`, in one order.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def share(self, count: int) -> int:
        """This rank's part of `count` samples."""
        return count // self.size + (self.rank < count % self.size)

    def own(self, generator: torch.Generator) -> torch.Generator:
        """A stream for this rank's samples, split off the one that all ranks share."""
        return seeded(draw_seed(generator), self.rank)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of `tensor` over the ranks."""
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def total(self, count: int) -> int:
        """The sum of a count over the ranks."""
        return count if self.size == 1 else int(self.sum(torch.tensor(count)))

    def gather(self, tensor: Tensor) -> Tensor:
        """All ranks' rows [n_rank, ...], joined in rank order."""
        if self.size == 1:
            return tensor
        counts = self.sum(torch.eye(self.size, dtype=torch.int64)[self.rank] * len(tensor))
        padded = tensor.new_zeros((int(counts.max()), *tensor.shape[1:]), device=self.device)
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded)
        return torch.cat([p[:n] for p, n in zip(parts, counts, strict=True)]).to(tensor.device)

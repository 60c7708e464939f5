"""The values that a run logs."""

import torch
from torch import Tensor
from torchmetrics import Metric


class Curves(Metric):
    """The means of named scalars over updates and ranks, all in one state.

    `self.log` would cost more per scalar than a whole tabular stage takes.
    """

    full_state_update = False
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, scalars: dict[str, float]) -> None:
        """Add one reading of each scalar. Between resets the names must stay the same."""
        self.names = list(scalars)
        row = [[float(value) for value in scalars.values()]]
        # Only a reduction over ranks needs the device.
        device = self.device if self.distributed_available_fn() else "cpu"
        self.rows.append(torch.tensor(row, dtype=torch.float64, device=device))

    def compute(self) -> dict[str, Tensor]:
        """Each scalar's mean."""
        rows = self.rows if isinstance(self.rows, Tensor) else torch.cat(self.rows)
        return dict(zip(self.names, rows.mean(0).cpu(), strict=True))

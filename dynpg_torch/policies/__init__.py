"""Policies as plain `nn.Module`s. Nothing here needs Lightning, Numba or Gymnasium."""

from dynpg_torch.policies.actions import DiscreteActions, GaussianActions
from dynpg_torch.policies.build import make_network, make_policy
from dynpg_torch.policies.networks import MLP, Network, Scaler
from dynpg_torch.policies.observations import Observations
from dynpg_torch.policies.policy import Policy
from dynpg_torch.policies.stack import Stack
from dynpg_torch.policies.tables import Table, TableStack

__all__ = [
    "MLP",
    "DiscreteActions",
    "GaussianActions",
    "Network",
    "Observations",
    "Policy",
    "Scaler",
    "Stack",
    "Table",
    "TableStack",
    "make_network",
    "make_policy",
]

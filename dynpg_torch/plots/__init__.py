"""Pictures of training and of policies.

Each function returns a Matplotlib `Figure`, or draws on the `axes` it is given. None touches
pyplot's global state.
"""

from dynpg_torch.plots.curves import convergence
from dynpg_torch.plots.maps import policy_figures, policy_map, stopping_boundary

__all__ = ["convergence", "policy_figures", "policy_map", "stopping_boundary"]

"""The heavy-ball optimiser and the decaying step sizes of Klein 2024, Chapter 6."""

from dynpg_torch.optim.decay import PowerDecay, best_step_exponent, convergence_rate
from dynpg_torch.optim.heavy_ball import HeavyBall

__all__ = ["HeavyBall", "PowerDecay", "best_step_exponent", "convergence_rate"]

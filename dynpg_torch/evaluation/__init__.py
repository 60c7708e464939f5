"""How good a policy is: exactly where there is a model, otherwise on fresh samples."""

from dynpg_torch.evaluation.evaluate import evaluate
from dynpg_torch.evaluation.result import Evaluation

__all__ = ["Evaluation", "evaluate"]

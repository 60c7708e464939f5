"""Measure gradient domination, and the other conditions that SGD's convergence rates rest on."""

from importlib import import_module
from typing import Any

# Names load on first use, so that an estimate does not wait for Lightning and torchmetrics.
_HOMES = {
    "estimate_gradient_domination": "estimate",
    "GradientDomination": "result",
    "GradientDominationMonitor": "monitor",
    "DominationFit": "metrics",
    "ConvergenceRate": "metrics",
    "LocalSmoothness": "metrics",
    "NoiseConstants": "metrics",
    "check_analyticity": "analyticity",
    "Analyticity": "analyticity",
    "Finding": "analyticity",
    "estimate_stay_probability": "staying",
    "StayProbability": "staying",
    "softmax_domination": "softmax",
    "SoftmaxDomination": "softmax",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

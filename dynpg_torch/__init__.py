"""Dynamic Policy Gradient: train one policy per time step, last step first."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, as importing Lightning, Numba or Matplotlib takes seconds.
_HOMES = {
    "TabularMDP": "problems.tabular",
    "Simulator": "problems.simulator",
    "check_simulator": "problems.checker",
    "GymnasiumProblem": "problems.environment",
    "Policy": "policies",
    "save_policy": "policies.saving",
    "load_policy": "policies.saving",
    "export_policy": "policies.export",
    "policy_to_csv": "evaluation.policy_csv",
    "load_problem": "problems.lookup",
    "Algorithm": "algorithms",
    "DynPG": "algorithms",
    "DynAC": "algorithms",
    "DynNPG": "algorithms",
    "SimPG": "algorithms",
    "PG": "algorithms",
    "NPG": "algorithms",
    "HPMD": "algorithms",
    "estimate_gradient_domination": "diagnostics",
    "GradientDominationMonitor": "diagnostics",
    "HeavyBall": "optim",
    "PowerDecay": "optim",
    "solve": "exact",
    "evaluate": "evaluation",
}
_PACKAGES = {
    "catalogue": "problems.catalogue",
    "diagnostics": "diagnostics",
    "exact": "exact",
    "optim": "optim",
    "plots": "plots",
    "policies": "policies",
    "theory": "theory",
}
__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{_PACKAGES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

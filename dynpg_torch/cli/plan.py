"""What the theorems ask for on one problem, as text."""

from decimal import Decimal

from dynpg_torch import theory
from dynpg_torch.problems.tabular import TabularMDP

_DELTA = 0.05
Row = tuple[str, str, str, str, str]


def describe(mdp: TabularMDP, epsilon: float) -> str:
    """A table of each algorithm's step size and step count for an error of `epsilon`."""
    rows, notes = _finite(mdp, epsilon) if mdp.horizon else _discounted(mdp, epsilon)
    rows.insert(0, ("Algorithm", "Source", "Stages", "Step size", "Steps"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    constants = (
        f"epsilon {epsilon:g}, reward bound {theory.reward_bound(mdp):.4g}, action gap "
        f"{theory.action_gap(mdp):.4g}, mismatch {theory.mismatch(mdp):.4g}, uniform mu"
    )
    closing = 'preset="paper" takes these step sizes. The defaults need far fewer steps.'
    return "\n".join([repr(mdp), constants, "", *table, "", *notes, closing])


def _finite(mdp: TabularMDP, epsilon: float) -> tuple[list[Row], list[str]]:
    rows = [
        _staged("DynPG", "Thm 4.24", theory.dynpg_schedule(mdp, epsilon)),
        _staged("DynNPG", "Thm 5.27", theory.dynpg_schedule(mdp, epsilon, natural=True)),
        _single(
            "SimPG *", "Thm 4.15", theory.simpg_step_size(mdp), theory.simpg_steps(mdp, epsilon)
        ),
    ]
    dynamic = theory.sampled_dynpg_schedule(mdp, epsilon, _DELTA)
    simultaneous = theory.sampled_simpg_schedule(mdp, epsilon, _DELTA)
    rows.append(_staged("DynPG, sampled", "Thm 4.36", dynamic))
    rows.append(_staged("SimPG, sampled *", "Thm 4.30", simultaneous))
    return rows, [
        "* With the unknown constant at its best, 1/A. These counts promise nothing.",
        f"Sampled runs succeed with probability {1 - _DELTA:g}. They take "
        f"{_count(dynamic.trajectories)} (DynPG) and {_count(simultaneous.trajectories)} (SimPG) "
        "trajectories.",
    ]


def _discounted(mdp: TabularMDP, epsilon: float) -> tuple[list[Row], list[str]]:
    rows = [
        _staged("DynPG", "Thm 5.24", theory.dynpg_schedule(mdp, epsilon)),
        _staged("DynPG, stack", "Thm 5.22", theory.dynpg_schedule(mdp, epsilon, stationary=False)),
        _staged("DynNPG", "Thm 5.27", theory.dynpg_schedule(mdp, epsilon, natural=True)),
        _single("PG *", "Thm 3.21", theory.pg_step_size(mdp), theory.pg_steps(mdp, epsilon)),
        _single("NPG", "Sec 5.4.4", theory.npg_step_size(mdp), theory.npg_steps(mdp, epsilon)),
        ("HPMD", "Li et al.", "1", "growing", _count(theory.hpmd_steps(mdp, epsilon))),
        (
            "HPMD, sampled",
            "Li et al.",
            "1",
            "growing",
            _count(theory.sampled_hpmd_steps(mdp, epsilon)),
        ),
    ]
    return rows, ["* With the unknown constant at its best, 1/A. The true count may be far larger."]


def _staged(name: str, source: str, plan: theory.Schedule | theory.SampledSchedule) -> Row:
    first, last = f"{plan.step_sizes[0]:.3g}", f"{plan.step_sizes[-1]:.3g}"
    sizes = first if first == last else f"{first} to {last}"
    return name, source, _count(len(plan.steps)), sizes, _count(sum(plan.steps))


def _single(name: str, source: str, size: float, steps: int) -> Row:
    return name, source, "1", f"{size:.3g}", _count(steps)


def _count(count: float) -> str:
    return f"{int(count):,}" if count < 1e12 else f"{Decimal(count):.2e}"

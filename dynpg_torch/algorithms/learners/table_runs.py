"""What all sampled tabular learners share: N runs, with a policy and curves for each."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray as Array
from scipy import special

from dynpg_torch.algorithms.learners.base import Learner, Objective
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.estimators.model import Assessment, all_logits
from dynpg_torch.estimators.tabular import Sampler
from dynpg_torch.evaluation.tables import TableValues
from dynpg_torch.policies import Policy, Table, TableStack, make_policy
from dynpg_torch.policies.tables import NEVER
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory
from dynpg_torch.updates.batch import Batch, objective

_QUANTILES = {"q10": 0.1, "median": 0.5, "q90": 0.9}
_ENTROPY_ENTRIES = 200_000


class Policies(Sequence[Policy]):
    """Each run's policy, built when it is asked for."""

    def __init__(self, count: int, build: Callable[[int], Policy]) -> None:
        self._runs, self._build = range(count), build

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        runs = self._runs[index]
        return [*map(self._build, runs)] if isinstance(index, slice) else self._build(runs)


class TableRuns(Learner):
    """Trains N tables or stacks of tables from samples. `policy` is that of run 0.

    The model serves as the simulator and draws the curves. No update reads it.

    Attributes:
        greedy: Whether the tables hold one action a state, as bytes.
        tables: Probabilities [N, T, M] over the sampler's moves, last time step first.
        spent: Each run's environment steps [N].
        points: For each curve, its points so far, each [N].
    """

    problem: TabularMDP
    remembered: tuple[str, ...] = ("tables", "spent")
    follows_trainer = False

    def __init__(self, problem: TabularMDP, settings: Settings, greedy: bool = False) -> None:
        super().__init__(problem, settings)
        if problem.horizon is not None and settings.stages:
            raise ValueError("With a horizon the time steps set the stages: leave out stages.")
        self.runs, self.greedy = settings.runs or 1, greedy
        self.sampler, self.mu = Sampler(problem), problem.distribution(settings.mu, "mu")
        self.value_of = TableValues(self.sampler, settings.entropy or 0.0)
        self.policy = self._empty_policy()
        if settings.backward and settings.algorithm != "DynAC" and problem.horizon is None:
            stack = TableStack(problem.states, problem.actions, 1, greedy, growing=True)
            self.stack = make_policy(problem, stack)
        self.points: dict[str, list[Array]] = {}

    @property
    def frozen(self) -> TableStack:
        """The tables of `stack`, where there is one."""
        return cast(TableStack, cast(Policy, self.stack).network)

    def allocate(self, count: int, filled: int) -> None:
        """Make `count` tables a run. The first `filled` are uniform, or take the first action."""
        legal, dtype = self.sampler.legal, np.dtype(np.uint8 if self.greedy else float)
        require_memory(
            self.runs * (count + 2 * filled) * legal.shape[1] * dtype.itemsize,
            f"Keeping {count:,} tables for each of {self.runs:,} runs",
            "Lower runs, or the number of stages",
        )
        self.spent = np.zeros(self.runs, np.int64)
        self.tables = np.zeros((self.runs, count, legal.shape[1]), dtype)
        actions, owners = self.sampler.state_sums(legal.astype(int)), self.sampler.moves.owners
        if self.greedy:
            before = actions.cumsum(1) - actions
            self.tables[:, :filled] = legal & (legal.cumsum(1) == before[:, owners] + 1)
        else:
            self.tables[:, :filled] = legal / actions[:, owners]

    def in_hand(self, runs: slice = slice(None)) -> Array:
        """The tables [n, H, M] or [n, 1, M] that the runs would act with now."""
        return self.tables[runs]

    def _empty_policy(self) -> Policy:
        mdp = self.problem
        if self.greedy and mdp.horizon:
            return make_policy(mdp, TableStack(mdp.states, mdp.actions, mdp.horizon, greedy=True))
        return make_policy(mdp, Table(mdp.states, mdp.actions, mdp.horizon).requires_grad_(False))

    def logits_of(self, tables: Array) -> Array:
        """Finite logits [T, S, A] from probabilities [T, M]."""
        with np.errstate(divide="ignore"):
            return self.sampler.table(np.log(tables, dtype=float).clip(NEVER), NEVER)

    def actions_of(self, tables: Array) -> Array:
        """The actions [T, S] of greedy tables [T, M]."""
        cells = self.sampler.cells[tables.nonzero()[1]]
        return (cells % self.problem.actions).reshape(len(tables), -1)

    def write(self, policy: Policy, run: int = 0, changed: slice = slice(None)) -> Policy:
        """Copy a run's tables in hand, or only the `changed` ones, into `policy`."""
        tables, network = self.in_hand(slice(run, run + 1))[0, changed], policy.network
        if isinstance(network, TableStack):
            network.tables[::-1][changed, :, 0] = self.actions_of(tables)
        else:
            shape = (-1, self.problem.states, self.problem.actions)
            logits = cast(Table, network).logits.numpy().reshape(shape)
            logits[::-1][changed] = self.logits_of(tables)
        return policy

    @property
    def policies(self) -> Sequence[Policy]:
        """Each run's policy."""
        return Policies(self.runs, lambda run: self.write(self._empty_policy().eval(), run))

    @property
    def run_curves(self) -> dict[str, Array]:
        """Each curve's points [N, points]."""
        return {name: np.stack(points, 1) for name, points in self.points.items()}

    def record(self, gradient_steps: Array, **others: Array) -> None:
        """Add a point to every run's curves."""
        values = self.value_of(self.in_hand())
        point = {"value": values, "gap": (self.value_of.optimum - values).clip(0), **others}
        point.update(gradient_steps=gradient_steps, env_steps=self.spent)
        for name, numbers in point.items():
            self.points.setdefault(name, []).append(numbers.copy())

    def report(self) -> dict[str, float]:
        """The last point's means over the runs, and with several runs its quantiles."""
        last = {name: points[-1] for name, points in self.points.items() if "steps" not in name}
        scalars = {name: float(numbers.mean()) for name, numbers in last.items()}
        for name in ("value", "gap") if self.runs > 1 else ():
            found = np.quantile(last[name], list(_QUANTILES.values()))
            scalars.update({f"{name}/{q}": x for q, x in zip(_QUANTILES, found, strict=True)})
        return {**scalars, "entropy": self._entropy()}

    def _entropy(self) -> float:
        """The mean over states, from as many runs and time steps as are cheap to read."""
        rows = max(1, _ENTROPY_ENTRIES // self.tables.shape[2])
        tables = self.in_hand(slice(max(1, rows // (self.problem.horizon or 1))))
        tables = tables[:, :: -(-tables.shape[1] // rows)]
        return float(special.entr(tables.astype(float)).sum(-1).mean()) / self.problem.states

    def figures(self) -> dict[str, Any]:
        """Run 0's policy, and with several runs the spread of their gaps."""
        from dynpg_torch.plots import convergence

        figures = super().figures()
        if self.runs > 1 and self.points:
            figures["runs"] = convergence({self.settings.algorithm: self.run_curves}, x="env_steps")
        return figures

    def assessed(self) -> Assessment:
        """Everything exact about run 0's policy in hand."""
        tables = self.sampler.table(self.in_hand(slice(1))[0, ::-1], 0.0)
        return Assessment(self.problem, tables, self.mu, self.settings.entropy or 0.0)

    def bandit(self) -> tuple[Array, Array]:
        """The logits [M] and exact Q [S, A] of run 0's current stage."""
        return np.zeros(len(self.sampler.cells)), self.assessed().q[0]

    def stage_objective(self) -> Objective:
        """Minus run 0's exact objective, on a copy of its logits."""
        mdp, entropy = self.problem, self.settings.entropy or 0.0
        if self.settings.backward:
            start, q = self.bandit()
            table = Table(mdp.states, mdp.actions)
            policy = make_policy(mdp, table)
            policy.legal = None
            table.logits.numpy()[:] = self.sampler.table(start.clip(NEVER), NEVER)
            batch = Batch(torch.arange(mdp.states), torch.tensor(q), weights=torch.tensor(self.mu))
            return lambda: -objective(policy, batch), list(policy.parameters())
        policy = self.policies[0].requires_grad_()
        weight = cast(Table, policy.network).weight

        def loss() -> torch.Tensor:
            now = Assessment(mdp, all_logits(mdp, policy).softmax(-1).numpy(), self.mu, entropy)
            slope = (weight.detach() - weight) * torch.from_numpy(now.gradient).view_as(weight)
            return slope.sum() - float(self.mu @ now.values[0])

        return loss, [weight]

    def snapshot(self) -> dict[str, Any]:
        """The remembered attributes, and each curve as one tensor."""
        points = {name: torch.from_numpy(np.stack(rows)) for name, rows in self.points.items()}
        return {**super().snapshot(), "points": points}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Take up a `snapshot`."""
        super().restore(snapshot)
        self.points = {name: list(rows.cpu().numpy()) for name, rows in snapshot["points"].items()}

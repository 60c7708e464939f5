"""Which learner serves which algorithm, problem, gradient and policy."""

from dataclasses import replace
from importlib import import_module

from dynpg_torch.algorithms.learners.base import Learner
from dynpg_torch.algorithms.learners.mirror_rules import update_of
from dynpg_torch.algorithms.settings import Settings
from dynpg_torch.policies.actions import DiscreteActions, actions_of
from dynpg_torch.policies.observations import observations_of
from dynpg_torch.problems.problem import Problem, check_criterion
from dynpg_torch.problems.simulator import Simulator
from dynpg_torch.problems.tabular import TabularMDP


def make_learner(problem: Problem, settings: Settings) -> Learner:
    """Fill in the policy and the gradient that suit `problem`, and build their learner."""
    settings = _completed(problem, settings)
    if settings.gradient == "exact":
        name = _exact(settings)
    elif isinstance(problem, TabularMDP) and settings.policy == "tabular":
        name = _sampled_table(settings)
    elif isinstance(problem, Simulator):
        name = _simulated(problem, settings)
    else:
        name = _episodic(settings)
    module, _, kind = name.partition(".")
    learner = getattr(import_module(f"{__package__}.learners.{module}"), kind)
    unread = settings.options() - learner.reads
    if settings.policy != "mlp" and settings.algorithm != "DynAC":
        unread |= settings.options() & {"hidden", "activation"}
    if unread:
        policy = settings.policy if isinstance(settings.policy, str) else "custom"
        raise ValueError(
            f"{settings.algorithm} with {settings.gradient} gradients and a {policy} policy does "
            f"not use {', '.join(sorted(unread))} here: leave it out."
        )
    return learner(problem, settings)


def _completed(problem: Problem, settings: Settings) -> Settings:
    name = settings.algorithm
    if not isinstance(problem, Problem):
        raise ValueError(
            f"{name} needs a dp.TabularMDP, a dp.Simulator or a dp.GymnasiumProblem, not "
            f"{problem!r:.60}."
        )
    for space in ("observation_space", "action_space"):
        if not hasattr(problem, space):
            raise ValueError(f"{type(problem).__name__} must set {space} to a Gymnasium space.")
    horizon, _ = check_criterion(problem.horizon, problem.discount)
    if name == "SimPG" and horizon is None:
        raise ValueError("SimPG needs a horizon. For a discount alone, use PG or DynPG.")
    if name in ("PG", "NPG", "HPMD") and horizon is not None:
        raise ValueError(
            f"{name} trains one stationary policy, which a horizon makes suboptimal. Give the "
            "problem a discount alone, or use SimPG or DynPG."
        )
    model = isinstance(problem, TabularMDP)
    if settings.gradient == "exact" and not model:
        raise ValueError('Exact gradients need a TabularMDP: use gradient="sampled".')
    states = observations_of(problem.observation_space).states
    listable = states is not None and isinstance(actions_of(problem.action_space), DiscreteActions)
    if settings.policy == "tabular" and not listable:
        raise ValueError('A table needs Discrete observations and actions: use policy="mlp".')
    shaped = settings.hidden or settings.activation
    policy = settings.policy
    if policy is None:
        policy = "tabular" if listable and not shaped else "mlp"
    gradient = settings.gradient or ("exact" if model and not settings.runs else "sampled")
    if settings.runs and gradient == "exact":
        raise ValueError('With exact gradients all runs would be the same: use gradient="sampled".')
    return replace(settings, policy=policy, gradient=gradient)


def _exact(settings: Settings) -> str:
    if not settings.backward:
        return _exact_one_stage(settings)
    table = settings.policy == "tabular"
    stepwise = {"update", "optimizer", "scheduler"} | ({"lr", "steps"} if table else set())
    if settings.paper or settings.options() & stepwise:
        return "ascent_stages.AscentStages"
    return "exact_stages.GreedyStages" if table else "fitted_stages.FittedStages"


def _exact_one_stage(settings: Settings) -> str:
    update, table = update_of(settings), settings.policy == "tabular"
    stepwise = settings.paper or settings.options() & {"lr", "optimizer", "scheduler"}
    equal_steps = update == "gradient" or (update == "natural" and not table)
    if settings.algorithm != "HPMD" and (
        settings.update == "gradient" or (stepwise and equal_steps)
    ):
        return "gradient_ascent.GradientAscent"
    return "mirror_table.MirrorTable" if table else "mirror_network.MirrorNetwork"


def _sampled_table(settings: Settings) -> str:
    if settings.algorithm == "HPMD":
        return "sampled_mirror.SampledMirror"
    if settings.paper or settings.options() - {"epsilon", "stages", "runs"}:
        return "stochastic_tables.StochasticTables"
    return "replayed_tables.ReplayedTables"


def _simulated(problem: Simulator, settings: Settings) -> str:
    if not settings.backward:
        return "simulated_episodes.SimulatedEpisodes"
    if settings.paper or settings.options() & {"update", "optimizer", "scheduler"}:
        return "stepped_stages.SteppedStages"
    return "backward_passes.BackwardPasses" if problem.horizon else "growing_stages.GrowingStages"


def _episodic(settings: Settings) -> str:
    if settings.paper:
        raise ValueError(
            'preset="paper" starts each stage in states of its own choosing, which reset cannot '
            "do. Leave it out, or use a TabularMDP or a Simulator."
        )
    if settings.algorithm == "HPMD":
        raise ValueError("HPMD needs a TabularMDP or a Simulator. In an environment, use DynAC.")
    if not settings.backward:
        return "whole_episodes.WholeEpisodes"
    if settings.algorithm != "DynAC":
        return "rolled_in.RolledIn"
    table = settings.policy == "tabular"
    return "replay_table.ReplayTable" if table else "replay_network.ReplayNetwork"

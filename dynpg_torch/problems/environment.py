"""A problem that is known only through a Gymnasium environment's `reset` and `step`."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from dynpg_torch.policies.actions import actions_of
from dynpg_torch.policies.observations import describe_space
from dynpg_torch.problems.problem import Problem, check_criterion


class GymnasiumProblem(Problem):
    """A Gymnasium environment, used only through `reset` and `step`.

    Given neither a horizon nor a discount, the horizon is the environment's time limit. A horizon
    replaces that limit. With a discount alone, the limit ends an episode but not its value.

    Args:
        id_or_factory: A registered id, or a function that returns a new environment. Several
            copies are stepped side by side.
        horizon: The number of decisions in an episode.
        discount: The weight of the next step's reward.

    Attributes:
        time_limit: The environment's own limit, or None if it has no `TimeLimit` wrapper.
    """

    def __init__(
        self,
        id_or_factory: str | Callable[[], gym.Env],
        horizon: int | None = None,
        discount: float = 1.0,
    ) -> None:
        if not isinstance(id_or_factory, str) and not callable(id_or_factory):
            raise ValueError(
                f"Give an id, or a function that makes the environment, as in `lambda: "
                f"gymnasium.make(...)`, not {id_or_factory!r:.60}: training needs its own copies."
            )
        self._source = id_or_factory
        with closing(self.make()) as env:
            for space in ("observation_space", "action_space"):
                if getattr(env, space, None) is None:
                    raise ValueError(f"The environment must set {space} to a Gymnasium space.")
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self.time_limit = min((w._max_episode_steps for w in time_limits(env)), default=None)
            spec = env.unwrapped.spec
            self._name = spec.id if spec else type(env.unwrapped).__name__
            self._options = _plain_options(spec.kwargs if spec else {})
        describe_space(self.observation_space)
        actions_of(self.action_space)
        if horizon is None and discount == 1:
            if self.time_limit is None:
                raise ValueError(f"{self._name} has no time limit: give a horizon or a discount.")
            horizon = self.time_limit
        self.horizon, self.discount = check_criterion(horizon, discount)

    def __repr__(self) -> str:
        return f"GymnasiumProblem({self._name!r}, horizon={self.horizon}, discount={self.discount})"

    def make(self) -> gym.Env:
        """A new copy of the environment."""
        source = self._source
        try:
            env: Any = gym.make(source) if isinstance(source, str) else source()
        except gym.error.Error as error:
            raise ValueError(f"Gymnasium cannot make the environment: {error}") from error
        if not isinstance(env, gym.Env):
            raise ValueError(
                f"The function must return one gymnasium.Env, not {type(env).__name__}. Copies of "
                "it are stepped side by side for you."
            )
        return env

    def signature(self) -> dict[str, Any]:
        """Plain values that tell this problem from others, for checking a checkpoint."""
        return {**super().signature(), "environment": self._name, "options": self._options}


def time_limits(env: gym.Env) -> list[TimeLimit]:
    """The `TimeLimit` wrappers round an environment."""
    found = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, TimeLimit):
            found.append(env)
        env = env.env
    return found


def _plain_options(options: dict[str, Any]) -> str:
    # Other objects print their address, which differs from run to run.
    plain = {k: v for k, v in options.items() if isinstance(v, str | int | float | list | tuple)}
    return str(sorted((k, v) for k, v in plain.items() if k != "render_mode"))

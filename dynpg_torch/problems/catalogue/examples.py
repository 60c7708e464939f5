"""Small problems that tell policy-gradient methods apart."""

import math

import numpy as np

from dynpg_torch.problems.models import Outcomes
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.tabular import TabularMDP


def dice(horizon: int | None = 5, discount: float = 1.0, faces: int = 6) -> TabularMDP:
    """Throw a die, then throw again (action 0) or stop and take its number (action 1).

    This is Klein 2024, Section 4.3. State i shows the number i + 1, and the last state is
    "stopped". The game starts with a throw.

    Args:
        horizon: The number of throws.
        discount: The weight of the next throw's reward.
        faces: The die's number of faces.
    """
    if faces < 1:
        raise ValueError(f"faces is {faces}; give at least 1.")
    throw = np.append(np.full(faces, 1 / faces), 0)
    transitions, rewards = np.zeros((faces + 1, 2, faces + 1)), np.zeros((faces + 1, 2))
    transitions[:faces, 0] = throw
    transitions[:, 1, faces] = transitions[faces, 0, faces] = 1
    rewards[:faces, 1] = np.arange(1, faces + 1)
    return TabularMDP(
        transitions,
        rewards,
        horizon,
        discount,
        throw,
        layout="SAS",
        terminated=np.arange(faces + 1) == faces,
        state_names=[*map(str, range(1, faces + 1)), "stopped"],
        action_names=["throw", "stop"],
    )


def committal(horizon: int | None = None, discount: float = 0.9) -> TabularMDP:
    """A fork where sampled PG commits to the wrong branch (Klein 2024, Section 5.4.2).

    State 2 chooses between state 1, whose 300 actions pay -0.3 with noise of size 10, state 3,
    which pays nothing, and state 4, from which two steps pay 1.25 each. States 0, 3 and 6 end the
    episode, and it starts in any of the others.
    """
    fans = [(1, 0, 300, -0.3), (4, 5, 5, 1.25), (5, 6, 5, 1.25)]
    moves = [(s, a, to, reward) for s, to, count, reward in fans for a in range(count)]
    moves += [(2, a, to, 0.0) for a, to in enumerate((1, 3, 4))]
    moves += [(end, 0, end, 0.0) for end in (0, 3, 6)]
    state, action, successor, reward = map(np.array, zip(*moves, strict=True))
    outcomes = Outcomes(state, action, successor, np.ones(len(moves)), reward, successor % 3 == 0)
    initial = np.array([0, 1, 1, 0, 1, 1, 0]) / 4
    noise = [0, 10, 0, 0, 1.25, 1.25, 0]
    return TabularMDP(outcomes, None, horizon, discount, initial, reward_noise=noise)


def stalling_chain(
    horizon: int | None = None, discount: float = 0.9, length: int | None = None
) -> TabularMDP:
    """A chain on which softmax PG first learns the wrong action, and unlearns it link by link.

    Action 0 advances towards state 0, which pays 1 for ever. Action 1 retreats and pays 0.25 at
    once. Advancing is optimal everywhere. The episode starts at the far end.

    Args:
        horizon: The number of steps, or None for no end.
        discount: The weight of the next step's reward.
        length: The number of links; by default the effective horizon, 1 / (1 - discount).
    """
    horizon, discount = check_criterion(horizon, discount)
    if length is None:
        length = math.ceil(horizon / 2) if horizon else round(1 / (1 - discount))
    if length < 1:
        raise ValueError(f"length is {length}; give at least 1.")
    state, action = np.indices((length + 1, 2)).reshape(2, -1)
    successor = np.where(state > 0, (state + 2 * action - 1).clip(max=length), 0)
    reward = np.where(state > 0, action / 4, 1)
    outcomes = Outcomes(state, action, successor, np.ones(len(state)), reward)
    return TabularMDP(outcomes, None, horizon, discount, initial=length)

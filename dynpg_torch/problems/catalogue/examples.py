"""Small problems that tell policy-gradient methods apart."""

import math

import numpy as np

from dynpg_torch.problems.models import Outcomes
from dynpg_torch.problems.problem import check_criterion
from dynpg_torch.problems.tabular import TabularMDP
from dynpg_torch.runtime.memory import require_memory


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
    horizon: int | None = None, discount: float = 0.9, length: int | None = None, actions: int = 6
) -> TabularMDP:
    """A chain on which softmax PG first learns the wrong action, and unlearns it link by link.

    Action 0 advances towards state 0, which pays 1 for ever, and is best in every state. Action 1
    gambles: it jumps to state 0 or ends the episode. That is worth a share of advancing which grows
    from 1/2 to nearly 1 along the chain, so it looks best until the next link has been learned.
    The other actions end the episode. Their gradients keep raising the gamble, so that each link
    takes a multiple of the last one's time. The episode starts at the far end.

    Args:
        horizon: The number of steps, or None for no end.
        discount: The weight of the next step's reward.
        length: The number of links; by default half the horizon, or 1 / (1 - discount).
        actions: The number of actions. More make the stall longer.
    """
    horizon, discount = check_criterion(horizon, discount)
    if length is None:
        length = math.ceil(horizon / 2) if horizon else round(1 / (1 - discount))
    if length < 1 or actions < 2:
        raise ValueError(f"length is {length} and actions {actions}; give at least 1 and 2.")
    size = 200 * (length + 1) * actions
    require_memory(size, f"A chain of {length:,} links", "Give a smaller length")
    links = np.arange(1, length + 1)
    # The worth of reaching state 0 after that many steps.
    worth = discount ** (links - 1)
    if horizon:
        left = (horizon - links).clip(0)
        worth = worth * (left if discount == 1 else 1 - discount**left)
    chances = (1 + links / (length + 1)) / 2 * worth / (worth[0] or 1)
    moves = [(0, a, 0, 1.0, 1.0, False) for a in range(actions)]
    for s, chance in enumerate(chances, 1):
        moves += [(s, 0, s - 1, 1.0, 0.0, False), (s, 1, 0, chance, 0.0, False)]
        moves += [(s, a, s, 1 - chance * (a == 1), 0.0, True) for a in range(1, actions)]
    outcomes = Outcomes(*map(np.array, zip(*moves, strict=True)))
    return TabularMDP(outcomes, None, horizon, discount, initial=length)

"""Small environments whose best returns are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit


class Toy(gym.Env):
    """Counts the steps of all copies, and refuses illegal actions and steps after the end."""

    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.over = 0, False
        self.start()
        return self.observe(), self.info()

    def step(self, action):
        assert not self.over and self.action_space.contains(action)
        Toy.steps += 1
        reward, self.over = self.move(action)
        self.t += 1
        return self.observe(), reward, self.over, False, self.info()

    def start(self):
        pass

    def info(self):
        return {}


class CashOut(Toy):
    """Action 0 pays 1 and goes on; action 1 pays `prize` and ends the episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, prize, box=False):
        self.prize, self.box = prize, box
        self.observation_space = spaces.Box(0, 1, (1,)) if box else spaces.Discrete(1)

    def observe(self):
        return self.np_random.random(1, np.float32) if self.box else 0

    def move(self, action):
        return (self.prize, True) if action else (1.0, False)


def cash_out(prize, box=False):
    return lambda: TimeLimit(CashOut(prize, box), 5)


class Dice(Toy):
    """Keep a die's face (action 1), or roll again. Five rolls are worth 5.1296."""

    observation_space, action_space = spaces.Discrete(6, start=1), spaces.Discrete(2)

    def start(self):
        self.face = int(self.np_random.integers(1, 7))

    def observe(self):
        return self.face

    def move(self, action):
        face = self.face
        self.start()
        return face * action, bool(action)


CODES = {
    "discrete": (spaces.Discrete(3, start=-1), lambda c: c - 1),
    "box": (spaces.Box(0, 5000, (1, 2), np.float64), lambda c: np.array([[1000.0 * c, 7]])),
    "bytes": (spaces.Box(0, 255, (2,), np.uint8), lambda c: np.array([100 * c, 0], np.uint8)),
    "multi": (spaces.MultiDiscrete([2, 3], start=[0, 4]), lambda c: np.array([0, c + 4])),
    "binary": (spaces.MultiBinary(2), lambda c: np.array(divmod(c, 2), np.int8)),
    "tuple": (spaces.Tuple([spaces.Discrete(2)] * 2), lambda c: divmod(c, 2)),
    "dict": (
        spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Tuple([spaces.Discrete(3)])),
        lambda c: {"a": np.ones(1, np.float32), "b": (c,)},
    ),
}


class Match(Toy):
    """Pays 1 for the action 2 + cue. With a `mask`, that one is banned and the next pays 0.5."""

    action_space = spaces.Discrete(3, start=2)

    def __init__(self, code="discrete", mask=None):
        (self.observation_space, self.code), self.mask = CODES[code], mask
        if mask == "method":
            self.action_masks = lambda: np.arange(3) != self.cue

    def start(self):
        self.cue = int(self.np_random.integers(3))

    def observe(self):
        return self.code(self.cue)

    def info(self):
        mask = (np.arange(3) != self.cue).astype(np.int8)
        return {"action_mask": mask} if self.mask == "info" else {}

    def move(self, action):
        miss = (action - 2 - self.cue) % 3
        assert miss or not self.mask
        self.start()
        return 1 - miss / 2, False


class Aim(Toy):
    """Costs the squared distance of the action from (1 + x, 2 - x)."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=-1.0, high=4.0):
        self.action_space = spaces.Box(low, high, (2,))

    def start(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)

    def observe(self):
        return self.x

    def move(self, action):
        cost = ((action - [1 + self.x[0], 2 - self.x[0]]) ** 2).sum()
        self.start()
        return -cost, False

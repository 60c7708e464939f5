"""Bermudan options on geometric Brownian motions. Action 0 holds and action 1 exercises."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from dynpg_torch.problems.simulator import Simulator


class _Bermudan(Simulator):
    """The state is the prices [n, assets]. A policy's value is a lower bound on the price."""

    stop_action = 1

    def __init__(
        self,
        spot: float,
        strike: float,
        rate: float,
        dividend: float,
        volatilities: Sequence[float],
        maturity: float,
        dates: int,
    ) -> None:
        if not (dates >= 1 and min(spot, maturity) > 0 and min(rate, *volatilities) >= 0):
            raise ValueError(
                "spot and maturity must be above 0, rate and volatility at least 0, and there "
                "must be at least one exercise date."
            )
        self.spot, self.strike, self.rate, self.dividend = spot, strike, rate, dividend
        self.volatilities, self.maturity, self.dates = list(volatilities), maturity, dates
        self.observation_space = Box(0, np.inf, (len(volatilities),))
        self.action_space = Discrete(2)
        interval, volatility = maturity / dates, torch.tensor(volatilities, dtype=torch.float32)
        self.discount = math.exp(-rate * interval)
        self._drift = (rate - dividend - volatility**2 / 2) * interval
        self._spread = volatility * math.sqrt(interval)

    @abstractmethod
    def payoff(self, prices: Tensor) -> Tensor:
        """The reward [n] for exercising at prices [n, assets]."""

    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """Today's prices [n, assets]."""
        return torch.full((n, len(self._drift)), float(self.spot))

    def step(
        self, state: Tensor, action: Tensor, t: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Pay and end where `action` is 1, and move the prices to the next date."""
        exercised = action == 1
        return self._move(state, generator), self.payoff(state) * exercised, exercised

    def _move(self, prices: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(prices.shape, generator=generator)
        return noise.mul_(self._spread).add_(self._drift).exp_().mul_(prices)


class MaxCall(_Bermudan):
    """A call on the best of several independent assets, exercisable now and on `dates` dates.

    The defaults are those of Becker, Cheridito and Jentzen (2019).

    Args:
        assets: The number of assets.
        asymmetric: Give the assets that paper's unequal volatilities, in place of `volatility`.
        spot: Every asset's price today.
        strike: The strike.
        rate: The interest rate a year.
        dividend: The dividend yield a year.
        volatility: Every asset's volatility a year.
        maturity: In years.
        dates: The number of evenly spaced exercise dates after today.
    """

    def __init__(
        self,
        assets: int = 5,
        asymmetric: bool = False,
        spot: float = 100.0,
        strike: float = 100.0,
        rate: float = 0.05,
        dividend: float = 0.1,
        volatility: float = 0.2,
        maturity: float = 3.0,
        dates: int = 9,
    ) -> None:
        if assets < 1:
            raise ValueError(f"assets is {assets}; give at least 1.")
        volatilities = [volatility] * assets
        if asymmetric and assets <= 5:
            volatilities = np.linspace(0.08, 0.4, assets).tolist()
        elif asymmetric:
            volatilities = [0.1 + (i + 1) / (2 * assets) for i in range(assets)]
        super().__init__(spot, strike, rate, dividend, volatilities, maturity, dates)
        self.horizon = dates + 1

    def payoff(self, prices: Tensor) -> Tensor:
        """The best price less the strike, or 0: [n]."""
        return (prices.amax(1) - self.strike).relu()


class BermudanPut(_Bermudan):
    """A put on one asset. Time step 0 is the first exercise date, one interval from today.

    Values are in today's money. The defaults are those of Longstaff and Schwartz (2001).

    Args:
        spot: The price today.
        volatility: The volatility a year.
        maturity: In years.
        strike: The strike.
        rate: The interest rate a year.
        dates_per_year: The number of exercise dates a year.
    """

    def __init__(
        self,
        spot: float = 36.0,
        volatility: float = 0.2,
        maturity: float = 1.0,
        strike: float = 40.0,
        rate: float = 0.06,
        dates_per_year: int = 50,
    ) -> None:
        self.horizon = dates = round(maturity * dates_per_year)
        super().__init__(spot, strike, rate, 0.0, [volatility], maturity, dates)

    def reset(self, n: int, generator: torch.Generator) -> Tensor:
        """Prices [n, 1] on the first exercise date."""
        return self._move(super().reset(n, generator), generator)

    def payoff(self, prices: Tensor) -> Tensor:
        """The strike less the price, or 0, discounted over the wait for the first date: [n]."""
        return (self.strike - prices[:, 0]).relu() * self.discount

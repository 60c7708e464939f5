"""Pricing the Bermudan max-call on five assets, against QuantLib and deep optimal stopping."""

import time
from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.harness import Job, Row, Timing, measure

ASSETS = 5
# Becker, Cheridito and Jentzen (2019), Table 1: the lower bound, and the top of its 95% interval.
PUBLISHED, CEILING, TOLERANCE = 26.156, 26.174, 0.0015
RECIPE_STEPS, RECIPE_BATCH = 3000 + ASSETS, 8192


def ours(paths: int, checked_paths: int, settings: dict[str, Any]) -> Job:
    """Train DynPG and price `paths`, then price `checked_paths` more off the clock."""
    import dynpg_torch as dp
    from experiments.training import fit_as_usual

    problem, algorithm, evaluate = dp.catalogue.MaxCall(ASSETS), dp.DynPG, dp.evaluate

    def job(seed: int) -> dict[str, Any]:
        start = time.perf_counter()
        fit_as_usual(model := algorithm(problem, seed=seed, **settings))
        training = time.perf_counter() - start
        priced = evaluate(problem, model.policy, episodes=paths, seed=seed)
        seconds = time.perf_counter() - start
        checked = evaluate(problem, model.policy, episodes=checked_paths, seed=1000 + seed)
        return {
            "seconds": seconds,
            "training": training,
            "price": priced.value,
            "stderr": priced.stderr,
            "checked price": checked.value,
            "checked stderr": checked.stderr,
        }

    return job


def quantlib(paths: int, calibration: int) -> Job:
    """Longstaff-Schwartz with monomials up to order 3, on the same contract."""
    import QuantLib as ql

    # Under 30/360, four months are exactly a third of a year.
    today, days = ql.Date(1, 1, 2020), ql.Thirty360(ql.Thirty360.BondBasis)
    ql.Settings.instance().evaluationDate = today
    asset = ql.BlackScholesMertonProcess(
        ql.QuoteHandle(ql.SimpleQuote(100.0)),
        ql.YieldTermStructureHandle(ql.FlatForward(today, 0.1, days)),
        ql.YieldTermStructureHandle(ql.FlatForward(today, 0.05, days)),
        ql.BlackVolTermStructureHandle(ql.BlackConstantVol(today, ql.NullCalendar(), 0.2, days)),
    )
    independent = [[float(i == j) for j in range(ASSETS)] for i in range(ASSETS)]
    assets = ql.StochasticProcessArray([asset] * ASSETS, independent)
    dates = ql.BermudanExercise([today + ql.Period(4 * n, ql.Months) for n in range(1, 10)])
    payoff = ql.MaxBasketPayoff(ql.PlainVanillaPayoff(ql.Option.Call, 100.0))

    def job(seed: int) -> dict[str, Any]:
        option = ql.BasketOption(payoff, dates)
        engine = ql.MCAmericanBasketEngine(
            assets,
            "pseudorandom",
            timeSteps=9,
            requiredSamples=paths,
            seed=seed + 1,
            nCalibrationSamples=calibration,
            polynomOrder=3,
        )
        option.setPricingEngine(engine)
        return {"price": option.NPV(), "stderr": option.errorEstimate()}

    return job


def deep_stopping(steps: int, paths: int) -> Job:
    """The recipe of Becker, Cheridito and Jentzen (2019), written here. Only training is timed.

    Each date has a network on the prices and the payoff, with two hidden layers of d + 40 units
    and batch normalisation. It maximises the mean reward of a soft stopping decision, by Adam. One
    batch of fresh paths serves all dates in a step, which is the cheapest reading of the recipe.
    """
    import torch
    from torch import Tensor, nn

    from dynpg_torch.problems.catalogue import MaxCall

    call, width = MaxCall(ASSETS), ASSETS + 40

    def network() -> nn.Module:
        layers: list[nn.Module] = [nn.BatchNorm1d(ASSETS + 1)]
        for inputs in (ASSETS + 1, width):
            layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(width, 1), nn.Flatten(0))

    def play(networks: nn.ModuleList, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Fresh paths' rewards [n] under hard decisions, and the summed soft objective."""
        prices, hold, inputs = call.reset(n, generator), torch.zeros(n), []
        for t in range(call.dates):
            prices = call.step(prices, hold, t, generator)[0]
            payoff = call.payoff(prices) * call.discount ** (t + 1)
            inputs.append(torch.cat([prices, payoff[:, None]], 1))
        # Today's payoff is 0, so today needs no decision.
        later, objective = inputs.pop()[:, -1], torch.zeros(())
        for decide, x in zip(networks, reversed(inputs), strict=True):
            logits = decide(x)
            objective = objective + torch.lerp(later, x[:, -1], logits.sigmoid()).mean()
            later = x[:, -1].where(logits > 0, later)
        return later, objective

    def job(seed: int) -> dict[str, Any]:
        start, generator = time.perf_counter(), torch.manual_seed(seed)
        networks = nn.ModuleList(network() for _ in range(call.dates - 1))
        optimiser = torch.optim.Adam(networks.parameters())
        for _ in range(steps):
            optimiser.zero_grad()
            (-play(networks, RECIPE_BATCH, generator)[1]).backward()
            optimiser.step()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            batches = range(paths // RECIPE_BATCH)
            rewards = torch.cat(
                [play(networks.eval(), RECIPE_BATCH, generator)[0] for _ in batches]
            )
        stderr = float(rewards.std()) / len(rewards) ** 0.5
        return {"seconds": seconds, "price": float(rewards.double().mean()), "stderr": stderr}

    return job


def _quote(side: Timing, kind: str = "") -> str:
    return f"{side.answer(f'{kind}price'):.3f} +- {side.answer(f'{kind}stderr'):.3f}"


def _within(side: Timing, tolerance: float, kind: str = "") -> bool:
    top = CEILING + 3 * side.answer(f"{kind}stderr")
    return PUBLISHED * (1 - tolerance) <= side.answer(f"{kind}price") <= top


def rows(quick: bool) -> Iterator[Row]:
    """The comparisons. Each peer takes minutes, so it runs once."""
    paths, checked = (20_000, 81_920) if quick else (1_000_000, 4_096_000)
    settings, repeats = ({"batch_size": 16_384, "steps": 30}, 1) if quick else ({}, 3)
    mine = measure("dynpg_torch", ours, paths, checked, settings, repeats=repeats, warm_up=False)

    peer = measure("QuantLib", quantlib, paths, paths // 10, repeats=1, warm_up=False)
    higher = quick or mine.answer("price") > peer.answer("price")
    yield Row(
        f"Max-call d = 5: train and price {paths:,} paths",
        mine.median,
        peer.median,
        "QuantLib Longstaff-Schwartz, order 3",
        2,
        higher and all(_within(side, 0.05 if quick else 0.01) for side in (mine, peer)),
        note=f"prices {_quote(mine)} and {_quote(peer)}; published {PUBLISHED}",
        timings=[mine, peer],
    )

    steps = 30 if quick else RECIPE_STEPS
    peer = measure("deep optimal stopping", deep_stopping, steps, checked, repeats=1, warm_up=False)
    yield Row(
        f"Max-call d = 5: train to within {TOLERANCE:.2%} of {PUBLISHED}",
        mine.answer("training"),
        peer.median,
        f"deep optimal stopping, {steps:,} steps",
        10,
        _within(mine, 0.02 if quick else TOLERANCE, "checked ")
        and _within(peer, 0.2 if quick else 0.01),
        note=f"prices {_quote(mine, 'checked ')} and {_quote(peer)} on {checked:,} paths; the "
        "recipe runs for its whole step count, and is not stopped early",
        timings=[mine, peer],
    )

"""Timing one side of a comparison in a process of its own.

A *side* is a top-level function that does its imports, builds its inputs, and returns a job.
A *job* takes a seed and returns a dict of plain answers, with "seconds" if it times itself.
"""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

Job = Callable[[int], dict[str, Any]]


@dataclass(frozen=True)
class Timing:
    """One side's measurements.

    Attributes:
        name: Whose they are.
        startup: Seconds to import and to build the inputs.
        first: Seconds for the first job, which includes any compilation.
        seconds: Seconds for each timed job.
        answers: What each timed job returned.
        peak_mb: The process's peak resident memory.
    """

    name: str
    startup: float
    first: float
    seconds: list[float]
    answers: list[dict[str, Any]]
    peak_mb: float

    @property
    def median(self) -> float:
        """The median of `seconds`."""
        return statistics.median(self.seconds)

    def answer(self, key: str) -> float:
        """The median of one of the answers."""
        return statistics.median(answer[key] for answer in self.answers)


@dataclass(frozen=True)
class Row:
    """One comparison. Less is better on both sides, so a ratio above 1 is in our favour.

    Attributes:
        job: What was done.
        ours: Our figure.
        theirs: The peer's.
        peer: The peer's name.
        target: The ratio aimed for, if there is one.
        correct: Whether both sides' answers passed their check.
        unit: The figures' unit.
        note: The answers, or anything else that a reader needs.
        timings: Every side that was timed.
    """

    job: str
    ours: float
    theirs: float
    peer: str
    target: float | None
    correct: bool
    unit: str = "s"
    note: str = ""
    timings: list[Timing] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        """How many times better ours is."""
        return self.theirs / self.ours


def measure(
    name: str, side: Callable[..., Job], *arguments: Any, repeats: int = 5, warm_up: bool = True
) -> Timing:
    """Run `side(*arguments)` in a fresh process and time its job on `repeats` seeds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, name, side, arguments, repeats, warm_up).result()


def _measure(
    name: str, side: Callable[..., Job], arguments: tuple[Any, ...], repeats: int, warm_up: bool
) -> Timing:
    start = time.perf_counter()
    job = side(*arguments)
    startup, seconds, answers = time.perf_counter() - start, [], []
    for seed in range(repeats + warm_up):
        start = time.perf_counter()
        answers.append(job(seed))
        seconds.append(answers[-1].get("seconds", time.perf_counter() - start))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Timing(name, startup, seconds[0], seconds[warm_up:], answers[warm_up:], peak)

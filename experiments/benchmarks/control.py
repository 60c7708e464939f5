"""Training to a target return on CartPole and Acrobot, against the PPO of two libraries.

Each side's greedy policy is checked at intervals, with the clock stopped, by one function on
Gymnasium's own environment. A run ends when 100 episodes average the target.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from experiments.benchmarks.harness import Job, Row, Timing, measure

TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -100}
MOST_STEPS, CHECK_EVERY = 150_000, 1000
Actor = Callable[[np.ndarray], Any]


def mean_return(name: str, act: Actor, seeds: range) -> float:
    """The mean return of one episode for each seed."""
    envs = [gym.make(name) for _ in seeds]
    running = [(env, env.reset(seed=seed)[0]) for env, seed in zip(envs, seeds, strict=True)]
    total, padded = 0.0, np.array([obs for _, obs in running])
    while running:
        # A batch of constant size spares JAX a compilation for each size.
        padded[: len(running)] = [obs for _, obs in running]
        actions = np.asarray(act(padded)).tolist()
        moves = [(env, env.step(a)) for (env, _), a in zip(running, actions, strict=False)]
        total += sum(float(move[1]) for _, move in moves)
        running = [(env, move[0]) for env, move in moves if not (move[2] or move[3])]
    return total / len(seeds)


class Referee:
    """Times one run, and says when it is over."""

    def __init__(self, name: str) -> None:
        self.name, self.start = name, time.perf_counter()
        self.answer: dict[str, Any] = {}

    def finished(self, act: Actor, steps: int) -> bool:
        """Check a policy that took `steps` steps to train. Five episodes screen out poor ones."""
        paused, target = time.perf_counter(), TARGETS[self.name]
        value = mean_return(self.name, act, range(5))
        reached = value >= target - 0.1 * abs(target)
        if reached:
            value = mean_return(self.name, act, range(1000, 1100))
            reached = value >= target
        seconds = paused - self.start
        self.answer = {"seconds": seconds, "steps": steps, "return": value, "reached": reached}
        self.start += time.perf_counter() - paused
        return reached or steps >= MOST_STEPS


def ours(name: str, first_seed: int) -> Job:
    """Default DynAC through the Trainer, with its logging and checkpoints on."""
    from lightning import Callback

    import dynpg_torch as dp
    from experiments.training import fit_as_usual

    algorithm, problem = dp.DynAC, dp.GymnasiumProblem

    def job(seed: int) -> dict[str, Any]:
        referee = Referee(name)

        class Check(Callback):
            def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
                trainer.should_stop |= referee.finished(model.policy.act, model.env_steps)

        fit_as_usual(algorithm(problem(name), seed=first_seed + seed), callbacks=[Check()])
        return referee.answer

    return job


def stable_baselines(name: str, first_seed: int) -> Job:
    """PPO with RL Zoo's settings."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def falling(start: float) -> Callable[[float], float]:
        # Their schedule ends at 100,000 steps.
        return lambda left: start * max(1 - (1 - left) * MOST_STEPS / 100_000, 1e-6)

    settings: dict[str, Any] = {"n_steps": 256, "gae_lambda": 0.94, "gamma": 0.99, "n_epochs": 4}
    if cart := name == "CartPole-v1":
        settings = {"n_steps": 32, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        settings |= {"batch_size": 256, "learning_rate": falling(1e-3), "clip_range": falling(0.2)}

    def job(seed: int) -> dict[str, Any]:
        referee = Referee(name)
        env: Any = make_vec_env(name, 8 if cart else 16, first_seed + seed)
        env = env if cart else VecNormalize(env, gamma=settings["gamma"])
        model = PPO("MlpPolicy", env, seed=first_seed + seed, device="cpu", **settings)

        def act(obs: np.ndarray) -> Any:
            return model.predict(obs if cart else env.normalize_obs(obs), deterministic=True)[0]

        class Check(BaseCallback):
            checked, over = 0, False

            def _on_rollout_start(self) -> None:
                if model.num_timesteps >= self.checked + CHECK_EVERY:
                    self.checked = model.num_timesteps
                    self.over = referee.finished(act, self.checked)

            def _on_step(self) -> bool:
                return not self.over

        model.learn(MOST_STEPS, Check())
        return referee.answer

    return job


def rejax(name: str, first_seed: int) -> Job:
    """PPO with the settings in rejax's `configs/gymnax`, on gymnax's copy of the environment."""
    import jax
    from rejax import PPO

    compiled: dict[str, Any] = {}

    def set_up() -> None:
        ppo = PPO.create(
            env=name,
            agent_kwargs={"activation": "tanh"},
            num_envs=5,
            num_steps=100,
            num_epochs=5,
            num_minibatches=5,
            learning_rate=0.00075,
            max_grad_norm=0.5,
            normalize_observations=name == "Acrobot-v1",
        )

        def train(state: Any) -> Any:
            rounds = CHECK_EVERY // ppo.iteration_size
            return jax.lax.fori_loop(0, rounds, lambda _, s: ppo.train_iteration(s), state)

        def greedy(state: Any, obs: Any) -> Any:
            if ppo.normalize_observations:
                obs = ppo.normalize_obs(state.obs_rms_state, obs)
            return ppo.actor.apply(state.actor_ts.params, obs, method="_action_dist").mode()

        # Weak types in the first state would make the second call to `train` compile again.
        def start(key: Any) -> Any:
            return jax.tree.map(
                lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), ppo.init_state(key)
            )

        compiled.update(start=jax.jit(start), train=jax.jit(train), greedy=jax.jit(greedy))

    def job(seed: int) -> dict[str, Any]:
        referee = Referee(name)
        if not compiled:
            set_up()
        state = compiled["start"](jax.random.PRNGKey(first_seed + seed))

        def act(obs: np.ndarray) -> Any:
            return compiled["greedy"](state, obs)

        while True:
            state = jax.block_until_ready(compiled["train"](state))
            if referee.finished(act, int(state.global_step)):
                return referee.answer

    return job


def _starts(label: str, side: Callable[..., Job], name: str, count: int, repeats: int) -> Timing:
    """`count` fresh processes as one timing: their median cold figures, and all their warm jobs."""
    runs = [measure(label, side, name, 100 * (i + 1), repeats=repeats) for i in range(count)]
    return replace(
        max(runs, key=lambda run: run.peak_mb),
        startup=statistics.median(run.startup for run in runs),
        first=statistics.median(run.first for run in runs),
        seconds=[seconds for run in runs for seconds in run.seconds],
        answers=[answer for run in runs for answer in run.answers],
    )


def _row(job: str, sides: list[Timing], figure: Any, target: float | None, unit: str = "s") -> Row:
    reached = [[answer["reached"] for answer in side.answers] for side in sides]
    note = "; ".join(
        f"{side.name} reached the target in {sum(runs)} of {len(runs)} runs, with a median return "
        f"of {side.answer('return'):.0f}"
        for side, runs in zip(sides, reached, strict=True)
    )
    # The median run must be one that got there.
    correct = all(2 * sum(runs) > len(runs) for runs in reached)
    us, peer = sides
    return Row(job, figure(us), figure(peer), peer.name, target, correct, unit, note, sides)


def rows(quick: bool) -> Iterator[Row]:
    """Time and steps to the target. The quick form runs one seed on CartPole, without rejax."""
    for name in list(TARGETS)[: 1 if quick else None]:
        us = _starts("dynpg_torch", ours, name, *((1, 1) if quick else (3, 3)))
        peers = [
            measure(
                "SB3 PPO", stable_baselines, name, 100, repeats=1 if quick else 5, warm_up=False
            )
        ]
        yield _row(f"{name}: training time", [us, peers[0]], lambda side: side.median, 4)
        if not quick:
            peers.append(_starts("rejax PPO", rejax, name, 3, 1))
            sides = [us, peers[1]]
            yield _row(f"{name}: with set-up and compilation", sides, lambda s: s.first, 2)
            yield _row(f"{name}: with imports too", sides, lambda s: s.startup + s.first, None)
            yield _row(f"{name}: warm", sides, lambda side: side.median, None)
        best = min(peers, key=lambda side: side.answer("steps"))
        yield _row(f"{name}: steps", [us, best], lambda side: side.answer("steps"), 2, "steps")

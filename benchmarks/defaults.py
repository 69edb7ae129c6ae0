"""The defaults suite: default flags against Stable-Baselines3's defaults, on original and rescaled tasks.

python -m benchmarks.defaults                   # every run that has no recorded result
python -m benchmarks.defaults --only '^dqn ' --again
"""

import importlib
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

import gymnasium as gym
import torch
import tyro

from tools.runs import ROOT_DIRECTORY, load_run

from . import records
from .tasks import TASKS

EVAL_EPISODES = 30
SEEDS = (11, 12, 13)
SEED_OVERRIDES = {("dqn", "CartPole-v1"): tuple(range(11, 21))}
CONTINUOUS_STEPS = {"ppo": 200_000, "sac": 15_000, "ddpg": 35_000, "td3": 35_000, "td7": 28_000, "fast_sac": 60_000}
OTHER_SCRIPT_TASKS = [
    ("double_dqn", "RescaledInventory-v0"),
    ("dueling_dqn", "RescaledCartPole-v1"),
    ("d3qn", "RescaledAcrobot-v1"),
    ("per_dqn", "RescaledInventory-v0"),
    ("noisy_dqn", "RescaledCartPole-v1"),
    ("rainbow", "RescaledInventory-v0"),
    ("sac_discrete", "RescaledInventory-v0"),
    ("ddpg", "RescaledHeating-v0"),
    ("td3", "RescaledHeating-v0"),
    ("td7", "RescaledHeating-v0"),
    ("fast_sac", "Pendulum-v1"),
    ("fast_sac", "RescaledHeating-v0"),
    ("reinforce", "RescaledCartPole-v1"),
    ("a2c", "RescaledInventory-v0"),
    ("a3c", "RescaledCartPole-v1"),
    ("pqn", "CartPole-v1"),
    ("pqn", "Acrobot-v1"),
    ("pqn", "RescaledInventory-v0"),
    ("pqn", "Cellar-v0"),
    ("recurrent_ppo", "RescaledInventory-v0"),
    ("masked_ppo", "RescaledInventory-v0"),
]


class Trial(NamedTuple):
    runner: str  # a script, `sb3-` and a script, or `random`
    env: str
    seed: int

    @property
    def task(self) -> str:
        return self.env.removeprefix("Rescaled")

    @property
    def script(self) -> str:
        return self.runner.removeprefix("sb3-")

    @property
    def total_timesteps(self) -> int:
        if TASKS[self.task].is_continuous:
            return CONTINUOUS_STEPS[self.script]
        return importlib.import_module(self.script).Args.total_timesteps

    def __str__(self) -> str:
        return f"{self.runner} {self.env} {self.seed}"


def generate_trials() -> Iterator[Trial]:
    for name, task in TASKS.items():
        yield Trial("random", name, SEEDS[0])
        for script in ("ppo", "sac" if task.is_continuous else "dqn"):
            for runner in (script, f"sb3-{script}"):
                for env in (name, f"Rescaled{name}"):
                    yield from (Trial(runner, env, seed) for seed in SEED_OVERRIDES.get((runner, env), SEEDS))
    for script, env in OTHER_SCRIPT_TASKS:
        yield from (Trial(script, env, seed) for seed in SEEDS)


def train_plainrl(trial: Trial) -> tuple[gym.Env, Callable[[Any], Any]]:
    """Returns the adapted environment and the trained policy."""
    with tempfile.TemporaryDirectory() as run_directory:
        flags = ["--env-id", f"benchmarks.tasks:{trial.env}", "--seed", str(trial.seed), "--run-dir", run_directory]
        flags += ["--threads", "1", "--eval-frequency", "0"]  # neither affects the trained policy
        if TASKS[trial.task].is_continuous:
            flags += ["--total-timesteps", str(trial.total_timesteps)]
        command = [sys.executable, f"{trial.script}.py", *flags]
        subprocess.run(command, cwd=ROOT_DIRECTORY, check=True, stdout=subprocess.PIPE)
        _, _, env, agent = load_run(run_directory)
    return env, agent.act


def train_peer(trial: Trial) -> tuple[gym.Env, Callable[[Any], Any]]:
    algorithm = getattr(importlib.import_module("stable_baselines3"), trial.script.upper())
    model = algorithm("MlpPolicy", gym.make(trial.env), seed=trial.seed, device="cpu").learn(trial.total_timesteps)
    return gym.make(trial.env), lambda obs: model.predict(obs, deterministic=True)[0][()]


def make_random_policy(trial: Trial) -> tuple[gym.Env, Callable[[Any], Any]]:
    env = gym.make(trial.env)
    env.action_space.seed(trial.seed)
    return env, lambda _: env.action_space.sample()


def run_trial(trial: Trial) -> float:
    """Returns the trained policy's mean return in the original task's units. All runners use the same reset seeds."""
    torch.set_num_threads(1)
    train = train_peer if trial.runner.startswith("sb3-") else train_plainrl
    env, policy = make_random_policy(trial) if trial.runner == "random" else train(trial)
    rewards = []
    for episode in range(EVAL_EPISODES):
        obs, _ = env.reset(seed=episode)
        done = False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            rewards.append(float(reward))
            done = terminated or truncated
    reward_scale = 1 if trial.env == trial.task else TASKS[trial.task].reward_scale
    return sum(rewards) / EVAL_EPISODES / reward_scale


def read_returns(runner: str, env: str) -> list[float]:
    return [value for key, value in records.read_results("defaults").items() if key.startswith(f"{runner} {env} ")]


def compute_rescaling_cost(runner: str, task: str) -> float:
    """Returns the drop in median return due to rescaling, as a fraction of the gap between random and solved."""
    return_drop = statistics.median(read_returns(runner, task)) - statistics.median(
        read_returns(runner, f"Rescaled{task}")
    )
    return return_drop / (TASKS[task].solved_return - read_returns("random", task)[0])


def main(only: str = "", again: bool = False, jobs: int | None = None) -> None:
    """Runs the suite, and records each result on completion. Requires the bench and box2d extras.

    Args:
        only: a regular expression for the runs, which are named like `sb3-ppo RescaledCartPole-v1 11`.
        again: also repeat runs that have a recorded result.
        jobs: maximum concurrent runs; defaults to one per core.
    """
    recorded = {} if again else records.read_results("defaults")
    pending_trials = [
        trial for trial in generate_trials() if re.search(only, str(trial)) and str(trial) not in recorded
    ]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(run_trial, trial): trial for trial in pending_trials}
        for future in as_completed(futures):
            records.update_results("defaults", {str(futures[future]): round(future.result(), 1)})
            print(f"{futures[future]} {future.result():.5g}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

"""Measures how speed and memory scale: with workers, buffer size and run length, and against peak matmul throughput.

python -m benchmarks.scaling
"""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import a2c
import a3c
import ddpg
import dqn
import per_dqn
import sac
import td3
from tools.runs import read_scalars


class BusyWaitWrapper(gym.Wrapper):
    """Busy-waits for 1 ms of CPU time in each step."""

    def step(self, action: Any) -> Any:
        deadline = time.thread_time() + 1e-3
        while time.thread_time() < deadline:
            pass
        return self.env.step(action)


gym.register("Slow-v0", lambda **_: BusyWaitWrapper(gym.make("CartPole-v1")))


def measure_speeds(script: Any, flags: str) -> list[float]:
    """Trains, and returns the logged steps per second of each 1,000-step interval."""
    with tempfile.TemporaryDirectory() as run_directory:
        flags = f"--eval-frequency 0 --eval-episodes 1 --run-dir {run_directory} {flags}"
        script.train(script.parse_args(flags.split()))
        return [value for _, value in read_scalars(Path(run_directory))["charts/SPS"]]


def measure_worker_scaling() -> dict[str, float]:
    metrics = {}
    for name, script, flags in [("a3c.py's workers", a3c, ""), ("a2c.py's subprocesses", a2c, "--async-envs")]:
        flags += " --env-id Slow-v0 --total-timesteps 5000 --num-steps 20 --num-envs"
        one_worker_speed, two_worker_speed = (
            statistics.median(measure_speeds(script, f"{flags} {worker_count}")) for worker_count in (1, 2)
        )
        metrics[f"Speed with two of {name} over one, at 1 ms a step"] = two_worker_speed / one_worker_speed
    return metrics


def measure_priority_overhead() -> dict[str, float]:
    def measure_median_speed(size: int) -> float:
        flags = f"--buffer-size {size} --learning-starts {size} --total-timesteps {size + 30_000}"
        flags += " --end-e 1 --env-id MountainCar-v0 --checkpoint-frequency 0"
        return statistics.median(measure_speeds(per_dqn, flags)[-25:])

    slowdown = measure_median_speed(10_000) / measure_median_speed(1_000_000)
    return {"per_dqn.py's time a step with a full buffer of 1M, over one of 10k": slowdown}


def measure_checkpoint_cost() -> dict[str, float]:
    save_checkpoint = td3.Run.save_checkpoint
    seconds = []
    time_checkpoint = lambda run: seconds.append(timeit.timeit(lambda: save_checkpoint(run), number=1))
    with mock.patch.object(td3.Run, "save_checkpoint", time_checkpoint):
        speed = measure_speeds(td3, "--learning-starts 1e6 --total-timesteps 1_002_000 --checkpoint-frequency 0")[-1]
    return {
        "td3.py with a full HalfCheetah buffer: seconds for a checkpoint": seconds[-1],
        "… as a percentage of run time": 100 * seconds[-1] * speed / td3.Args.checkpoint_frequency,
        "… peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
    }


def measure_atari_buffer_memory() -> dict[str, float]:
    args = dqn.Args(env_id="ALE/Pong-v5", buffer_size=1_000_000)
    env = dqn.make_env(args)
    buffer = dqn.FrameBuffer(args, env.observation_space, env.action_space)
    obs = env.reset()[0].reshape(env.observation_space.stack_size, -1)  # [frames, pixels]
    for step in range(args.buffer_size + 1000):
        previous_obs = np.full_like(obs, step % 251) if step % 800 == 0 else obs  # the length of a lost Pong game
        obs = np.concatenate([previous_obs[1:], np.full_like(obs[:1], step % 256)])
        buffer.add(previous_obs.ravel(), 0, 0, obs.ravel(), False)
    return {
        "Peak memory with 1M Atari transitions, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    }


def measure_long_run_slowdown() -> dict[str, float]:
    speeds_by_tenth = np.array_split(
        measure_speeds(dqn, "--total-timesteps 5e5 --buffer-size 1e6 --start-e 0.05")[1:], 10
    )
    return {
        "dqn.py's speed in the last tenth of 500k steps, over the first": np.median(speeds_by_tenth[-1])
        / np.median(speeds_by_tenth[0])
    }


def measure_matmul_efficiency() -> dict[str, float]:
    """The limit is an update's FLOPs at the speed of an isolated 256³ matrix multiplication on the same threads."""
    metrics = {}
    script: Any
    for script in (ddpg, td3, sac):
        speed = statistics.median(measure_speeds(script, "--learning-starts 1000 --total-timesteps 3000")[1:])
        args = script.Args()
        env = script.make_env(args)
        agent = script.Agent(args, env.observation_space, env.action_space)
        batch = script.ReplayBuffer(args, env.observation_space, env.action_space).gather(np.arange(256))
        with FlopCounterMode(display=False) as counter:
            for update_actor in (False, True):
                agent.update(batch, *[update_actor] if script is td3 else [])
        matrix = torch.randn(256, 256)
        with script.configure_torch_runtime(args, agent):
            matmul_seconds = min(timeit.repeat(partial(torch.mm, matrix, matrix), number=100)) / 100
        max_speed = 1 / (counter.get_total_flops() / 2 / (2 * 256**3) * matmul_seconds)
        metrics[f"{script.__name__}.py's percentage of the matrix-multiply limit"] = 100 * speed / max_speed
    return metrics


def main(out: Path | None = None) -> None:
    """Measures each metric in a new process. Requires Linux, 8 GB and the atari extra.

    Args:
        out: a JSON file for the results.
    """
    metrics: dict[str, float] = {}
    for measure in (
        measure_worker_scaling,
        measure_priority_overhead,
        measure_checkpoint_cost,
        measure_atari_buffer_memory,
        measure_long_run_slowdown,
        measure_matmul_efficiency,
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            metrics |= {name: round(float(value), 2) for name, value in pool.submit(measure).result().items()}
    serialized = json.dumps(metrics, indent=1, ensure_ascii=False)
    print(serialized)
    if out:
        out.write_text(serialized + "\n", "utf-8")


if __name__ == "__main__":
    tyro.cli(main)

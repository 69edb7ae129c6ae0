"""The speed benchmark's timer. It is an environment wrapper, so it measures every library identically.

`benchmarks.clock:Timed<Id>` is `<Id>` with the timer, which prints one measurement and then exits the process.
"""

import json
import os
import resource
import sys
import time
from functools import partial
from typing import Any

import gymnasium as gym


class ThroughputTimer(gym.Wrapper):
    step_count = 0  # summed over all environments in this process
    first_step_time = 0.0
    start_time = 0.0

    def __init__(self, env_id: str, warm_up: int, period: int, seconds: float, **kwargs: Any) -> None:
        super().__init__(gym.make(env_id, **kwargs).unwrapped)
        self.frame_skip = 4 if "NoFrameskip" in env_id else 1  # frames per agent step
        self.warm_up = warm_up * self.frame_skip
        self.period = period * self.frame_skip
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        timed_step_count = ThroughputTimer.step_count - self.warm_up
        if ThroughputTimer.step_count == 0:
            ThroughputTimer.first_step_time = time.time()
        if timed_step_count == 0:
            ThroughputTimer.start_time = time.perf_counter()
        # Stop only after a multiple of `period` steps, so that the ratio of updates to steps is exact.
        elif timed_step_count > 0 and timed_step_count % self.period == 0:
            elapsed = time.perf_counter() - ThroughputTimer.start_time
            if elapsed > self.seconds:
                self.report_and_exit(timed_step_count / self.frame_skip / elapsed)
        ThroughputTimer.step_count += 1
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        return obs, reward, terminated, truncated, self.info

    def report_and_exit(self, steps_per_second: float) -> None:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        measurement = {"sps": steps_per_second, "first_step": ThroughputTimer.first_step_time, "memory_mb": peak_mb}
        print(f"\n{json.dumps(measurement)}", flush=True)
        os._exit(0)

    def reset(self, **options: Any) -> Any:
        obs, self.info = self.env.reset(**options)
        return obs, self.info

    def action_masks(self) -> Any:
        """sb3-contrib calls this for Taxi's action mask."""
        return self.info["action_mask"]


for env_id in ("CartPole-v1", "HalfCheetah-v4", "Humanoid-v4", "Taxi-v4"):
    gym.register(
        f"Timed{env_id}", partial(ThroughputTimer, env_id), max_episode_steps=gym.spec(env_id).max_episode_steps
    )
gym.register("TimedPongNoFrameskip-v4", partial(ThroughputTimer, "ale_py:PongNoFrameskip-v4"))

"""The tasks of the defaults suite, and some partially observable ones. `Rescaled<Id>` is `<Id>` in other units."""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Task(NamedTuple):
    solved_return: float  # the return that counts as solved, in the task's original units
    reward_scale: float  # reward multiplier of the rescaled task
    is_continuous: bool = False


TASKS = {
    "CartPole-v1": Task(475, 1e3),
    "Acrobot-v1": Task(-100, 1e-3),
    "LunarLander-v3": Task(200, 1e3),
    "Inventory-v0": Task(11_000, 1e-3),
    "Cellar-v0": Task(2800, 1e3),
    "Pendulum-v1": Task(-200, 1e3, is_continuous=True),
    "Heating-v0": Task(-10, 1e-3, is_continuous=True),
}


class InventoryEnv(gym.Env):
    """A shop orders 0 to 2,000 units a day for 30 days. Orders arrive a day later, and demand has a weekly cycle."""

    observation_space = Box(0, 100_000, (4,))  # stock, units in transit, expected demand, day
    action_space = Discrete(11)

    def make_obs(self) -> np.ndarray:
        return np.array([self.stock, self.in_transit, self.get_expected_demand(), self.day], np.float32)

    def get_expected_demand(self) -> float:
        return 800 + 400 * np.sin(2 * np.pi * self.day / 7)

    def action_masks(self) -> np.ndarray:
        """For masked_ppo.py: the orders that fit within the capacity."""
        return self.stock + self.in_transit + 200 * np.arange(11) <= max(4000, self.stock + self.in_transit)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock = self.np_random.uniform(500, 2000)
        self.in_transit = 0.0
        self.day = 0
        return self.make_obs(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.stock += self.in_transit
        self.in_transit = 200.0 * action
        penalty = 0
        if self.stock + self.in_transit > 4000:  # over capacity: the order is canceled
            self.in_transit = 0.0
            penalty = 200
        sales = np.clip(self.np_random.normal(self.get_expected_demand(), 80), 0, self.stock)
        self.stock -= sales
        self.day += 1
        profit = sales - 0.5 * self.in_transit - 0.2 * self.stock - penalty
        return self.make_obs(), profit, self.day == 30, False, {}


class CellarEnv(gym.Env):
    """A cellar buys 0 to 3 barrels a day for 60 days, and sells each 12 days later. A larger order raises the price."""

    observation_space = Box(0, 100, (14,))  # price, day, and the barrels of each age
    action_space = Discrete(4)

    def make_obs(self) -> np.ndarray:
        self.price = self.np_random.uniform(20, 80)
        return np.array([self.price, self.day, *self.barrels], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.barrels = [0] * 12
        self.day = 0
        return self.make_obs(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        profit = 100 * self.barrels.pop() - action * (self.price + 10 * action)
        self.barrels.insert(0, int(action))
        self.day += 1
        return self.make_obs(), float(profit), self.day == 60, False, {}


class HeatingEnv(gym.Env):
    """Heat a house for 48 hours, with 0 to 8,000 W. The cost is the energy plus the deviation from 294 K."""

    # Indoor and outdoor temperature (K), price per kWh, and air pressure (Pa), which is irrelevant.
    observation_space = Box(0, 200_000, (4,))
    action_space = Box(0, 8000, (1,))

    def make_obs(self) -> np.ndarray:
        self.outdoor_temperature = self.mean_outdoor_temperature + 4 * np.sin(2 * np.pi * self.hour / 24)
        self.price = 0.06 if self.hour % 24 < 12 else 0.03
        pressure = self.np_random.normal(101_325, 600)
        return np.array([self.indoor_temperature, self.outdoor_temperature, self.price, pressure], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.indoor_temperature = self.np_random.uniform(291, 296)
        self.mean_outdoor_temperature = self.np_random.uniform(272, 286)
        self.hour = int(self.np_random.integers(24))
        return self.make_obs(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        kilowatts = float(action[0]) / 1000
        self.indoor_temperature += 0.5 * kilowatts - 0.1 * (self.indoor_temperature - self.outdoor_temperature)
        cost = self.price * kilowatts + 0.3 * abs(self.indoor_temperature - 294)
        self.hour += 1
        return self.make_obs(), -cost, False, False, {}


class RecallEnv(gym.Env):
    """Shows one of two cues at reset. The reward is 1 if the action matches the cue `delay` steps later."""

    observation_space = Box(-1, 1, (2,))  # the cue, and an indicator of the query step
    action_space = Discrete(2)

    def __init__(self, delay: int = 10) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.step_count = 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.step_count += 1
        terminated = self.step_count > self.delay
        obs = np.array([0, self.step_count == self.delay], np.float32)
        return obs, float(terminated and action == self.cue), terminated, False, {}


def make_env_without_velocity(env_id: str, obs_indices: list[int], **kwargs: Any) -> gym.Env:
    space = Box(-np.inf, np.inf, (len(obs_indices),))
    return gym.wrappers.TransformObservation(gym.make(env_id, **kwargs), lambda obs: obs[obs_indices], space)


def make_rescaled_env(env_id: str, **kwargs: Any) -> gym.Env:
    env = gym.make(env_id, **kwargs)
    obs_size = gym.spaces.flatdim(env.observation_space)
    scale = np.resize([1e4, 1e-2, 1e2, 1, 1e-4, 1e3, 10, 0.1], obs_size)
    offset = np.resize([1e4, 0.5, -3e3, 1e3, 0, -1e4, 250, 20], obs_size)
    space = Box(-np.inf, np.inf, (obs_size,))
    env = gym.wrappers.TransformObservation(env, lambda obs: (obs * scale + offset).astype(np.float32), space)
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) * TASKS[env_id].reward_scale)


gym.register("Inventory-v0", f"{__name__}:InventoryEnv")
gym.register("Cellar-v0", f"{__name__}:CellarEnv")
gym.register("Heating-v0", f"{__name__}:HeatingEnv", max_episode_steps=48)
gym.register("Recall-v0", f"{__name__}:RecallEnv")
gym.register("CartPoleNoVelocity-v1", partial(make_env_without_velocity, "CartPole-v1", [0, 2]))
gym.register("PendulumNoVelocity-v1", partial(make_env_without_velocity, "Pendulum-v1", [0, 1]))
for task in TASKS:
    gym.register(f"Rescaled{task}", partial(make_rescaled_env, task))

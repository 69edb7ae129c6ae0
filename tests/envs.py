"""Small environments for the tests. Spaces are given as source strings, so that they pass through --env-kwargs."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


def parse_space(source):
    return eval(source, {**vars(gym.spaces), "np": np, "inf": np.inf})


class BaseEnv(gym.Env):
    def __init__(self, obs, actions):
        self.observation_space = parse_space(obs)
        self.action_space = parse_space(actions)


class ProbeEnv(BaseEnv):
    """Returns `reward` on every step, validates every action, and causes `fault` on its `fault_step`-th step."""

    def __init__(self, obs="Discrete(4)", actions="Discrete(2)", length=5, end_type="truncated", reward=1, **faults):
        super().__init__(obs, actions)
        self.length = length
        self.end_type = end_type
        self.reward = reward
        self.total_steps = 0
        self.fault = faults.pop("fault", None)
        self.fault_step = faults.pop("fault_step", 0)
        self.pid = faults.pop("pid", None)
        assert not faults

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(0)  # every episode has the same observations
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.t += 1
        self.total_steps += 1
        obs = self.observation_space.sample()
        reward = [float, np.float32, np.float64][self.total_steps % 3](self.reward)
        match self.fault if self.total_steps == self.fault_step else None:
            case "raise":
                raise KeyError("the user's own bug")
            case "SIGINT" | "SIGTERM" | "SIGHUP":
                os.kill(self.pid, getattr(signal, self.fault))
            case "segfault":
                faulthandler.disable()
                os.kill(os.getpid(), signal.SIGSEGV)
            case "chdir":
                os.chdir("..")
            case "hang":
                Path("hanging").touch()
                time.sleep(600)
            case "shape":
                obs = np.zeros(7)
            case "observation":
                obs = obs * np.nan
            case "reward":
                reward = np.nan
        done = self.t == self.length
        terminated = done and self.end_type != "truncated"
        return obs, reward, terminated, done and self.end_type != "terminated", self.get_info()

    def get_info(self):
        """Its types and shapes change from step to step, as they do in users' environments."""
        cost = 0 if self.t == 1 else np.float32([self.t / 2])
        path = np.zeros(self.t + 1) if self.np_random_seed % 2 or self.t == 3 else 0.0
        return {"cost": cost, "is_success": np.True_, "episode": 3, "path": path, "sim": lambda: 0}


class CounterEnv(BaseEnv):
    """Observes offset + 0, 1, 2, 3 in one reused float64 array, with reward 1 per step, and truncates after 3."""

    def __init__(self, actions="Discrete(2)", offset=0):
        super().__init__("Box(-inf, inf, (1,), np.float64)", actions)
        self.obs = np.zeros(1)
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = self.offset
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 1, False, self.obs[0] == self.offset + 3, {}


class DelayedRewardEnv(BaseEnv):
    """Observes one of two cues. The reward, one step later, is 1 if the action matched it. Chance is at most 0.5."""

    def __init__(self, actions="Discrete(2)", image=None):
        super().__init__(f"Box(0, 255, {image}, np.uint8)" if image else "Discrete(4)", actions)
        self.image = image

    def enter_state(self, state):
        self.state = state
        if not self.image:
            return state
        pixels = np.zeros(self.image, np.uint8)
        pixels[2 * state : 2 * state + 2] = 255
        return pixels

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.enter_state(int(self.np_random.integers(2))), {}

    def step(self, action):
        if self.state >= 2:
            return self.enter_state(self.state), self.state - 2, True, False, {}
        if isinstance(self.action_space, gym.spaces.Box):
            action = action > (self.action_space.low + self.action_space.high) / 2
        return self.enter_state(2 + int(np.all(action == self.state))), 0, False, False, {}


class MixedTerminationEnv(ProbeEnv):
    """Terminates or truncates at random. The reward depends on the action, so that returns distinguish policies."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        obs, _, _, truncated, _ = super().step(action)
        return obs, float(np.sum(action)) * self.t, self.t == 3 and self.np_random.random() < 0.5, truncated, {}


class ContextualBanditEnv(BaseEnv):
    """Encodes a cue in one of several forms. The action that matches it has reward `reward_scale`."""

    FORMS = {
        "units": "Box(-inf, inf, (2,))",
        "floats": "Box(0, 255, (10, 10))",
        "depth": "Box(0, 65535, (10, 10, 1), np.uint16)",
        "codes": "Box(0, 255, (10, 10, 1), np.uint8)",
        "stack": "Box(0, 255, (2, 10, 10, 3), np.uint8)",
        "dict": "Dict(camera=Box(0, 255, (10, 10, 1), np.uint8), speed=Box(0, 1e6, (1,)))",
        "vector_cue": "Dict(camera=Box(0, 255, (10, 10, 1), np.uint8), speed=Box(0, 1e6, (1,)))",
    }

    def __init__(self, actions="Discrete(2)", form="units", reward_scale=1):
        super().__init__(self.FORMS[form], actions)
        self.form = form
        self.reward_scale = reward_scale

    def sample_obs(self):
        self.cue = int(self.np_random.integers(2))
        if self.form == "units":  # a tiny relevant feature and a huge irrelevant one
            return np.float32([1e-5 * self.cue, self.np_random.uniform(9e4, 11e4)])
        box = self.observation_space["camera"] if self.form in ("dict", "vector_cue") else self.observation_space
        pixels = self.np_random.uniform(0, box.high / 2).astype(box.dtype)
        rows = slice(7 * self.cue, 7 * self.cue + 3)
        if self.form == "codes":
            pixels[:] = 1
            pixels[3, 3] = 8 * self.cue
        elif self.form != "vector_cue":
            (pixels[0] if self.form == "stack" else pixels)[rows] = box.high.max()
        speed = np.float32([1e5 + 100 * self.cue * (self.form == "vector_cue")])
        return pixels if box is self.observation_space else {"camera": pixels, "speed": speed}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_obs(), {}

    def step(self, action):
        if isinstance(self.action_space, gym.spaces.Box):  # the wrong half has a gradient, for a deterministic actor
            side = 2 * (action - self.action_space.low) / (self.action_space.high - self.action_space.low) - 1
            reward = 1 - np.maximum(0, -side if self.cue else side).mean()
        else:
            reward = np.all(action == self.cue)
        return self.sample_obs(), self.reward_scale * float(reward), True, False, {}


class ReachEnv(BaseEnv):
    """Moves a point to 0. A trained policy scores over −5, and a random one about −11.

    The observation is the position plus `offset` in float64, and a constant. `fault` replaces step 50's reward or
    position with 1e6. From step `growth_step` on, the position is observed in units that are 10,000 times smaller.
    """

    def __init__(self, actions="Discrete(2)", offset=0, constant=0, reward_scale=1, fault=None, growth_step=np.inf):
        super().__init__("Box(-inf, inf, (2,), np.float64)", actions)
        self.offset = offset
        self.constant = constant
        self.reward_scale = reward_scale
        self.fault = fault
        self.growth_step = growth_step
        self.total_steps = 0

    def make_obs(self):
        position = 1e6 if (self.fault, self.total_steps) == ("observation", 50) else self.position
        return np.array([position * (1e4 if self.total_steps >= self.growth_step else 1) + self.offset, self.constant])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.2, 0.2)  # less than float32's resolution at 5.7e6
        self.t = 0
        return self.make_obs(), {}

    def step(self, action):
        is_box = isinstance(self.action_space, gym.spaces.Box)
        direction = (float(action[0]) - 4) / 2 if is_box else 2 * action - 1
        self.position = np.clip(self.position + 0.05 * direction, -0.2, 0.2)
        self.t += 1
        self.total_steps += 1
        reward = -1e6 if (self.fault, self.total_steps) == ("reward", 50) else -10 * abs(self.position)
        return self.make_obs(), self.reward_scale * reward, False, self.t == 10, {}


class SingleInstanceEnv(ProbeEnv):
    """Allows one instance at a time, in any process."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        Path("simulator.busy").touch(exist_ok=False)

    def close(self):
        Path("simulator.busy").unlink(missing_ok=True)


class ExternalProgramEnv(ProbeEnv):
    """Runs a PyTorch model on OpenMP threads, a child process and a program, and stops the last two in `close`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        torch.ones(512, 512).mm(torch.ones(512, 512)).exp()
        self.program = subprocess.Popen(["sleep", "200"])
        self.child = multiprocessing.get_context("fork").Process(target=int)
        self.child.start()

    def close(self):
        self.child.join()
        self.program.terminate()
        self.program.wait()


class ActionMaskEnv(BaseEnv):
    """Samples a mask at every step and reports it through `source`. The highest legal action has reward 1."""

    def __init__(self, actions="Discrete(4, start=3)", source="info", fault=None, fault_step=0):
        super().__init__("Discrete(1)", actions)
        self.source = source
        self.fault = fault
        self.fault_step = fault_step
        self.total_steps = 0
        self.sizes = np.ravel(getattr(self.action_space, "nvec", getattr(self.action_space, "n", None)))
        if source == "observation":
            mask = gym.spaces.Box(0, 1, (self.sizes.sum(),), np.int8)
            self.observation_space = gym.spaces.Dict(observation=self.observation_space, action_mask=mask)
        if source == "method":
            self.action_masks = lambda: [bool(is_legal) for part in self.parts for is_legal in part]

    def sample_obs_and_info(self, terminated=False):
        self.parts = [np.int8(self.np_random.permutation(n) < self.np_random.integers(1, n)) for n in self.sizes]
        mask = np.concatenate(self.parts) * (not terminated)
        if self.fault and self.total_steps == self.fault_step:
            mask = {"missing": None, "short": mask[1:], "empty": 0 * mask}[self.fault]
        if self.source == "observation":
            return {"observation": 0, "action_mask": mask}, {}
        return 0, {"info": {"action_mask": mask}, "tuple": {"action_mask": tuple(self.parts)}}.get(self.source, {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_start = self.total_steps
        return self.sample_obs_and_info()

    def step(self, action):
        indices = np.ravel(action - self.action_space.start)
        assert all(part[i] for part, i in zip(self.parts, indices, strict=True)), "illegal move"
        reward = float(all(not part[i + 1 :].any() for part, i in zip(self.parts, indices, strict=True)))
        self.total_steps += 1
        terminated = self.total_steps == self.episode_start + 4
        obs, info = self.sample_obs_and_info(terminated)
        return obs, reward, terminated, False, info


class AllowAll(gym.Wrapper):
    """Gives masked_ppo.py a mask for an environment that has none."""

    def action_masks(self):
        actions = self.action_space
        return np.ones(gym.spaces.flatdim(actions) * (2 if isinstance(actions, gym.spaces.MultiBinary) else 1), bool)


class Bonus(gym.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


for env_class in [*BaseEnv.__subclasses__(), *ProbeEnv.__subclasses__()]:
    gym.register(f"{env_class.__name__.removesuffix('Env')}-v0", env_class, disable_env_checker=True)
gym.register("Judge-v0", MixedTerminationEnv, disable_env_checker=True)  # the id in the archived runs of releases

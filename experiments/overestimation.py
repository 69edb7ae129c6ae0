"""Double DQN removes overestimation: learned values when every reward is zero-mean noise.

python -m experiments.overestimation
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import double_dqn
import dqn
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 8_000
STATE_COUNT = 2
ACTION_COUNTS = (2, 8, 32)
# The buffer holds half as many steps, so that the online and target networks are trained on different samples.
TARGET_UPDATE_PERIOD = 400
SCRIPTS = {"dqn": dqn, "double_dqn": double_dqn}


class NoiseRewardEnv(gym.Env):
    """Rewards are standard normal for every state and action, so every true value is 0."""

    def __init__(self, action_count: int) -> None:
        self.observation_space = gym.spaces.Discrete(STATE_COUNT)
        self.action_space = gym.spaces.Discrete(action_count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return int(self.np_random.integers(STATE_COUNT)), self.np_random.normal(), False, False, {}


gym.register("NoiseReward-v0", f"{__name__}:NoiseRewardEnv", max_episode_steps=200)


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> np.ndarray:
    name, action_count = variant
    settings: dict[str, Any] = dict(env_id="NoiseReward-v0", env_kwargs={"action_count": action_count})
    settings |= dict(gamma=0.9, end_e=1, learning_rate=7e-3)
    settings |= dict(anneal_lr=False, batch_size=16, learning_starts=100, train_frequency=2)
    settings |= dict(target_network_frequency=TARGET_UPDATE_PERIOD, buffer_size=TARGET_UPDATE_PERIOD // 2)
    compute_mean_q = lambda agent, _: agent.q(torch.eye(STATE_COUNT)).mean().item()
    return lab.train_and_measure(
        SCRIPTS[name], compute_mean_q, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(
        run_trial, [(name, action_count) for action_count in ACTION_COUNTS for name in SCRIPTS], options
    )
    figure, panels = create_figure(len(ACTION_COUNTS))
    for axes, action_count in zip(panels, ACTION_COUNTS, strict=True):
        curves = {name: results[name, action_count] for name in SCRIPTS}
        axes_options: Any = {"title": f"{action_count} actions", "xlabel": "steps", "ylabel": "mean learned value"}
        lab.plot_and_summarize(
            axes, lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS)), curves, 0, **axes_options
        )
    lab.save_experiment_figure(figure, options, "overestimation")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS)))

"""TD3 removes DDPG's overestimation: the critic's values against Monte Carlo returns, under noisy rewards.

python -m experiments.critic_bias
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import ddpg
import td3
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 8_000
DIMENSION_COUNT = 4
GAMMA = 0.9
VARIANTS = {"ddpg": ddpg, "td3": td3}


def compute_transition(position: Any, action: Any) -> tuple[Any, Any]:
    """Returns the next position and the expected reward."""
    position = (position + 0.2 * action).clip(-1, 1)
    return position, 1 - (position**2).mean(-1)


class PointEnv(gym.Env):
    """Steer a point to the origin. Rewards have additive Gaussian noise with σ = 1."""

    observation_space = gym.spaces.Box(-1, 1, (DIMENSION_COUNT,))
    action_space = gym.spaces.Box(-1, 1, (DIMENSION_COUNT,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, DIMENSION_COUNT).astype(np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position, reward = compute_transition(self.position, action)
        return self.position, reward + self.np_random.normal(), False, False, {}


gym.register("Point-v0", f"{__name__}:PointEnv", max_episode_steps=20)


@torch.no_grad()
def compute_metrics(agent: Any, env: object) -> tuple[float, float]:
    """Returns the critic's mean value of 200 initial states, and the actor's mean discounted return from them."""
    position = torch.rand(200, DIMENSION_COUNT, generator=torch.Generator().manual_seed(0)) * 2 - 1
    value = getattr(agent.critic, "q1", agent.critic)(position, agent.actor(position)).mean().item()
    discounted_return = 0.0
    for t in range(100):
        position, reward = compute_transition(position, agent.actor(position))
        discounted_return += GAMMA**t * reward.mean().item()
    return value, discounted_return


def run_trial(variant: str, seed: int, options: lab.Options) -> np.ndarray:
    settings = dict(env_id="Point-v0", gamma=GAMMA, hidden_sizes=(64, 64), batch_size=64)
    settings |= dict(learning_starts=options.scale_steps(TOTAL_TIMESTEPS) // 20, learning_rate=1e-3, tau=0.05)
    return lab.train_and_measure(
        VARIANTS[variant], compute_metrics, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, list(VARIANTS), options)
    steps = lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS))
    figure, panels = create_figure(len(VARIANTS))
    panels[1].sharey(panels[0])
    for axes, (variant, runs) in zip(panels, results.items(), strict=True):
        curves = {"critic's value": np.array(runs)[:, :, 0], "Monte Carlo return": np.array(runs)[:, :, 1]}
        lab.plot_and_summarize(axes, steps, curves, title=variant, xlabel="steps", ylabel="initial-state value")
    lab.save_experiment_figure(figure, options, "critic_bias")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS)))

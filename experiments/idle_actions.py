"""Dueling networks help when many actions have equal values: a corridor with an increasing number of no-op actions.

python -m experiments.idle_actions
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import dqn
import dueling_dqn
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 3_000
LENGTH = 10
GAMMA = 0.5
NOOP_COUNTS = (3, 18, 98)
REWARDS = np.linspace(-1, 1, LENGTH)  # indexed by the next cell
SCRIPTS = {"dqn": dqn, "dueling_dqn": dueling_dqn}


class CorridorEnv(gym.Env):
    """Action 0 goes left, 1 goes right and the others are no-ops. The reward increases to the right."""

    def __init__(self, noop_count: int) -> None:
        self.observation_space = gym.spaces.Discrete(LENGTH)
        self.action_space = gym.spaces.Discrete(2 + noop_count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(LENGTH))
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.cell = get_next_cell(self.cell, action)
        return self.cell, float(REWARDS[self.cell]), False, False, {}


def get_next_cell(cell: int, action: int) -> int:
    return min(max(cell + {0: -1, 1: 1}.get(action, 0), 0), LENGTH - 1)


gym.register("Corridor-v0", f"{__name__}:CorridorEnv", max_episode_steps=10)


def compute_optimal_q(noop_count: int) -> torch.Tensor:
    """Returns the optimal action values, of shape [LENGTH, 2 + noop_count], by value iteration."""
    next_cell = np.array([[get_next_cell(cell, action) for action in range(2 + noop_count)] for cell in range(LENGTH)])
    q = np.zeros(next_cell.shape)
    for _ in range(100):
        q = (REWARDS + GAMMA * q.max(1))[next_cell]
    return torch.as_tensor(q)


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> np.ndarray:
    name, noop_count = variant
    optimal_q = compute_optimal_q(noop_count)
    compute_rmse = lambda agent, _: (agent.q(torch.eye(LENGTH)) - optimal_q).square().mean().sqrt().item()
    settings = dict(
        env_id="Corridor-v0", env_kwargs={"noop_count": noop_count}, gamma=GAMMA, end_e=1, learning_rate=1e-3
    )
    settings |= dict(
        anneal_lr=False, batch_size=32, learning_starts=options.scale_steps(TOTAL_TIMESTEPS) // 30, train_frequency=2
    )
    settings |= dict(target_network_frequency=100)
    return lab.train_and_measure(
        SCRIPTS[name], compute_rmse, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, [(name, noop_count) for noop_count in NOOP_COUNTS for name in SCRIPTS], options)
    figure, panels = create_figure(len(NOOP_COUNTS))
    for axes, noop_count in zip(panels, NOOP_COUNTS, strict=True):
        curves = {name: results[name, noop_count] for name in SCRIPTS}
        axes_options: Any = {"title": f"{noop_count} idle actions", "xlabel": "steps", "ylabel": "RMS error of Q"}
        lab.plot_and_summarize(
            axes, lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS)), curves, **axes_options
        )
    lab.save_experiment_figure(figure, options, "idle_actions")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS)))

"""Compares exploration by noisy networks and by ε-greedy, on a chain with a small near and a large distant reward.

python -m experiments.chain
"""

from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
import tyro

import dqn
import noisy_dqn
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 4_000
EXTRA_STEPS = 7  # episode length minus chain length
CHAINS = {"10 cells": (10, False), "40 cells": (40, False), "40 cells, actions shuffled": (40, True)}
SCRIPTS = {"dqn": dqn, "noisy_dqn": noisy_dqn, "per-episode noise": noisy_dqn}


class ChainEnv(gym.Env):
    """Actions move left or right. The reward is 0.001 at the left end and 1 at the right; the optimal return is 10."""

    def __init__(self, length: int, shuffled: bool) -> None:
        self.length = length
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(0, 1, (length,))
        # With `shuffled`, the action that moves right is random per cell, so that a constant policy fails.
        self.right_actions = np.random.default_rng(0).integers(2, size=length) if shuffled else np.ones(length, int)

    def make_obs(self) -> np.ndarray:
        return (np.arange(self.length) <= self.cell).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = 1
        self.step_count = 0
        return self.make_obs(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        direction = 1 if action == self.right_actions[self.cell] else -1
        self.cell = min(max(self.cell + direction, 0), self.length - 1)
        self.step_count += 1
        reward = {0: 0.001, self.length - 1: 1.0}.get(self.cell, 0.0)
        return self.make_obs(), reward, False, self.step_count == self.length + EXTRA_STEPS, {}


gym.register("Chain-v0", f"{__name__}:ChainEnv")


class EpisodicNoiseAgent(noisy_dqn.Agent):
    """Uses one noise sample for a whole episode, as in Plappert et al. (2018)."""

    step_count = 0

    def act(self, obs: np.ndarray, sample: bool = False) -> int:
        episode = self.step_count // (len(obs) + EXTRA_STEPS)
        self.step_count += sample
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(noisy_dqn.derive_seed(self.args.seed, episode))
            return super().act(obs, sample)


def run_trial(variant: tuple[str, str], seed: int, options: lab.Options) -> np.ndarray:
    name, chain = variant
    length, shuffled = CHAINS[chain]
    settings = dict(env_id="Chain-v0", env_kwargs={"length": length, "shuffled": shuffled}, learning_rate=1e-3)
    settings |= dict(anneal_lr=False, batch_size=32, learning_starts=100, train_frequency=2)
    settings |= dict(target_network_frequency=50)
    evaluate_episode = lambda agent, env: lab.evaluate_policy(agent, env, episodes=1)
    with mock.patch.object(noisy_dqn, "Agent", EpisodicNoiseAgent if name == "per-episode noise" else noisy_dqn.Agent):
        return lab.train_and_measure(
            SCRIPTS[name], evaluate_episode, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
        )


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, [(name, chain) for chain in CHAINS for name in SCRIPTS], options)
    figure, panels = create_figure(len(CHAINS))
    for axes, chain in zip(panels, CHAINS, strict=True):
        curves = {name: results[name, chain] for name in SCRIPTS}
        axes_options: Any = {"title": chain, "xlabel": "steps", "ylabel": "evaluation return", "ylim": (-0.5, 10.5)}
        lab.plot_and_summarize(
            axes, lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS)), curves, **axes_options
        )
    lab.save_experiment_figure(figure, options, "chain")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS)))

"""Prioritized replay helps more as rewards get sparser: the Blind Cliffwalk of Schaul et al. (2016), by length.

python -m experiments.blind_cliff
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import per_dqn
from tools.plot import create_figure, format_iqm

from . import lab

MAX_UPDATES = 20_000
LENGTHS = (6, 9, 11)
GAMMA = 0.9
MSE_TOLERANCE = 1e-3
ALPHAS = {"uniform": 0.0, "prioritized": 0.6}


class BlindCliffEnv(gym.Env):
    """The safe action alternates from cell to cell, and the other terminates. The last safe step has reward 1."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.observation_space = gym.spaces.Discrete(length)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cell = 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        is_safe = action == self.cell % 2
        if not is_safe or self.cell == self.length - 1:
            return self.cell, float(is_safe), True, False, {}
        self.cell += 1
        return self.cell, 0.0, False, False, {}


gym.register("BlindCliff-v0", f"{__name__}:BlindCliffEnv")


def make_exhaustive_buffer(args: per_dqn.Args, env: Any, length: int) -> per_dqn.ReplayBuffer:
    """Returns a buffer of all 2ⁿ action sequences, each run until termination. One transition has a reward."""
    buffer = per_dqn.ReplayBuffer(args, env.observation_space, env.action_space)
    for sequence in np.random.permutation(2**length):
        obs, _ = env.reset()
        for cell in range(length):
            action = int(sequence >> cell & 1)
            next_obs, reward, terminated, _, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated)
            obs = next_obs
            if terminated:
                break
    return buffer


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> int:
    """Returns the number of updates until the mean squared error of Q is below `MSE_TOLERANCE`."""
    name, length = variant
    settings: Any = dict(env_id="BlindCliff-v0", env_kwargs={"length": length}, gamma=GAMMA, alpha=ALPHAS[name])
    settings |= dict(hidden_sizes=(), learning_rate=0.02, batch_size=8, buffer_size=2 ** (length + 1))
    args = per_dqn.Args(**lab.UNNORMALIZED_SETTINGS | settings)
    per_dqn.seed_everything(seed)
    torch.set_num_threads(1)
    env = per_dqn.make_env(args)
    agent = per_dqn.Agent(args, env.observation_space, env.action_space)
    buffer = make_exhaustive_buffer(args, env, length)
    sampler = per_dqn.PrioritizedSampler(args)
    optimal_q = torch.tensor(
        [[GAMMA ** (length - 1 - cell) * (a == cell % 2) for a in range(2)] for cell in range(length)]
    )
    for update in range(1, options.scale_steps(MAX_UPDATES) + 1):
        index, weight = sampler.sample_indices(buffer, beta=0)  # a deterministic task has no bias to correct
        sampler.update(index, agent.update(buffer.gather(index), weight)["priority"])
        if update % 5 == 0:
            agent.update_target()
            if (agent.q(torch.eye(length)) - optimal_q).square().mean() < MSE_TOLERANCE:
                break
    return update


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, [(name, length) for length in LENGTHS for name in ALPHAS], options)
    for (name, length), updates in results.items():
        print(f"{length} cells, {name}: {format_iqm(np.array(updates), '.0f')} updates")
    curves = {name: np.transpose([results[name, length] for length in LENGTHS]) for name in ALPHAS}
    figure, (axes,) = create_figure(1)
    lab.plot_and_summarize(
        axes, LENGTHS, curves, None, xlabel="cells", xticks=LENGTHS, ylabel="updates to learn Q", yscale="log"
    )
    lab.save_experiment_figure(figure, options, "blind_cliff")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS)))

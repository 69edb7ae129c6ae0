"""Action masking outperforms a penalty as the number of illegal actions grows: rooms in which only two doors open.

python -m experiments.illegal_moves
"""

from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import masked_ppo
import ppo
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 4_000
ROOM_COUNT = 8
DOOR_COUNTS = (4, 32, 256)
VARIANTS = {"ppo, with a penalty": ppo, "masked_ppo": masked_ppo}


class DoorsEnv(gym.Env):
    """In each room one door advances (reward 1), one terminates, and the others give −0.1. The optimal return is 8."""

    observation_space = gym.spaces.Discrete(ROOM_COUNT + 1)

    def __init__(self, door_count: int) -> None:
        self.action_space = gym.spaces.Discrete(door_count)
        self.door_count = door_count
        self.legal_actions = [np.random.default_rng(room).permutation(door_count)[:2] for room in range(ROOM_COUNT + 1)]

    def action_masks(self) -> np.ndarray:
        return np.bincount(self.legal_actions[self.room], minlength=self.door_count)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.room = 0
        return self.room, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        advance_action, exit_action = self.legal_actions[self.room]
        self.room += int(action == advance_action)
        reward = {int(advance_action): 1.0, int(exit_action): 0.0}.get(action, -0.1)
        return self.room, reward, action == exit_action or self.room == ROOM_COUNT, False, {}


gym.register("Doors-v0", f"{__name__}:DoorsEnv", max_episode_steps=20)


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> np.ndarray:
    name, door_count = variant
    settings: dict[str, Any] = dict(env_id="Doors-v0", env_kwargs={"door_count": door_count})
    settings |= dict(num_envs=4, num_steps=32, num_minibatches=2, update_epochs=4)
    evaluate_episode = lambda agent, env: lab.evaluate_policy(agent, env, episodes=1)
    return lab.train_and_measure(
        VARIANTS[name], evaluate_episode, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(
        run_trial, [(name, door_count) for door_count in DOOR_COUNTS for name in VARIANTS], options
    )
    figure, panels = create_figure(len(DOOR_COUNTS))
    for axes, door_count in zip(panels, DOOR_COUNTS, strict=True):
        curves = {name: results[name, door_count] for name in VARIANTS}
        axes_options: Any = {
            "title": f"{door_count} doors",
            "xlabel": "steps",
            "ylabel": "evaluation return",
            "ylim": (-2.5, 8.5),
        }
        lab.plot_and_summarize(
            axes, lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS)), curves, **axes_options
        )
    lab.save_experiment_figure(figure, options, "illegal_moves")


if __name__ == "__main__":
    main(tyro.cli(lab.Options))

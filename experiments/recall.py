"""An LSTM retains information for longer than frame stacking: a cue is shown once and queried after a delay.

python -m experiments.recall
"""

from typing import Any

import numpy as np
import tyro

import ppo
import recurrent_ppo
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 16_000
DELAYS = (2, 6)
FRAME_STACK = {"FrameStackObservation": {"stack_size": 4}}
VARIANTS: dict[str, Any] = {"ppo": (ppo, {}), "ppo, 4 frames": (ppo, FRAME_STACK), "recurrent_ppo": (recurrent_ppo, {})}


def compute_recall_accuracy(agent: Any, env: Any) -> float:
    """Averages over both cues, so a constant policy has an accuracy of 0.5."""
    return_by_cue: dict[int, float] = {}
    while len(return_by_cue) < 2:
        obs, _ = env.reset()
        if hasattr(agent, "reset_lstm_state"):
            agent.reset_lstm_state()
        done = False
        while not done:
            obs, _, done, _, _ = env.step(agent.act(obs))
        return_by_cue[env.unwrapped.cue] = env.score
    return sum(return_by_cue.values()) / 2


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> np.ndarray:
    name, delay = variant
    script, wrappers = VARIANTS[name]
    settings = dict(env_id="benchmarks.tasks:Recall-v0", env_kwargs={"delay": delay}, wrappers=wrappers)
    settings |= dict(num_envs=16, num_steps=25, num_minibatches=2)
    settings |= dict(update_epochs=4, learning_rate=5e-3)
    return lab.train_and_measure(
        script, compute_recall_accuracy, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), **settings
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, [(name, delay) for delay in DELAYS for name in VARIANTS], options)
    figure, panels = create_figure(len(DELAYS))
    for axes, delay in zip(panels, DELAYS, strict=True):
        curves = {name: results[name, delay] for name in VARIANTS}
        axes_options: Any = {"title": f"queried {delay} steps later", "xlabel": "steps", "ylabel": "recall accuracy"}
        lab.plot_and_summarize(
            axes, lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS)), curves, **axes_options
        )
    lab.save_experiment_figure(figure, options, "recall")


if __name__ == "__main__":
    main(tyro.cli(lab.Options))

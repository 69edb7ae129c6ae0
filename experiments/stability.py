"""Replay and a target network stabilize Q-learning: dqn.py on CartPole, with each ablated by flags.

python -m experiments.stability
"""

from typing import Any

import numpy as np
import torch
import tyro

import dqn
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 100_000
NO_REPLAY = {"buffer_size": dqn.Args.train_frequency}  # only the steps since the last update
NO_TARGET = {"target_network_frequency": dqn.Args.train_frequency}  # copied after every update
VARIANTS = {"DQN": {}, "no replay": NO_REPLAY, "no target network": NO_TARGET, "neither": NO_REPLAY | NO_TARGET}


def compute_metrics(agent: dqn.Agent, env: Any) -> tuple[float, float]:
    upright_value = agent.q(torch.zeros(1, 4)).max().item()  # the true value is at most 1 / (1 − γ) = 100
    return lab.evaluate_policy(agent, env), np.log10(max(upright_value, 1))


def run_trial(variant: str, seed: int, options: lab.Options) -> np.ndarray:
    return lab.train_and_measure(
        dqn,
        compute_metrics,
        seed=seed,
        total_timesteps=options.scale_steps(TOTAL_TIMESTEPS),
        learning_rate=7e-3,
        **VARIANTS[variant],
    )


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, list(VARIANTS), options)
    steps = lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS))
    figure, panels = create_figure(2)
    for index, (name, true_value) in enumerate(
        [("evaluation return", None), ("log₁₀ of the upright state's value", 2)]
    ):
        curves = {variant: np.array(runs)[:, :, index] for variant, runs in results.items()}
        lab.plot_and_summarize(panels[index], steps, curves, true_value, xlabel="steps", ylabel=name)
    lab.save_experiment_figure(figure, options, "stability")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS[:10])))

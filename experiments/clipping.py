"""Clipping keeps repeated updates on one rollout stable: ppo.py on CartPole with and without it, by epoch count.

python -m experiments.clipping
"""

import numpy as np
import tyro

import ppo
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 20_000
EPOCH_COUNTS = (1, 4, 16, 64)
CLIP_COEFS = {"clipped at 0.2": 0.2, "not clipped": 1e9}


def run_trial(variant: tuple[str, int], seed: int, options: lab.Options) -> float:
    name, epochs = variant
    settings = dict(num_envs=4, num_steps=128, num_minibatches=2, clip_coef=CLIP_COEFS[name], update_epochs=epochs)
    returns = lab.train_and_measure(
        ppo,
        lab.evaluate_policy,
        seed=seed,
        total_timesteps=options.scale_steps(TOTAL_TIMESTEPS),
        anneal_lr=False,
        **settings,
    )
    return returns[lab.EVALUATION_COUNT // 2 :].mean()


def main(options: lab.Options) -> None:
    results = lab.run_trials(run_trial, [(name, epochs) for epochs in EPOCH_COUNTS for name in CLIP_COEFS], options)
    curves = {name: np.transpose([results[name, epochs] for epochs in EPOCH_COUNTS]) for name in CLIP_COEFS}
    figure, (axes,) = create_figure(1)
    axes_options = {
        "xticks": np.log2(EPOCH_COUNTS),
        "xticklabels": EPOCH_COUNTS,
        "ylabel": "return in the run's second half",
    }
    lab.plot_and_summarize(axes, np.log2(EPOCH_COUNTS), curves, None, xlabel="epochs on each rollout", **axes_options)
    lab.save_experiment_figure(figure, options, "clipping")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS[:10])))

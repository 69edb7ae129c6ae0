"""Helpers for the experiments: train a script, measure its agent at each evaluation, and repeat over seeds."""

import io
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tools.plot import Curve, add_legend, draw_panel, format_iqm, save_figure

EVALUATION_COUNT = 20  # evaluations per run
HELD_OUT_SEEDS = tuple(range(21, 41))  # not used to choose any hyperparameter
# The papers' networks without normalization, so that learned values are comparable with the true values.
UNNORMALIZED_SETTINGS: dict[str, Any] = {"normalize_obs": False, "normalize_rewards": False, "layer_norm": False}
UNNORMALIZED_SETTINGS |= {"huber_delta": 100, "target_network_frequency": 500, "end_e": 0.05}


@dataclass
class Options:
    """Runs the experiment, prints its results and draws its figure."""

    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)  # each variant runs once per seed
    scale: float = 1  # fraction of the full training length; use a small value as a smoke test
    out: Path = Path("docs/figures")  # output directory for the figure

    def scale_steps(self, full_steps: int) -> int:
        return max(round(full_steps * self.scale / EVALUATION_COUNT), 1) * EVALUATION_COUNT


def train_and_measure(script: Any, compute_metrics: Callable[[Any, Any], Any], **settings: Any) -> np.ndarray:
    """Calls `script.train`, and returns the result of `compute_metrics(agent, env)` at each evaluation."""
    measurements: list[Any] = []
    if hasattr(script, "ReplayBuffer"):
        defaults = {name: value for name, value in UNNORMALIZED_SETTINGS.items() if hasattr(script.Args, name)}
        settings = defaults | settings
    with tempfile.TemporaryDirectory() as run_directory, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        eval_frequency = settings["total_timesteps"] // EVALUATION_COUNT
        args = script.Args(run_dir=run_directory, eval_frequency=eval_frequency, eval_episodes=1, threads=1, **settings)
        script.train(args, on_evaluation=lambda agent, env: measurements.append(compute_metrics(agent, env)))
    return np.array(measurements)


def evaluate_policy(agent: Any, env: Any, episodes: int = 3) -> float:
    total_return = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        done = False
        while not done:
            obs, _, terminated, truncated, _ = env.step(agent.act(obs))
            done = terminated or truncated
        total_return += env.score
    return total_return / episodes


def run_trials(run_trial: Callable[..., Any], variants: list[Any], options: Options) -> dict[Any, Any]:
    """Calls `run_trial(variant, seed, options)` in a process pool. Returns each variant's results, one per seed."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = {
            (variant, seed): pool.submit(run_trial, variant, seed, options)
            for variant in variants
            for seed in options.seeds
        }
        results = {key: future.result() for key, future in tqdm(futures.items(), unit="run", disable=None)}
    return {variant: [results[variant, seed] for seed in options.seeds] for variant in variants}


def plot_and_summarize(
    axes: Any, x: Any, curves: dict[str, Any], true_value: float | None = None, **axes_options: Any
) -> None:
    """Plots each curve, of shape [seeds, len(x)], with its 95% interval. Prints its last value and its mean over x."""
    draw_panel(axes, {label: [Curve(np.array(x), np.array(y)) for y in runs] for label, runs in curves.items()})
    if true_value is not None:
        axes.axhline(true_value, color="black", linestyle="--", linewidth=1, label="true value")
        add_legend(axes)
    axes.set(**axes_options)
    print(axes_options.get("title", ""), axes_options["ylabel"])
    for label, runs in curves.items():
        last = np.array(runs)[:, -1]
        mean = np.mean(runs, axis=1)
        print(f"  {label:24} last {format_iqm(last, '.3g')}, mean {format_iqm(mean, '.3g')}")


def get_evaluation_steps(steps: int) -> np.ndarray:
    return np.arange(1, EVALUATION_COUNT + 1) * steps / EVALUATION_COUNT


def save_experiment_figure(figure: Any, options: Options, name: str) -> None:
    save_figure(figure, options.out / f"{name}.png", dpi=90)
    print(f"Wrote {options.out / name}.png")

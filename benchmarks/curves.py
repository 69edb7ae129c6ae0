"""Draws the docs' learning curves, from benchmarks/results/."""

from collections import defaultdict

import numpy as np

from tools import plot
from tools.runs import RECIPES, ROOT_DIRECTORY, import_script

from . import records

CHEETAH_RECIPES = ("td3-cheetah", "fast_sac-cheetah", "td7-cheetah")


def load_curves(name: str) -> list[plot.Curve]:
    runs = records.read_results("scores")[name]["seeds"].values()
    return [plot.Curve(np.array(run["steps"]), np.array(run["returns"])) for run in runs if "returns" in run]


def draw_curves() -> None:
    """Draws one figure per script. A recipe's `figure` key assigns it to another script's figure as a baseline."""
    by_script: dict[str, plot.CurveGroups] = defaultdict(lambda: defaultdict(dict))
    for name in records.read_results("scores"):
        recipe = RECIPES[name]
        figure_name = recipe.get("figure", recipe["script"]).removesuffix(".py")
        if curves := load_curves(name):
            by_script[figure_name][recipe["env"].split(":")[-1]][name] = curves
    for script, groups in by_script.items():
        plot.save_figure(
            plot.draw_figure(groups, "environment steps", "evaluation return"),
            ROOT_DIRECTORY / f"docs/figures/{script}.png",
            dpi=70,
        )


def estimate_wall_seconds(name: str, steps: np.ndarray) -> np.ndarray:
    """Interpolates the recipe's race with seed 1. Without a race, divides its updates by the speed with --compile."""
    if race := records.read_results("race").get(f"{name} plainrl 1"):
        seconds, raced_steps, _ = np.array(race["points"]).T
        return np.interp(steps, raced_steps, seconds)
    updates = steps - import_script(ROOT_DIRECTORY / RECIPES[name]["script"]).Args.learning_starts
    return updates / records.read_results("speed")[name]["compiled"]["sps"]


def draw_cheetah_comparison() -> None:
    by_steps = {RECIPES[name]["script"]: load_curves(name) for name in CHEETAH_RECIPES}
    by_time: dict[str, list[plot.Curve]] = defaultdict(list)
    for name in CHEETAH_RECIPES:
        for curve in load_curves(name):
            minutes = estimate_wall_seconds(name, curve.x) / 60
            by_time[RECIPES[name]["script"]].append(plot.Curve(minutes[minutes > 0], curve.y[minutes > 0]))
    figure, panels = plot.create_figure(2)
    for axes, curves_by_label, label in zip(panels, (by_steps, by_time), ("environment steps", "minutes"), strict=True):
        plot.draw_panel(axes, curves_by_label)
        axes.set(title="HalfCheetah-v4", xlabel=label, ylabel="evaluation return")
    plot.save_figure(figure, ROOT_DIRECTORY / "docs/figures/cheetahs.png", dpi=90)

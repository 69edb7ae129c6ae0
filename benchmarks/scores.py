"""Imports a finished sweep of recipes into benchmarks/results/scores.json."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from tools import plot

from . import records


def collect_sweep(sweep_directory: Path, hardware: str) -> None:
    rows: dict[str, Any] = defaultdict(lambda: {"hardware": hardware, "seeds": {}})
    for path in sorted(sweep_directory.glob("*/seed*/result.json")):
        recipe_name = path.parts[-3].rsplit("_", 1)[0]
        result = json.loads(path.read_text())
        curve = plot.downsample_curve(plot.read_curve(path.parent, "eval/episodic_return"), 20)
        rows[recipe_name]["steps"] = result["args"]["total_timesteps"]
        rows[recipe_name]["seeds"][result["args"]["seed"]] = {
            "score": round(statistics.mean(result["eval_returns"]), 1),
            "steps": curve.x.astype(int).tolist(),
            "returns": curve.y.round(1).tolist(),
        }
    records.update_results("scores", rows)

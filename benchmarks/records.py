"""Reads and writes benchmarks/results/, which has one JSON file per benchmark and one line per row."""

import json
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).resolve().parent / "results"
PEER_LABELS = {"stable_baselines3": "SB3", "sbx": "SBX", "sb3_contrib": "sb3-contrib", "rltools": "RLtools"}


def read_rows(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def update_rows(path: Path, rows: dict[str, Any]) -> None:
    """Adds or replaces `rows`, and keeps the file's other rows."""
    lines = [f"{json.dumps(key)}: {json.dumps(row)}" for key, row in (read_rows(path) | rows).items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def read_results(name: str) -> dict[str, Any]:
    return read_rows(RESULTS_DIRECTORY / f"{name}.json")


def update_results(name: str, rows: dict[str, Any]) -> None:
    update_rows(RESULTS_DIRECTORY / f"{name}.json", rows)


def compute_speedup(result: dict[str, Any], runner: str = "plainrl") -> float:
    """Returns the ratio of `runner`'s steps per second to the fastest peer's on the same workload."""
    return result[runner]["sps"] / max(result[peer]["sps"] for peer in PEER_LABELS if peer in result)

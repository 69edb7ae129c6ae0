"""Wall time to a recipe's target. By default: fast_sac.py on four MuJoCo tasks, and SBX's SAC with its settings.

python -m benchmarks.race --hardware 'Zen 5' --out benchmarks/results/race.json

Times are from launch, and include evaluations and compiling from an empty cache.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from tools.runs import RECIPES

from . import records
from .speed import BASE_ENVIRON, PEER_CORES, ROOT, Workload, make_peer_command, measure_throughput

FAST_SAC_RECIPES = ("fast_sac-cheetah", "fast_sac-walker", "fast_sac-hopper", "fast_sac-ant")


def estimate_time_budget() -> int:
    """Returns the seconds that SBX needs for 100,000 TD3 updates at 256-256, extrapolated from a 20 s measurement."""
    workload = Workload("td3", "HalfCheetah-v4", "--learning-starts 1000", warm_up=1100, period=10)
    command = make_peer_command("sbx", "td3", PEER_CORES, workload.make_flags(20, "cpu"))
    return round(100_000 / measure_throughput(command)["sps"])


def collect_evaluations(command: list[str]) -> list[tuple[int, int, float]]:
    """Runs `command`, and returns (elapsed seconds, step, mean return) for each evaluation."""
    evaluations = []
    with tempfile.TemporaryDirectory() as cache_directory:
        environ = BASE_ENVIRON | {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": cache_directory}
        start_time = time.monotonic()
        with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or []:
                if match := re.match(r"step (\d+): evaluation (\S+)", line):
                    evaluations.append((round(time.monotonic() - start_time), int(match[1]), float(match[2])))
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}")
    return evaluations


def main(
    recipes: tuple[str, ...] = FAST_SAC_RECIPES,
    seeds: tuple[int, ...] = (1, 2, 3),
    sbx: bool = True,
    runs: Path = Path("runs/race"),
    hardware: str = "CPU",
    out: Path | None = None,
) -> None:
    """Runs the race, one run at a time. fast_sac.py's recipes need the bench extra.

    Args:
        recipes: names from recipes.toml that have a target.
        seeds: each recipe runs once per seed.
        sbx: after each run of fast_sac.py, run SBX's SAC.
        runs: a new directory for plainrl's runs, which `benchmarks.report --collect` can read.
        hardware: a short name for the processor.
        out: a JSON file to update with the results.
    """
    time_budget = {"allowed": estimate_time_budget()} if set(recipes) & set(FAST_SAC_RECIPES) else {}
    for name in recipes:
        recipe = RECIPES[name]
        for seed in seeds:
            flags = ["--env-id", recipe["env"], *shlex.split(recipe["flags"]), "--seed", str(seed)]
            run_directory = f"{runs}/{name}_race/seed{seed}"
            commands = {"plainrl": [sys.executable, str(ROOT / recipe["script"]), *flags, "--run-dir", run_directory]}
            if sbx and name in FAST_SAC_RECIPES:
                commands["sbx"] = make_peer_command("sbx", "fast_sac", PEER_CORES, flags)
            for runner, command in commands.items():
                row = {
                    f"{name} {runner} {seed}": {
                        "hardware": hardware,
                        **time_budget,
                        "points": collect_evaluations(command),
                    }
                }
                print(json.dumps(row), flush=True)
                if out:
                    records.update_rows(out, row)


if __name__ == "__main__":
    tyro.cli(main)

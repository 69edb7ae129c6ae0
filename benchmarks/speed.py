"""Measures steps per second through each script's command line, and in other libraries with equal settings.

python -m benchmarks.speed                       # every workload, on an idle machine
python -m benchmarks.speed --only td3 --no-peers
"""

import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tyro

from . import records

ROOT = Path(__file__).resolve().parent.parent
BASE_ENVIRON = dict(os.environ)  # copied before importing a script modifies it
PEER_CORES = min(os.process_cpu_count() or 1, 4)
TORCH_PEERS = ("stable_baselines3", "sb3_contrib")  # the bench extra installs the others for the CPU only


@dataclass
class Workload:
    script: str
    env: str
    flags: str
    warm_up: int  # untimed initial steps, which include compilation
    period: int  # steps per cycle of collection and updates
    peers: list[str] = field(default_factory=list)
    all_cores: bool = False  # skip the peers' single-thread run, because the matrix multiplications are large
    compile: bool = False  # also time --compile
    pair: bool = False  # also time two concurrent runs

    def make_flags(self, seconds: float, device: str) -> list[str]:
        timer_kwargs = json.dumps({"warm_up": self.warm_up, "period": self.period, "seconds": seconds})
        env_id = f"benchmarks.clock:Timed{self.env}"
        common_flags = f"--env-id {env_id} --total-timesteps 1e7 --eval-frequency 0 --device {device}"
        return [*common_flags.split(), *self.flags.split(), "--env-kwargs", timer_kwargs]


def make_peer_command(library: str, script: str, threads: int, flags: list[str]) -> list[str]:
    args = asdict(importlib.import_module(script).parse_args(flags))
    return [sys.executable, "-m", "benchmarks.peer", library, script, str(threads), json.dumps(args)]


def measure_throughput(command: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as working_directory:
        start_time = time.time()
        environ = BASE_ENVIRON | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        process = subprocess.run(command, cwd=working_directory, env=environ, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stderr}")
    measurement = json.loads(process.stdout.splitlines()[-1])
    return {
        "sps": measurement["sps"],
        "start_s": measurement["first_step"] - start_time,
        "memory_mb": measurement["memory_mb"],
    }


def measure_concurrent_pair(command: list[str]) -> dict[str, float]:
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(measure_throughput, [command, command])
    return first | {"sps": first["sps"] + second["sps"]}


def find_best_thread_count(
    library: str, script: str, flags: list[str], thread_counts: set[int]
) -> tuple[int, dict[str, float]]:
    """Runs the peer once per thread count. Returns the fastest count and its measurement."""
    trials = {count: measure_throughput(make_peer_command(library, script, count, flags)) for count in thread_counts}
    return max(trials.items(), key=lambda trial: trial[1]["sps"])


def summarize_measurements(runs: list[dict[str, float]]) -> dict[str, Any]:
    medians = {key: round(statistics.median(run[key] for run in runs), 1) for key in runs[0]}
    return medians | {"runs": [round(run["sps"]) for run in runs]}


def run_workload(workload: Workload, repeats: int, seconds: float, device: str) -> dict[str, Any]:
    flags = workload.make_flags(seconds, device)
    plainrl_command = [sys.executable, str(ROOT / f"{workload.script}.py"), *flags]
    commands = {"plainrl": plainrl_command}
    if workload.compile:
        commands["compiled"] = [*plainrl_command, "--compile"]
    if workload.pair and device == "cpu":
        commands["pair"] = plainrl_command
    measurements: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    threads = {}
    for library in workload.peers:
        thread_counts = {PEER_CORES} if workload.all_cores or device != "cpu" else {1, PEER_CORES}
        if library == "rltools":
            thread_counts = {1}
        threads[library], measurement = find_best_thread_count(library, workload.script, flags, thread_counts)
        commands[library] = make_peer_command(library, workload.script, threads[library], flags)
        measurements[library] = [measurement]
    for repeat in range(repeats):  # interleaved, so that varying machine load affects all runners equally
        for name, command in commands.items():
            if len(measurements[name]) == repeat:
                measurements[name].append((measure_concurrent_pair if name == "pair" else measure_throughput)(command))
    return {name: summarize_measurements(runs) | {"threads": threads.get(name)} for name, runs in measurements.items()}


def main(
    only: str = "",
    peers: bool = True,
    compile: bool = True,
    repeats: int = 3,
    seconds: float = 10,
    device: str = "cpu",
    out: Path | None = None,
) -> None:
    """Times the workloads in benchmarks/workloads.toml.

    Args:
        only: a regular expression for the workloads' names.
        peers: also time the peers, which need the bench extra.
        compile: also time --compile, for workloads that set compile.
        repeats: number of runs per median.
        seconds: minimum timed duration of each run, after its warm-up.
        device: cpu or cuda.
        out: a JSON file to update with the results.
    """
    for name, fields in tomllib.loads((ROOT / "benchmarks/workloads.toml").read_text()).items():
        if not re.search(only, name):
            continue
        workload = Workload(**fields)
        workload.compile &= compile
        workload.peers = [peer for peer in workload.peers if peers and (device == "cpu" or peer in TORCH_PEERS)]
        result = run_workload(workload, repeats, seconds, device)
        for runner, row in result.items():
            speedup = f"{records.compute_speedup(result, runner):5.2f}× the fastest peer" if workload.peers else ""
            metrics = f"{row['sps']:8.0f} steps/s {row['start_s']:5.1f} s to start {row['memory_mb']:6.0f} MB"
            print(f"{name:22} {runner:18} {metrics} {speedup}", flush=True)
        if out:
            records.update_rows(out, {name: result})


if __name__ == "__main__":
    tyro.cli(main)

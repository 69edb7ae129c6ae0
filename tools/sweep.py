"""Runs scripts × environments × seeds × flag values, locally or as a Slurm job array.

python tools/sweep.py --scripts dqn double_dqn --envs CartPole-v1 Acrobot-v1 --grid learning-rate=1e-3,3e-4
python tools/sweep.py --recipes 'ppo-*' --slurm partition=cpu time=120

Repeating the command skips finished runs and resumes the others.
"""

import fnmatch
import hashlib
import itertools
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

if not __package__:  # executed as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .flags import Flags, format_flag, normalize_flag_name, parse_flags, parse_grid
from .jobs import Job, make_runner
from .runs import RECIPES, RECIPES_FILE, ROOT_DIRECTORY, find_script, read_flag_types, run_tool


@dataclass
class Args:
    """Runs scripts × environments × seeds × flag values. Repeating it skips finished runs and resumes the others."""

    scripts: tuple[str, ...] = ()  # names of plainrl's scripts, or paths
    envs: tuple[str, ...] = ()  # environment ids; defaults to each script's --env-id
    recipes: tuple[str, ...] = ()  # names or glob patterns from benchmarks/recipes.toml
    seeds: tuple[int, ...] = ()  # defaults to 1 2 3, or to the recipe's seeds
    grid: tuple[str, ...] = ()  # flags to vary, like learning-rate=1e-3,3e-4 'hidden-sizes=64 64,256 256'
    flags: str = ""  # flags for every run, like --flags='--total-timesteps 1e5'
    out: Path = Path("runs/sweep")  # output directory for the runs and their logs
    jobs: int = 0  # maximum concurrent runs; 0 is one per core, or no limit on Slurm
    slurm: tuple[str, ...] | None = None  # submit to Slurm, with options like partition=cpu time=120 cpus-per-task=2


class BaseConfig(NamedTuple):
    """A script and environment, or a recipe, before the grid is applied."""

    name: str
    script: Path
    flags: list[str]
    seeds: list[int]


def list_base_configs(args: Args) -> list[BaseConfig]:
    configs = []
    for script, env_id in itertools.product(map(find_script, args.scripts), args.envs or [""]):
        flags = ["--env-id", env_id] if env_id else []
        configs.append(BaseConfig(f"{script.stem}_{env_id}".rstrip("_"), script, flags, [1, 2, 3]))
    for pattern in args.recipes:
        if not (names := fnmatch.filter(RECIPES, pattern)):
            sys.exit(f"error: no recipe matches {pattern}; see {RECIPES_FILE}")
        for name in names:
            recipe = RECIPES[name]
            flags = ["--env-id", recipe["env"], *shlex.split(recipe["flags"])]
            configs.append(BaseConfig(name, find_script(ROOT_DIRECTORY / recipe["script"]), flags, recipe["seeds"]))
    if not configs or (args.envs and not args.scripts):
        sys.exit("error: pass --scripts, optionally with --envs, or pass --recipes")
    return configs


def validate_flags(args: Args, common_flags: Flags, varied_names: set[str], supported_names: set[str]) -> None:
    provided_names = varied_names | common_flags.keys()
    if provided_names & {"seed", "run-dir", "resume"}:
        sys.exit("error: the sweep sets --seed, --run-dir and --resume itself; use --seeds and --out")
    if "env-id" in provided_names and (args.envs or args.recipes):
        sys.exit("error: --envs or --recipes already sets env-id")
    if duplicates := varied_names & common_flags.keys():
        sys.exit(f"error: {min(duplicates)} is both varied and in --flags")
    if unknown := provided_names - supported_names:
        sys.exit(f"error: none of the scripts has the flag --{min(unknown)}")


def plan_jobs(args: Args) -> list[Job]:
    """Each script receives only the flags that it defines, so a copy with a new flag can run with its parent."""
    configs = list_base_configs(args)
    flags_by_script = {config.script: read_flag_types(config.script) for config in configs}
    common_flags = parse_flags(args.flags)
    grid = parse_grid(args.grid)
    validate_flags(args, common_flags, set(map(normalize_flag_name, grid)), set().union(*flags_by_script.values()))
    jobs: dict[Path, Job] = {}
    for name, script, base_flags, seeds in configs:
        supported = flags_by_script[script]
        common_tokens = [token for flag, tokens in common_flags.items() if flag in supported for token in tokens]
        axes = [[(flag, value) for value in grid[flag]] for flag in grid if normalize_flag_name(flag) in supported]
        for point in itertools.product(*axes):
            flags = [*base_flags, *common_tokens, *(token for item in point for token in format_flag(*item))]
            label = re.sub(r"[^\w.=-]", "_", "_".join([name, *map("=".join, point)]))[:120]
            digest = hashlib.sha256(repr(flags).encode()).hexdigest()[:6]  # different flags get different directories
            for seed in args.seeds or seeds:
                run_directory = args.out.resolve() / f"{label}_{digest}" / f"seed{seed}"
                job = jobs.setdefault(run_directory, Job(script, [*flags, "--seed", str(seed)], run_directory))
                if job.script != script:
                    sys.exit(f"error: {job.script} and {script} have the same file name; rename one")
    return list(jobs.values())


def main(args: Args) -> None:
    jobs = plan_jobs(args)
    print(f"{len(jobs)} runs, of which {sum(job.is_finished for job in jobs)} have finished", flush=True)
    try:
        with make_runner(args.out, args.jobs, args.slurm) as runner:
            runner.start_jobs(jobs)
            runner.wait_for_jobs(jobs)
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to resume.")
    for job in jobs:
        print(job.format_result())
    if failed_count := sum(not job.is_finished for job in jobs):
        sys.exit(f"error: {failed_count} of {len(jobs)} runs failed")


if __name__ == "__main__":
    main(run_tool(Args))

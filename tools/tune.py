"""Searches a script's flags with Optuna, then evaluates the best parameters on held-out seeds.

python tools/tune.py dqn --search learning-rate=1e-4..1e-2:log gamma=0.9..0.999 --flags='--env-id Acrobot-v1'

Repeating the command resumes the search and retries failed trials.
"""

import math
import re
import shlex
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from filelock import FileLock, Timeout

if not __package__:  # executed as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from . import sweep
from .flags import parse_grid
from .jobs import Job, Runner, make_runner
from .runs import find_script, read_flag_types, read_json, read_scalars, require_packages, run_tool

POLL_SECONDS = 2.0
FULL_PROGRESS = 1000  # Optuna's step is the progress in thousandths of --total-timesteps
STARTUP_TRIAL_COUNT = 5  # completed trials before pruning starts; failed trials before a search with no result aborts


@dataclass
class Args:
    """Searches a script's flags, and evaluates the best parameters on held-out seeds. Repeat it to resume."""

    script: tyro.conf.Positional[str]  # the name of one of plainrl's scripts, or a path
    search: tuple[str, ...]  # a range, as gamma=0.9..0.999 or learning-rate=1e-4..1e-2:log, or a list, as tau=0.01,0.1
    flags: str = ""  # flags for every run, like --flags='--env-id Acrobot-v1'
    trials: int = 30  # number of parameter sets to evaluate
    seeds: tuple[int, ...] = (101,)  # a trial's value is the mean evaluation return over these seeds
    final_seeds: tuple[int, ...] = (1, 2, 3)  # held-out seeds for the best parameters and for the defaults
    prune: bool = True  # stop a trial whose latest evaluation is below the median, after a third of its steps
    out: Path = Path("runs/tune")  # output directory for the study and its runs
    jobs: int = 0  # maximum concurrent runs; 0 is one per core, or 8 on Slurm
    slurm: tuple[str, ...] | None = None  # submit to Slurm, with options like partition=cpu time=120


def parse_search_space(args: Args) -> dict[str, Any]:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    flag_types = read_flag_types(find_script(args.script))
    space: dict[str, Any] = {}
    for name, values in parse_grid(args.search).items():
        if len(values) > 1 or not (match := re.fullmatch(r"([^{]+)\.\.(.+?)(:log)?", values[0])):
            space[name] = CategoricalDistribution(values)
            continue
        try:
            low = float(match[1])
            high = float(match[2])
            is_log = bool(match[3])
            if not -math.inf < low < high < math.inf:
                raise ValueError("the bounds must be finite, with low < high")
            if flag_types.get(name) != "int":
                space[name] = FloatDistribution(low, high, log=is_log)
            elif low.is_integer() and high.is_integer():
                space[name] = IntDistribution(int(low), int(high), log=is_log)
            else:
                raise ValueError(f"--{name} takes integers")
        except ValueError as error:
            sys.exit(f"error: {name}={values[0]} is not a range like 0.9..0.99 or 1e-4..1e-2:log; {error}")
    return space


def plan_trial_jobs(args: Args, params: dict[str, Any], seeds: tuple[int, ...], subdirectory: str) -> list[Job]:
    grid = tuple(f"{name}={f'{value:.4g}' if isinstance(value, float) else value}" for name, value in params.items())
    sweep_args = sweep.Args((args.script,), seeds=seeds, grid=grid, flags=args.flags, out=args.out / subdirectory)
    return sweep.plan_jobs(sweep_args)


def open_study(args: Args) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    path = str(args.out / "study.log")
    Path(f"{path}.lock").unlink(missing_ok=True)  # stale after SIGKILL; tune.lock excludes other processes
    storage = JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path)))
    study = optuna.create_study(storage=storage, study_name="tune", direction="maximize", load_if_exists=True)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))  # a resumed search must not repeat its samples
    study_config = [Path(args.script).stem, sorted(args.search), args.flags, sorted(args.seeds)]
    if study.user_attrs.get("question", study_config) != study_config:  # existing studies store it under this key
        sys.exit(f"error: {args.out} has a study with another script, space, flags or seeds; choose another --out")
    study.set_user_attr("question", study_config)
    return study


def enqueue_retries(study: Any) -> None:
    """Enqueues each failed or interrupted trial once. Equal parameters have the same directory, so its runs resume."""
    from optuna.trial import TrialState

    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
    trials = study.trials
    params = [trial.system_attrs.get("fixed_params", trial.params) for trial in trials]  # a queued trial has no params
    for index, trial in enumerate(trials):
        if trial.state == TrialState.FAIL and params[index] not in params[index + 1 :]:
            study.enqueue_trial(params[index])


def count_trials(study: Any, *state_names: str) -> int:
    return sum(trial.state.name in state_names for trial in study.get_trials(deepcopy=False))


def read_returns_by_progress(jobs: list[Job]) -> dict[int, float]:
    """Returns the mean evaluation return over `jobs`, at each step that all of them have logged."""
    curves = [dict(read_scalars(job.run_directory)["eval/episodic_return"]) for job in jobs]
    steps = sorted(set(curves[0]).intersection(*curves))
    total_steps = read_json(jobs[0].run_directory / "args.json")["total_timesteps"] if steps else 1
    return {FULL_PROGRESS * step // total_steps: statistics.mean(curve[step] for curve in curves) for step in steps}


def should_prune(study: Any, return_by_progress: dict[int, float]) -> bool:
    """Compares the latest return with the completed trials' median. Optuna's MedianPruner compares the best so far."""
    from optuna.trial import TrialState

    progress = max(return_by_progress, default=0)
    completed_trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    if len(completed_trials) < STARTUP_TRIAL_COUNT or not FULL_PROGRESS // 3 <= progress < FULL_PROGRESS:
        return False
    reference_returns = []
    for trial in completed_trials:  # evaluation steps differ between trials if the rollout length is searched
        if steps := [step for step in trial.intermediate_values if step <= progress]:
            reference_returns.append(trial.intermediate_values[max(steps)])
    return bool(reference_returns) and return_by_progress[progress] < statistics.median(reference_returns)


def update_trial_state(study: Any, trial: Any, jobs: list[Job], runner: Runner, prune: bool) -> str | None:
    """Reports new evaluations to Optuna. Returns the trial's outcome, or None while it is running."""
    from optuna.trial import TrialState

    has_exited = all(map(runner.has_exited, jobs))
    return_by_progress = read_returns_by_progress(jobs)
    for progress, mean_return in return_by_progress.items():
        if progress > trial.user_attrs.get("reported", -1):
            trial.report(mean_return, progress)
            trial.set_user_attr("reported", progress)
    value = None
    if has_exited and all(job.is_finished for job in jobs):
        state = TrialState.COMPLETE
        value = statistics.mean(job.read_mean_return() for job in jobs)
        outcome = f"{value:.5g}"
    elif has_exited:
        state = TrialState.FAIL
        outcome = next(job.format_result() for job in jobs if not job.is_finished).strip()
    elif prune and should_prune(study, return_by_progress):
        state = TrialState.PRUNED
        outcome = "pruned"
        for job in jobs:
            runner.cancel_job(job)
    else:
        return None
    trial.set_user_attr("outcome", outcome)
    study.tell(trial, value, state)
    return outcome


def run_search(args: Args, study: Any, space: dict[str, Any], runner: Runner) -> None:
    """A failed trial counts toward args.trials in this invocation only, which bounds the number of attempts."""
    enqueue_retries(study)
    earlier_failed_count = count_trials(study, "FAIL")
    max_concurrent_jobs = runner.max_concurrent_jobs or 8
    jobs_by_trial: dict[Any, list[Job]] = {}
    while True:
        evaluated_count = count_trials(study, "COMPLETE", "PRUNED")
        failed_count = count_trials(study, "FAIL") - earlier_failed_count
        if not evaluated_count and failed_count >= min(args.trials, STARTUP_TRIAL_COUNT):
            sys.exit(
                f"error: the first {failed_count} trials all failed. Repeat the command to retry them, "
                "or correct --flags or --search and choose another --out"
            )
        remaining_count = args.trials - evaluated_count - failed_count - len(jobs_by_trial)
        if remaining_count > 0 and len(jobs_by_trial) * len(args.seeds) < max_concurrent_jobs:
            trial = study.ask(space)
            jobs_by_trial[trial] = plan_trial_jobs(args, trial.params, args.seeds, "trials")
            runner.start_jobs(jobs_by_trial[trial])
            continue
        if not jobs_by_trial:
            break
        time.sleep(POLL_SECONDS)
        for trial, jobs in list(jobs_by_trial.items()):
            if outcome := update_trial_state(study, trial, jobs, runner, args.prune):
                print(f"{jobs[0].run_directory.parent.name}: {outcome}", flush=True)
                del jobs_by_trial[trial]
    if failed_count:
        print(f"{failed_count} of {args.trials} trials failed. Repeat the command to retry them.")
    print(f"The best of {evaluated_count} trials scored {study.best_value:.5g}", flush=True)


def evaluate_best_params(args: Args, params: dict[str, Any], runner: Runner) -> None:
    """Selection biases the best trial's value upward, so this trains again on held-out seeds."""
    best_jobs = plan_trial_jobs(args, params, args.final_seeds, "final")
    default_jobs = plan_trial_jobs(args, {}, args.final_seeds, "final")
    runner.start_jobs(best_jobs + default_jobs)
    runner.wait_for_jobs(best_jobs + default_jobs)
    for label, jobs in [("Best parameters", best_jobs), ("Defaults", default_jobs)]:
        returns = [job.read_mean_return() for job in jobs if job.is_finished]
        summary = f"{statistics.mean(returns):.5g}" if len(returns) == len(jobs) else "incomplete"
        print(f"{label} on held-out seeds: {summary}", *(job.format_result() for job in jobs), sep="\n")
    print(shlex.join([sys.executable, str(best_jobs[0].script), *best_jobs[0].flags[:-2]]))  # omits --seed N


def main(args: Args) -> None:
    require_packages("optuna", "optuna")
    if args.trials < 1 or not (args.search and args.seeds and args.final_seeds):
        sys.exit("error: --trials must be at least 1, and --search, --seeds and --final-seeds must not be empty")
    if shared_seeds := set(args.seeds) & set(args.final_seeds):
        sys.exit(f"error: --final-seeds must be held out, but {min(shared_seeds)} is also in --seeds")
    space = parse_search_space(args)
    plan_trial_jobs(args, dict.fromkeys(space, 0), args.seeds, "trials")  # validates flags before anything is written
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(args.out / "tune.lock", timeout=0), make_runner(args.out, args.jobs, args.slurm) as runner:
            study = open_study(args)
            for trial in study.trials:  # rejects a study whose script or environment module has changed
                runner.snapshot_sources(plan_trial_jobs(args, trial.params, args.seeds, "trials"))
            run_search(args, study, space, runner)
            evaluate_best_params(args, study.best_params, runner)
    except Timeout as error:
        sys.exit(
            f"error: another search holds the lock {error.lock_file}. "
            "Stop it, choose another --out, or delete the file if that process is dead"
        )
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to resume.")


if __name__ == "__main__":
    main(run_tool(Args))

"""tune.py, with fake runs whose return is a known function of the flags, and with a real script."""

import itertools
import os
import shlex
import shutil
import threading
from pathlib import Path

import pytest
import warm
from harness import (
    ROOT,
    SCRIPTS,
    format_flags,
    make_settings,
    read_result,
    run_cli,
    run_python,
    wait_until,
)
from torch.utils.tensorboard import SummaryWriter

from tools import jobs, tune

optuna = pytest.importorskip("optuna")


@pytest.fixture
def started_runs(monkeypatch):
    """Replaces Job.run with a fake whose return is −(learning_rate − 0.3)². Returns the started run directories."""
    directories = []

    def run_fake_job(job, threads):
        flags = dict(itertools.batched(job.flags, 2, strict=True))  # not parse_args: tyro is not thread-safe
        mean_return = -((float(flags.get("--learning-rate", 0.1)) - 0.3) ** 2)
        job.run_directory.mkdir(parents=True, exist_ok=True)
        if job.run_directory not in directories:
            (job.run_directory / "args.json").write_text('{"total_timesteps": 100}')
        with SummaryWriter(job.run_directory) as writer:
            writer.add_scalar("eval/episodic_return", mean_return, 50)
        directories.append(job.run_directory)
        if flags.get("--gamma") == "0" or os.environ.get("SIMULATOR_OFFLINE"):
            job.log_path.write_text("error: it diverged")
        elif mean_return < -0.2 and len(directories) > 6 and "trials" in job.run_directory.parts:
            wait_until(lambda: job.is_canceled)  # runs until it is pruned
        else:
            (job.run_directory / "result.json").write_text(f'{{"eval_returns": [{mean_return}]}}')

    monkeypatch.setattr(jobs.Job, "run", run_fake_job)
    monkeypatch.setattr(tune, "POLL_SECONDS", 0.01)
    return directories


def test_search_prunes_finds_optimum_and_evaluates_held_out_seeds(started_runs, capsys):
    args = tune.Args("q_learning", ("learning-rate=0..1",), trials=25, jobs=1)
    tune.main(args)
    stdout = capsys.readouterr().out
    assert stdout.split()[-2] == "--learning-rate"
    assert abs(float(stdout.split()[-1]) - 0.3) < 0.05
    assert ": pruned" in stdout
    final_run_names = [directory.name for directory in started_runs if "final" in directory.parts]
    assert final_run_names == ["seed1", "seed2", "seed3"] * 2
    assert {directory.name for directory in started_runs if "trials" in directory.parts} == {"seed101"}
    run_count = len(started_runs)
    tune.main(args)
    assert len(started_runs) == run_count and capsys.readouterr().out.splitlines()[-1] == stdout.splitlines()[-1]
    with pytest.raises(SystemExit, match="another script, space"):
        tune.main(tune.Args("q_learning", ("learning-rate=0..0.5",)))


def test_search_aborts_only_if_all_trials_fail(started_runs, capsys):
    tune.main(tune.Args("q_learning", ("gamma=0,0.5",), trials=8))
    stdout = capsys.readouterr().out
    assert "it diverged" in stdout and stdout.split()[-2:] == ["--gamma", "0.5"]
    with pytest.raises(SystemExit, match="all failed"):
        tune.main(tune.Args("q_learning", ("learning-rate=0..1",), "--gamma 0", out=Path("other")))


def test_search_retries_failed_trials_and_excludes_them_from_count(started_runs, monkeypatch, capsys):
    args = tune.Args("q_learning", ("learning-rate=0.2..0.4",), trials=1, final_seeds=(1,), jobs=1)
    tune.main(args)
    args.trials = 3
    with monkeypatch.context() as patch:
        patch.setenv("SIMULATOR_OFFLINE", "1")
        tune.main(args)
    stdout = capsys.readouterr().out
    assert "2 of 3 trials failed" in stdout and "best of 3" not in stdout
    failed_runs = started_runs[-2:]
    started_runs.clear()
    tune.main(args)
    assert [directory for directory in started_runs if "trials" in directory.parts] == failed_runs
    assert "best of 3 trials" in capsys.readouterr().out


def test_search_retries_each_interrupted_trial_once(started_runs, capsys):
    args = tune.Args("q_learning", ("learning-rate=0.2..0.4",), trials=2, jobs=1)
    args.out.mkdir(parents=True)
    study = tune.open_study(args)
    params = study.ask(tune.parse_search_space(args)).params  # stays RUNNING, as after SIGKILL
    tune.enqueue_retries(study)  # a second invocation, killed before it starts the retry
    tune.main(args)
    trials = tune.open_study(args).trials
    assert [trial.state.name for trial in trials] == ["FAIL", "COMPLETE", "COMPLETE"]
    assert trials[1].params == params != trials[2].params
    best_value = max(trials[1].value, trials[2].value)
    assert f"best of 2 trials scored {best_value:.5g}" in capsys.readouterr().out


def test_search_rejects_study_whose_script_has_changed(started_runs):
    shutil.copy(SCRIPTS["q_learning"].SCRIPT_PATH, "mine.py")
    args = tune.Args("mine.py", ("learning-rate=0.2..0.4",), trials=1)
    tune.main(args)
    (started_runs[0] / "checkpoint.pt").touch()
    (started_runs[0] / "mine.py").write_text("# an earlier version")
    with pytest.raises(SystemExit, match="mine.py has changed"):
        tune.main(args)


def test_pruning_compares_latest_return_with_median():
    for completed_count, return_by_progress, expected in [
        (5, {200: 150, 400: -500, 600: -500}, True),
        (5, {200: -500, 400: 150}, False),
        (5, {450: 99}, True),  # no completed trial has an evaluation at this step
        (5, {200: -500}, False),
        (5, {1000: -500}, False),
        (4, {400: -500}, False),
    ]:
        study = optuna.create_study(direction="maximize")
        for value in (100, 0, 110, 90, 1000)[:completed_count]:
            curve = dict.fromkeys(range(200, 1001, 200), value)
            study.add_trial(optuna.trial.create_trial(value=value, intermediate_values=curve))
        assert tune.should_prune(study, return_by_progress) == expected, return_by_progress


def test_search_space_resolves_type_aliases():
    for annotation, is_integer in [
        ("int", True),
        ("int | None", True),
        ("Annotated[int, 1, 16384]", True),
        ("Annotated[tuple[int, ...], 1, 16384]", True),
        ("Steps", True),
        ("tuple[Width, ...]", True),
        ("float", False),
        ("Count", False),
    ]:
        aliases = "Steps = Annotated[int, 1, None]\ntype Width = Steps\nCount = Annotated[float, 0, 1]"
        Path("mine.py").write_text(f"class Args:\n    size: {annotation}\n{aliases}")
        space = tune.parse_search_space(tune.Args("mine.py", ("size=1..9",)))
        assert isinstance(space["size"], optuna.distributions.IntDistribution) == is_integer, annotation


def test_runner_deduplicates_running_jobs(monkeypatch):
    started = []
    release_event = threading.Event()
    monkeypatch.setattr(jobs.Job, "run", lambda job, threads: (started.append(job.run_directory), release_event.wait()))
    args = tune.Args("q_learning", ("gamma=0,0.5",))
    first, second = (tune.plan_trial_jobs(args, {"gamma": "0.5"}, (1,), "trials") for _ in range(2))
    with jobs.make_runner(args.out, 2, None) as runner:
        runner.start_jobs(first)
        runner.start_jobs(second)
        release_event.set()
        runner.wait_for_jobs(second)
    assert started == [first[0].run_directory]


def test_search_space_parses_ranges_and_lists():
    search = (
        "learning-rate=1e-4..1e-2:log",
        "batch_size=32..1e3:log",
        "gamma=0..1",
        "ent-coef=0..2",
        "hidden-sizes=8 8,9",
    )
    distributions = optuna.distributions
    assert list(tune.parse_search_space(tune.Args("sac", search[:3])).values()) == [
        distributions.FloatDistribution(1e-4, 1e-2, log=True),
        distributions.IntDistribution(32, 1000, log=True),
        distributions.FloatDistribution(0, 1),
    ]
    assert list(tune.parse_search_space(tune.Args("ppo", search[3:])).values()) == [
        distributions.FloatDistribution(0, 2),
        distributions.CategoricalDistribution(["8 8", "9"]),
    ]


def test_search_rejects_invalid_input_before_writing():
    for options, message in [
        ({"search": ("gamma=1..0",)}, "not a range"),
        ({"search": ("gamma=0..1:log",)}, "not a range"),
        ({"search": ("batch-size=0.5..9",)}, "takes integers"),
        ({"search": ("gama=0..1",)}, "--gama"),
        ({"search": ("seed=1..9",)}, "--seeds"),
        ({"seeds": (3,)}, "must be held out"),
        ({"trials": 0}, "at least 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            tune.main(tune.Args(**{"script": "dqn", "search": ("gamma=0..1",)} | options))
        assert not Path("runs").exists()


def make_search_command(steps, *extra_flags):
    flags = shlex.join(format_flags(make_settings(SCRIPTS["q_learning"], "DelayedReward", total_timesteps=steps)))
    options = ["--search", "learning-rate=0.1..0.9", f"--flags={flags}", "--final-seeds", 1]
    return [ROOT / "tools/tune.py", "q_learning", *options, *extra_flags]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_search_resumes_after_sigterm_and_prints_runnable_command():
    command = make_search_command(15_000, "--trials", 1)
    process = warm.start_program(*command, outputs=("stdout.txt", "stderr.txt"))
    wait_until(lambda: list(Path("runs").rglob("checkpoint.pt")))
    process.terminate()
    process.join()
    assert Path("stderr.txt").read_text() == "Interrupted. Repeat the command to resume.\n"
    stdout, _ = run_python(*command)
    (trial,) = Path("runs/tune/trials").glob("*/seed101")
    assert read_result(trial)["args"]["resume"]
    assert run_cli(SCRIPTS["q_learning"], *shlex.split(stdout.splitlines()[-1])[2:], "--run-dir", "run") is None
    assert read_result()["args"]["learning_rate"] == read_result(trial)["args"]["learning_rate"]


@pytest.mark.slurm
def test_search_runs_on_slurm():
    stdout, _ = run_python(*make_search_command(1000, "--trials", 2, "--slurm", "partition=low", "time=10"))
    assert "Best parameters on held-out seeds: 1\n" in stdout and len(list(Path("runs").rglob("result.json"))) == 4

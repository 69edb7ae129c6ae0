"""play, plot, diff, sweep and sync, through their command lines."""

import csv
import errno
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import warm
from filelock import FileLock
from gymnasium.envs.classic_control import CartPoleEnv
from harness import (
    CHILD_ENV,
    ROOT,
    SCRIPTS,
    assert_close,
    format_flags,
    make_settings,
    parametrize_by_name,
    read_checkpoint,
    read_result,
    read_scalar,
    run_cli,
    run_python,
    run_training,
    start_python,
    wait_until,
)
from PIL import Image

from tools import diff, jobs, play, plot, sweep, sync
from tools.runs import FolderError, load_run

DQN = SCRIPTS["dqn"]
SHORT_RUN_FLAGS = "--total-timesteps 300 --learning-starts 290 --eval-frequency 100 --eval-episodes 1"
HEADLESS_ENV = {name: value for name, value in CHILD_ENV.items() if "DISPLAY" not in name}


@parametrize_by_name("q_learning", "rainbow", "sac", "fast_sac", "td7", "pqn", "recurrent_ppo", "masked_ppo")
def test_play_reproduces_final_evaluation(script, capsys):
    run_training(script, "MixedTermination", eval_episodes=9)
    (score_line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Score"))
    play.main(Path("run"))
    assert capsys.readouterr().out.strip() == score_line


def test_play_and_training_print_significant_digits(capsys):
    run_training(DQN, kwargs={"reward": 0.955, "length": 1})
    play.main(Path("run"))
    assert capsys.readouterr().out.count("Score: 0.955 ± ") == 2


@pytest.mark.filterwarnings("ignore:.*RGB-array rendering")
def test_video_preserves_color_of_integer_and_float_frames():
    color = np.array([255, 200, 30], np.int64)
    run_training(DQN, env_id="CartPole-v1", env_kwargs={})
    for pixel in (color, color.astype(np.uint8), color.astype(float), color / 255):
        frame = np.tile(pixel, (8, 8, 1))
        with mock.patch.object(CartPoleEnv, "render", return_value=frame), mock.patch.dict(os.environ):
            play.main(Path("run"), video=Path("out.gif"))
        with Image.open("out.gif") as video:
            assert video.convert("RGB").getpixel((0, 0)) == (255, 200, 30)


@parametrize_by_name("q_learning", "dqn", "noisy_dqn", "td3", "recurrent_ppo")
def test_play_applies_best_sample_and_env_kwargs(script, capsys):
    run_training(
        script,
        "MixedTermination",
        {"obs": "Discrete(4)"},
        eval_episodes=30,
        end_e=0.5,
        noise_scale=5,
        exploration_noise=1,
    )
    capsys.readouterr()
    for options in ({}, {"best": True}, {"sample": True}, {"sample": True}, {"env_kwargs": '{"length": 1}'}):
        play.main(Path("run"), **options)
    greedy, step, best, sampled, resampled, shorter = capsys.readouterr().out.splitlines()
    assert greedy == best != sampled == resampled and "step 60" in step
    assert float(shorter.split()[1]) <= float(greedy.split()[1]) / 6


def test_load_run_raises_on_space_mismatch_and_corrupt_checkpoint():
    run_training(DQN)
    with pytest.raises(FolderError, match="does not match"):
        load_run("run", obs="Discrete(9)")
    Path("run/checkpoint.pt").write_bytes(b"")
    with pytest.raises(FolderError, match="cannot load the checkpoint"):
        load_run("run")


def test_play_uses_saved_script():
    Path("mine.py").write_text(DQN.SCRIPT_PATH.read_text("utf-8").replace("self.head", "self.renamed"), "utf-8")
    run_python("mine.py", *SHORT_RUN_FLAGS.split(), "--run-dir", "run")
    Path("mine.py").unlink()
    stdout, _ = run_python(ROOT / "tools/play.py", "run")
    assert float(stdout.split()[1]) == read_result()["eval_returns"][0]


@pytest.mark.parametrize(("name", "video"), [("dqn", "out.mp4"), ("td3", "out.gif")])
def test_play_records_video_without_display(name, video):
    pytest.importorskip("pygame" if name == "dqn" else "mujoco")
    imageio = pytest.importorskip("imageio.v2")
    if video.endswith("mp4"):
        pytest.importorskip("imageio_ffmpeg")
    if name == "td3" and not pytest.importorskip("ctypes.util").find_library("EGL"):
        pytest.skip("MuJoCo needs libEGL to render without a display")
    assert run_cli(SCRIPTS[name], *SHORT_RUN_FLAGS.split(), "--run-dir", "run") is None
    options = {"env": HEADLESS_ENV} if "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ else {}
    run_python(ROOT / "tools/play.py", "run", "--video", video, "--seconds", 0.2, "--width", 100, **options)
    first, *_, last = imageio.mimread(video)
    assert first.shape[1] == 100 and first.std() > 0 and not np.array_equal(first, last)


def test_play_imports_sibling_module_and_reports_unfinished_step():
    Path("code").mkdir()
    Path("code/sibling.py").write_text("import envs")
    run_python(
        shutil.copy(DQN.SCRIPT_PATH, "code"),
        *format_flags(make_settings(DQN, env_id="sibling:Probe-v0", run_dir="run")),
    )
    Path("run/result.json").unlink()
    original_path = sys.path.copy()
    load_run("run", best=True)
    assert sys.path == original_path
    assert run_python(ROOT / "tools/play.py", "run")[0].count("step 60") == 1


def test_video_frame_rate_matches_env_step_rate():
    script = SCRIPTS["ppo"]
    for package, env_id, expected in [
        ("gymnasium", "CartPole-v1", 50),
        ("mujoco", "HalfCheetah-v4", 20),
        ("ale_py", "ALE/Pong-v5", 15),
    ]:
        pytest.importorskip(package)
        assert play.get_step_rate(script.make_env(script.Args(env_id=env_id))) == expected


def test_play_renders_in_window(monkeypatch):
    pytest.importorskip("pygame")
    assert run_cli(DQN, *SHORT_RUN_FLAGS.split(), "--run-dir", "run") is None
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    stdout, _ = run_python(ROOT / "tools/play.py", "run", "--watch")
    assert "over 1 episodes" in stdout


def test_tools_reject_invalid_input():
    for call, message in [
        (lambda: play.main(Path("nowhere")), "not a run directory"),
        (lambda: play.main(Path("run"), video=Path("out.avi")), ".gif or .mp4"),
        (lambda: play.main(Path("run"), env_kwargs="[1]"), "takes an object"),
        (lambda: plot.main((Path("nowhere"),)), "no run in nowhere"),
        (lambda: diff.main(("nothing",)), "no script nothing"),
        (lambda: diff.main(("q_learning",)), "no parent"),
        (lambda: sweep.main(sweep.Args()), "--scripts"),
        (lambda: sweep.main(sweep.Args(recipes=("nothing",))), "no recipe"),
        (lambda: sweep.main(sweep.Args(("dqn",), grid=("gamma",))), "name=value"),
        (lambda: sweep.main(sweep.Args(("dqn",), flags="--seed 3")), "--seeds"),
        (lambda: sweep.main(sweep.Args(("dqn",), ("A", "B"), grid=("env_id=C",))), "already sets env-id"),
        (lambda: sweep.main(sweep.Args(recipes=("dqn-cartpole",), flags="--env-id=C")), "already sets env-id"),
        (lambda: sweep.main(sweep.Args(("dqn",), grid=("gamma=0.5,0.9", "gamma=0.1"))), "gamma is varied twice"),
        (lambda: sweep.main(sweep.Args(("dqn",), grid=("anneal-lr=true",), flags="--no-anneal-lr")), "both varied"),
        (lambda: sweep.main(sweep.Args(("dqn",), flags="--env-kwargs '{")), "no closing quotation"),
        (lambda: sweep.main(sweep.Args(("dqn",), flags="gamma 1")), "expected a flag"),
        (lambda: sweep.main(sweep.Args(("dqn",), grid=('env-kwargs={"a":1,{"a":2}',))), "unbalanced brackets"),
        (lambda: sweep.main(sweep.Args(("dqn", "ppo"), grid=("gama=1",))), "has the flag --gama"),
        (lambda: sync.main(Path("nothing.py")), "not a committed script"),
    ]:
        with pytest.raises((SystemExit, FolderError), match=message):
            call()


def test_plot_groups_runs_that_differ_only_in_seed(capsys):
    pytest.importorskip("matplotlib")
    for seed, reward in [(1, 1), (2, 1), (1, 2)]:
        run_training(DQN, kwargs={"reward": reward}, seed=seed, eval_frequency=20, run_dir=f"runs/{reward}/{seed}")
    Path("runs/1/2/result.json").unlink()
    for x in ("steps", "time"):
        plot.main((Path("runs"), Path("runs/1/1")), Path(f"{x}.png"), x)
        assert np.asarray(Image.open(f"{x}.png")).std() > 0
    stdout = capsys.readouterr().out
    assert "'reward': 1} | 1 of 2 | 5 |" in stdout and "'reward': 2} | 1 of 1 | 10 |" in stdout


def test_iqm_and_bootstrap_interval_match_reference_values():
    assert_close(plot.compute_iqm(np.array([[1000.0], [1], [2], [3], [4], [5], [6], [-9]])), [3.5])
    interval = plot.compute_bootstrap_interval(np.array([0.0, 1, 2]))
    assert_close(interval, [0, 2])  # each extreme has probability 1/27 > 2.5%
    low, high = plot.compute_bootstrap_interval(np.array([500, 500, 500, 500, 107.0]))
    assert 107 <= low < high == 500  # a t interval would exceed the maximum return
    low, high = plot.compute_bootstrap_interval(np.random.default_rng(0).normal(size=400))
    assert_close(high - low, 2 * 1.96 * 1.093 / 20, 0.03)  # 1.093 = SE(IQM) / SE(mean) if normal


def test_plot_skips_duplicate_seeds(capsys):
    pytest.importorskip("matplotlib")
    for name in "abc":
        run_training(DQN, run_dir=f"runs/{name}")
    Path("runs/a/result.json").unlink()
    plot.main((Path("runs"),))
    stdout = capsys.readouterr().out
    assert "| dqn | 1 of 1 | 5 | 5 |" in stdout and stdout.count("duplicates seed 1") == 2


def test_plot_csv_is_tidy_and_escapes_formulas():
    pytest.importorskip("matplotlib")
    for seed in (1, 2):
        run = run_training(DQN, kwargs={"reward": -seed}, seed=seed, eval_frequency=30, run_dir=f"runs/{seed}")
        (run / "dqn.py").rename(run / "=1+1.py")
    plot.main((Path("runs"),), csv=Path("new/all.csv"))
    header, *rows = csv.reader(Path("new/all.csv").read_text("utf-8").splitlines())
    assert header == ["environment", "method", "seed", "metric", "step", "value"]
    assert all(row[0] == "envs:Probe-v0" and row[1].startswith("'=1+1 ") for row in rows)
    points = [["eval/episodic_return", "30", "-10"], ["eval/episodic_return", "60", "-10"], ["score", "60", "-10.0"]]
    assert len(rows) == 6 and [row[3:] for row in rows if row[2] == "2"] == points


def test_plot_uses_distinct_styles_and_nonoverlapping_legends():
    pytest.importorskip("matplotlib")
    curves = [plot.Curve(np.arange(5), np.arange(5.0))]
    lines = {f"dqn learning_rate=0.00{i} hidden_sizes=[64, 64]": curves for i in range(12)}
    figure = plot.draw_figure(dict.fromkeys("ABCD", lines), "steps", "score")
    plot.save_figure(figure, Path("grid.png"))
    for axes in figure.axes:
        assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 12
        legend = axes.get_legend().get_window_extent()
        assert not any(legend.overlaps(panel.get_window_extent()) for panel in figure.axes)


def test_diff_reads_bom_and_writes_cp1252():
    Path("mine.py").write_text(SCRIPTS["double_dqn"].SOURCE.decode(), "utf-8-sig")
    stdout, _ = run_python(
        ROOT / "tools/diff.py", "mine.py", env=CHILD_ENV | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252"
    )
    assert stdout.startswith("--- dqn.py\n+++ mine.py\n@@ ") and "next_action" in stdout


def test_sync_updates_only_duplicates():
    template = "def f():\n    return {}\n\n\nclass A:\n    def g(self):\n        return {}\n"
    for name, value in [("a", 1), ("duplicate", 1), ("other", 2)]:
        Path(f"{name}.py").write_text(template.format(value, 0))
    for command in ("init", "add .", "-c user.name=test -c user.email=test commit -m start"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("a.py").write_text(template.format("(\n        7)", 8))
    run_python(ROOT / "tools/sync.py", "a.py", "A")
    assert Path("duplicate.py").read_text() == template.format(1, 8)
    Path("duplicate.py").write_text(template.format(5, 8))
    with pytest.raises(SystemExit, match="conflicting edits"):
        sync.main(Path("a.py"))
    Path("duplicate.py").write_text(template.format(1, 8))
    sync.main(Path("a.py"))
    assert (Path("duplicate.py").read_text(), Path("other.py").read_text()) == (
        Path("a.py").read_text(),
        template.format(2, 8),
    )


def test_sweep_grid_preserves_commas_in_json():
    values = ['{"a":1,"b":[2,3]}', '{"a":"}, \\""}']
    planned_jobs = sweep.plan_jobs(sweep.Args(("dqn",), seeds=(1,), grid=(f"env-kwargs={','.join(values)}",)))
    assert [job.flags[:2] for job in planned_jobs] == [["--env-kwargs", value] for value in values]


def test_sweep_passes_flag_only_to_scripts_that_define_it():
    source = DQN.SOURCE.decode().replace("\n    gamma: ", "\n    my_size: int = 1\n    gamma: ", 1)
    Path("mine.py").write_text(source, "utf-8")
    for options, variant_count in [({"grid": ("my-size=1,2,3",)}, 3), ({"flags": "--my_size 2 --gamma 0.5"}, 1)]:
        planned_jobs = sweep.plan_jobs(sweep.Args(("dqn", "mine.py"), seeds=(1, 2), **options))
        assert [job.script.stem for job in planned_jobs] == ["dqn"] * 2 + ["mine"] * 2 * variant_count
        assert all(("size" in job.flags[0]) == (job.script.stem == "mine") for job in planned_jobs)
    assert planned_jobs[0].flags == ["--gamma", "0.5", "--seed", "1"]


def test_job_checkpoint_requeues_after_process_exit():
    pytest.importorskip("submitit")
    job = jobs.Job(DQN.SCRIPT_PATH, ["--seed", "1"], Path("run"))
    job.process = subprocess.Popen([sys.executable, "-c", ""])
    job.process.wait()
    requeued = job.checkpoint().function
    assert (requeued.flags, requeued.is_canceled, requeued.process) == (job.flags, False, None)


def test_job_stop_does_not_terminate_on_windows():
    job = jobs.Job(DQN.SCRIPT_PATH, [], Path("run"), process=mock.Mock())
    with mock.patch.object(sys, "platform", "win32"):
        job.stop()
    assert job.is_canceled and not job.process.terminate.called


def test_sweep_reports_failures_and_skips_finished_runs():
    shutil.copy(DQN.SCRIPT_PATH, "mine.py")
    command = [ROOT / "tools/sweep.py", "--scripts", "mine.py", "--envs", "CartPole-v1", "No;Such-v0", "--seeds", 1]
    command += ["--grid", "hidden-sizes=8 8", f"--flags={SHORT_RUN_FLAGS}"]
    for finished_count in (0, 1):
        stdout, stderr = warm.run_program(*command, status=1)
        assert "1 of 2 runs failed" in stderr and "cannot make No;Such-v0" in stdout
        assert f"of which {finished_count} have finished" in stdout
    (run_directory,) = (path.parent for path in Path("runs").rglob("result.json"))
    assert read_result(run_directory)["args"]["hidden_sizes"] == [8, 8]
    assert run_directory.with_suffix(".log").read_text().count("Score") == 1
    Path("mine.py").write_bytes(DQN.SOURCE + b"# edited")
    assert "has changed" in warm.run_program(*command, status=1)[1]


def test_sweep_runs_snapshot_on_one_thread_with_sibling_modules():
    Path("code").mkdir()
    Path("code/edits_script.py").write_text(
        "import envs, pathlib, torch\nprint('threads', torch.get_num_threads())\n"
        "pathlib.Path('code/mine.py').write_text('edited')"
    )
    shutil.copy(DQN.SCRIPT_PATH, "code/mine.py")
    flags = shlex.join(format_flags(make_settings(DQN, env_id="edits_script:Probe-v0")))
    run_python(ROOT / "tools/sweep.py", "--scripts", "code/mine.py", "--seeds", 1, 2, "--jobs", 1, f"--flags={flags}")
    runs = [path.parent for path in Path("runs").rglob("result.json")]
    assert [(run / "mine.py").read_bytes() for run in runs] == [DQN.SOURCE] * 2
    assert all("threads 1" in run.with_suffix(".log").read_text() for run in runs)


STUB_SCRIPT = """
import json, pathlib, shutil, sys

class Args:
    env_id: str
    wrappers: dict

run_directory = pathlib.Path(sys.argv[-1])
run_directory.mkdir()
shutil.copy(__file__, run_directory)
(run_directory / "checkpoint.pt").touch()
(run_directory / "result.json").write_text(json.dumps({"eval_returns": [0.955]}))
"""


def make_stub_sweep(flags="", **overrides):
    Path("stub.py").write_text(STUB_SCRIPT)
    return sweep.Args(("stub.py",), flags=flags, **{"seeds": (1,)} | overrides)


def test_sweep_and_plot_print_significant_digits(capsys):
    sweep.main(make_stub_sweep())
    assert " 0.955 " in capsys.readouterr().out
    curve = plot.Curve(np.zeros(1), np.zeros(1), final_return=0.955)
    assert plot.format_table({"Env-v0": {"stub": [curve]}}).endswith("| 0.955 | 0.955 |")


def test_sweep_directory_name_is_stable():
    (job,) = sweep.plan_jobs(sweep.Args(("dqn",), ("CartPole-v1",), seeds=(1,), grid=("gamma=0.9",)))
    assert job.run_directory.parts[-2:] == ("dqn_CartPole-v1_gamma=0.9_d7f68d", "seed1")


def test_sweep_rejects_edited_module(monkeypatch, tmp_path_factory):
    for flags, edited_path in [
        ("--env-id task:Task-v0", "task.py"),
        ("--env_id=package:Task-v0", "package/task.py"),
        ("--env-id package.task:Task-v0", "package/task.py"),
        ("--env-id namespace.task:Task-v0", "namespace/task.py"),
        ("""--wrappers '{"task:Wrapper": {}}'""", "task.py"),
        ("""--wrappers '{"package.task.Wrapper": {}}'""", "package/task.py"),
    ]:
        monkeypatch.chdir(tmp_path_factory.mktemp("sweep"))
        for path in map(Path, ["task.py", "package/__init__.py", "package/task.py", "namespace/task.py"]):
            path.parent.mkdir(exist_ok=True)
            path.write_text("raise ImportError('the sweep must not import this')")
        args = make_stub_sweep(flags)
        sweep.main(args)
        Path("package/unrelated.py").touch()
        sweep.main(args)
        Path(edited_path).write_text("reward = 2")
        with pytest.raises(SystemExit, match=f"{edited_path} has changed"):
            sweep.main(args)
        sweep.plan_jobs(args)[0].digests_path.unlink()  # as in a directory from an earlier release
        sweep.main(args)


def test_job_does_not_start_after_module_is_edited_during_sweep():
    Path("task.py").touch()
    args = make_stub_sweep("--env-id task:Task-v0")
    (job,) = sweep.plan_jobs(args)
    with jobs.make_runner(args.out, 1, None) as runner:
        runner.snapshot_sources([job])
    Path("task.py").write_text("reward = 2")
    assert job.run(threads=1) == 1 and "task.py has changed" in job.format_result()


@pytest.mark.parametrize("lock_name", ["seed1.lock", "seed1/run.lock"])
def test_sweep_times_out_on_live_run_and_leaves_it_intact(lock_name, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "LOCK_TIMEOUT_SECONDS", 0.1)
    args = make_stub_sweep()
    (job,) = sweep.plan_jobs(args)
    job.run_directory.mkdir(parents=True)
    (job.run_directory / "args.json").touch()
    lock_path = job.run_directory.parent / lock_name
    with FileLock(lock_path), pytest.raises(SystemExit, match="1 of 1 runs failed"):
        sweep.main(args)
    assert str(lock_path) in capsys.readouterr().out
    assert (job.run_directory / "args.json").exists() and not job.is_finished
    sweep.main(args)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_sweep_times_out_on_stale_lock_without_flock(monkeypatch, capsys):
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "flock")))
    monkeypatch.setattr(jobs, "LOCK_TIMEOUT_SECONDS", 0.1)
    args = make_stub_sweep()
    lock_path = sweep.plan_jobs(args)[0].run_directory.with_suffix(".lock")
    lock_path.parent.mkdir(parents=True)
    lock_path.write_text("12345\nother-host\n")
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        sweep.main(args)
    assert str(lock_path) in capsys.readouterr().out
    lock_path.unlink()
    sweep.main(args)


def make_long_sweep_command(script, steps, *extra_flags, **overrides):
    config = make_settings(script, total_timesteps=steps, checkpoint_frequency=500, **overrides)
    flags = shlex.join(format_flags(config))
    return [ROOT / "tools/sweep.py", "--scripts", script.SCRIPT_PATH, f"--flags={flags}", *extra_flags]


def find_started_runs():
    return [path.parent for path in Path("runs").rglob("checkpoint.pt") if read_checkpoint(path.parent)["step"]]


def assert_resumed(run_directory, steps):
    assert read_result(run_directory)["step"] == steps and read_result(run_directory)["args"]["resume"]
    assert "Saved at step" in run_directory.with_suffix(".log").read_text()
    assert len(read_scalar("charts/episodic_return", run_directory)) >= steps // 5 - 2


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sweep_resumes_after_sigterm():
    command = make_long_sweep_command(DQN, 3000, "--seeds", 1, train_frequency=10)
    process = warm.start_program(*command, outputs=("stdout.txt", "stderr.txt"))
    wait_until(find_started_runs)
    process.terminate()
    process.join()
    assert "Traceback" not in Path("stderr.txt").read_text()
    run_python(*command)
    assert_resumed(*find_started_runs(), 3000)


@pytest.mark.slurm
@parametrize_by_name("dqn")
@pytest.mark.parametrize("cause", ["preemption", "warning signal"])
def test_slurm_array_resumes_after_interruption(script, cause):
    process = start_python(
        *make_long_sweep_command(script, 20_000, "--seeds", 1, 2, "--slurm", "partition=low", "time=10")
    )
    wait_until(lambda: len(find_started_runs()) == 2)
    preempting_command = ["srun", "--partition=high", "--cpus-per-task=2", "true"]
    subprocess.run(
        preempting_command if cause == "preemption" else ["scancel", "--me", "--signal=USR2"], check=True, timeout=120
    )
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stdout + stderr
    for run_directory in find_started_runs():
        assert_resumed(run_directory, 20_000)

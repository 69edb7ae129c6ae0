"""Every script as a program and as a Python module."""

import ast
import re
import shutil
import signal
import sys
import threading
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from harness import (
    CHILD_ENV,
    LEARNING,
    ROOT,
    SCRIPTS,
    assert_close,
    build_agent,
    has_field,
    is_deterministic,
    is_state_equal,
    load_training_state,
    make_flags,
    make_settings,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    read_result,
    read_scalar,
    run_cli,
    run_python,
    run_training,
)

from tools.runs import load_run


@parametrize_scripts()
def test_script_runs_alone_in_a_directory(script):
    shutil.copy(script.SCRIPT_PATH, "mine.py")
    stdout, stderr = run_python("mine.py", *make_flags(script, eval_frequency=30, run_dir=None))
    (directory,) = Path("runs").iterdir()
    assert stderr == ""
    assert "Observations: Discrete(4)" in stdout and str(directory) in stdout and "step 30: evaluation 5\n" in stdout
    assert stdout.splitlines()[-1] == "Score: 5 ± 0 over 2 episodes"
    assert {path.name for path in Path().iterdir()} == {"mine.py", "runs"}
    files = {path.name.split(".out.")[0] for path in directory.iterdir()}
    assert files == {"args.json", "best.pt", "checkpoint.pt", "events", "mine.py", "result.json", "run.lock"}
    assert (directory / "mine.py").read_bytes() == script.SOURCE
    result = read_result(directory)
    assert result.keys() >= {"wall_seconds", "args", "versions"}
    assert (result["step"], result["eval_returns"]) == (60, [5, 5])
    assert read_scalar("eval/episodic_return", directory) == [(30, 5), (60, 5)]
    expected = {"charts/episodic_return": 5, "charts/episodic_length": 5, "info/cost": 2.5, "info/is_success": 1}
    for tag, value in expected.items():
        assert [value for _, value in read_scalar(tag, directory)] == [value] * 12
    assert read_scalar("eval/cost", directory) == [(30, 2.5), (60, 2.5)]
    assert read_scalar("eval/is_success", directory) == [(30, 1), (60, 1)]
    assert read_scalar("charts/SPS", directory)[-1][1] > 0 and read_scalar("charts/wall_seconds", directory)


@parametrize_scripts(is_deterministic)
def test_seed_determines_the_run_with_or_without_evaluations(script):
    state = load_training_state(run_training(script, "DelayedReward", run_dir="first"))
    evaluated = run_training(script, "DelayedReward", run_dir="evaluated", eval_frequency=20)
    assert is_state_equal(state, load_training_state(evaluated))
    other_seed = run_training(script, "DelayedReward", run_dir="other", seed=2)
    assert not is_state_equal(state["agent"], read_checkpoint(other_seed)["agent"])


@parametrize_scripts()
def test_script_learns_a_delayed_reward(script):
    settings = LEARNING
    if has_field(script, "exploration_noise"):  # a poorly trained critic can saturate a deterministic actor's tanh
        settings = LEARNING | {"learning_starts": 600, "total_timesteps": 1400, "learning_rate": 0.002}
    assert read_result(run_training(script, "DelayedReward", **settings))["eval_returns"] == [1] * 20


@parametrize_implementations("build_cnn")
def test_script_learns_from_pixels(script):
    directory = run_training(script, "DelayedReward", {"image": [8, 8, 1]}, **LEARNING)
    assert read_result(directory)["eval_returns"] == [1] * 20


@pytest.mark.parametrize("actions", ["MultiDiscrete([2, 3])", "MultiBinary(2)", "Box(2, 6, (2,))"])
def test_ppo_learns_with_every_distribution(actions):
    settings = LEARNING | {"total_timesteps": 3000}
    directory = run_training(SCRIPTS["ppo"], "DelayedReward", {"actions": actions}, **settings)
    assert read_result(directory)["eval_returns"] == [1] * 20


def test_scripts_import_only_the_stack():
    for script in SCRIPTS.values():
        imports = [node for node in ast.walk(ast.parse(script.SOURCE)) if isinstance(node, ast.Import | ast.ImportFrom)]
        packages = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
        assert packages - sys.stdlib_module_names == {"filelock", "gymnasium", "numpy", "torch", "tqdm", "tyro"}


def test_help_describes_every_flag(capsys):
    for script in SCRIPTS.values():
        assert run_cli(script, "--help") == 0
        help_text = re.sub(r"[\s│]", "", capsys.readouterr().out)
        for field in fields(script.Args):
            comment = re.search(rf"^    {field.name}: .*?  # (.+)", script.SOURCE.decode(), re.M)[1]
            assert f"--{field.name.replace('_', '-')}" in help_text and comment.replace(" ", "") in help_text


def test_help_is_printed_to_a_cp1252_pipe():
    environment = CHILD_ENV | {"PYTHONIOENCODING": "cp1252"}
    assert "discount factor" in run_python(ROOT / "ppo.py", "--help", env=environment, encoding="cp1252")[0]


def test_headline_command_prints_no_warning_and_writes_only_its_run():
    flags = ["--total-timesteps", 50, "--learning-starts", 40, "--eval-episodes", 1]
    stdout, stderr = run_python(ROOT / "td3.py", "--env-id", "HalfCheetah-v4", *flags)
    assert stderr == "" and "settotalmass" not in stdout
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert read_result(*Path("runs").iterdir())["versions"]["mujoco"] == pytest.importorskip("mujoco").__version__


def test_cheetah_has_its_published_mass():
    for version in ("v4", "v5"):
        env = SCRIPTS["td3"].make_env(SCRIPTS["td3"].Args(env_id=f"HalfCheetah-{version}"))
        assert env.unwrapped.model.body_mass.sum() == pytest.approx(14)
    paths = [ROOT / "requirements.txt", ROOT / "pyproject.toml", *ROOT.glob("*.py")]
    assert all("mujoco<4.3" in source for path in paths if "[mujoco]" in (source := path.read_text("utf-8")))


def test_small_return_is_printed_with_its_significant_digits(capsys):
    run_training(SCRIPTS["q_learning"], kwargs={"reward": 0.191})
    assert "Score: 0.955 " in capsys.readouterr().out


@parametrize_implementations("Run.log_losses", "Run.write_metrics")
def test_losses_are_logged_as_means(script):
    args, env, agent = build_agent(script, run_dir="run", total_timesteps=3)
    with script.Run() as run:
        run.start(args, env, agent, None)
        for step in run.iterate_steps():
            run.log_losses({"loss": torch.tensor([1.0, 2.0, 6.0])[step - 1]})
    assert read_scalar("losses/loss") == [(3, 3)]


def get_global_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    denormal_count = int(torch.full([200_000], 1e-40).mul(1).count_nonzero())  # large enough to use every thread
    return handlers, denormal_count, torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision


@parametrize_implementations("Run.start", "configure_torch_runtime", "resolve_args")
def test_train_returns_the_result_and_restores_global_state(script):
    before = get_global_state()
    python_values = {"run_dir": Path("run"), "total_timesteps": 20.0, "hidden_sizes": [400, 400], "seed": np.int64(3)}
    assert script.train(script.Args(**make_settings(script, **python_values))) == read_result()
    assert (read_result()["step"], read_checkpoint()["args"]["seed"]) == (20, 3)
    assert get_global_state() == before
    random_state = torch.get_rng_state()
    load_run("run")
    assert get_global_state() == before and torch.equal(random_state, torch.get_rng_state())


@parametrize_by_name("dqn", "a3c")
def test_train_runs_in_a_thread(script):
    thread = threading.Thread(target=script.train, args=[script.Args(**make_settings(script, run_dir="run"))])
    thread.start()
    thread.join()
    assert read_result()["step"] == 60


@parametrize_implementations("resolve_args")
def test_train_validates_and_resumes_like_the_command_line(script):
    with pytest.raises(script.RunError, match="--gamma must be float from 0 to 1, got 1.5"):
        script.train(script.Args(gamma=1.5))
    run_training(script, gamma=0.9)
    with pytest.raises(script.RunError, match="--gamma 0.99 differs"):  # although it is the default
        script.train(script.Args(resume="run", gamma=0.99))
    args = script.Args(resume=Path("run"))
    args.total_timesteps = 80
    result = script.train(args)
    assert (result["step"], result["args"]["gamma"]) == (80, 0.9)
    kwargs = {"goal": (3, 4), "prices": {1: 2.0}}
    assert script.resolve_args(script.Args(env_kwargs=kwargs)).env_kwargs == kwargs


@parametrize_implementations("Run.evaluate_agent")
def test_on_evaluation_is_called_in_eval_mode(script):
    calls = []
    args = script.Args(**make_settings(script, eval_frequency=20))
    script.train(args, on_evaluation=lambda agent, env: calls.append((agent.training, env.score)))
    assert calls == [(False, 5)] * 3


@parametrize_implementations("configure_torch_runtime")
def test_large_networks_get_several_threads_and_onednn_on_zen_5(script):
    zen_5 = {"avx512_bf16": True, "avx_vnni": True}
    large = {"hidden_sizes": (400, 400)}
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    actual = []
    for settings, cpu in [
        ({}, zen_5),
        (large, zen_5),
        (large | {"threads": 2}, zen_5 | {"amx_bf16": True}),
        (large, {}),
    ]:
        args, _, agent = build_agent(script, **settings)
        with mock.patch("torch.cpu.get_capabilities", return_value=cpu), script.configure_torch_runtime(args, agent):
            actual.append((torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision))
    torch.set_num_threads(previous_thread_count)
    assert actual == [(1, "none"), (3, "bf16"), (2, "none"), (3, "none")]


def test_large_networks_multiply_in_float32():
    args, _, agent = build_agent(SCRIPTS["td3"], hidden_sizes=(256, 256))
    a, b = torch.randn(2, 256, 256)
    with SCRIPTS["td3"].configure_torch_runtime(args, agent):
        assert_close(a @ b, (a.double() @ b.double()).numpy(), 1e-3)  # bfloat16 would be off by 0.1

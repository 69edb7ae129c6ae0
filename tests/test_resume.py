"""Checkpoints, signals, --resume and --init-from."""

import copy
import itertools
import os
import random
import re
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import warm
from harness import (
    IMAGE,
    SCRIPTS,
    assert_resume_loses_no_state,
    is_deterministic,
    is_state_equal,
    load_patched_script,
    load_training_state,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    read_result,
    read_scalar,
    run_cli,
    run_training,
    spy_on,
    start_python,
    wait_until,
)

from tools.runs import FolderError, load_run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
run_implementations = parametrize_implementations("Run.restore_checkpoint", "Run.save_on_exception")


def get_saved_step():
    with suppress(FileNotFoundError):
        return read_checkpoint()["step"]


def read_files(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@parametrize_scripts(is_deterministic)
def test_run_resumed_twice_equals_an_uninterrupted_run(script, monkeypatch):
    assert_resume_loses_no_state(script, monkeypatch)


@parametrize_by_name("q_learning", "dqn", "a3c")
def test_finished_run_reloads_unchanged_and_extends_its_curve(script):
    finished = read_checkpoint(run_training(script, eval_frequency=30))
    assert run_cli(script, "--resume", str(shutil.copytree("run", "moved"))) is None
    assert is_state_equal(load_training_state(), load_training_state("moved"))
    assert run_cli(script, "--resume", "run/", "--run-dir", "run", "--total-timesteps", "120") is None
    assert read_result()["step"] == 120 and read_result()["wall_seconds"] > finished["wall_seconds"]
    assert [step for step, _ in read_scalar("eval/episodic_return")] == [30, 60, 90, 120]


@run_implementations
def test_resume_replaces_points_logged_after_the_checkpoint(script):
    def copy_run(agent, env):
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("events*"), dirs_exist_ok=True)
        raise KeyboardInterrupt

    flags = make_flags(script, total_timesteps=70, checkpoint_frequency=30, eval_frequency=50, num_envs=1)
    with pytest.raises(KeyboardInterrupt):
        script.train(script.parse_args(flags), copy_run)
    shutil.copy("killed/checkpoint.pt", "run")
    assert get_saved_step() == 30 and run_cli(script, "--resume", "run") is None
    assert [step for step, _ in read_scalar("charts/episodic_return")] == list(range(5, 71, 5))


@parametrize_by_name("dqn")
def test_checkpoint_holds_only_the_filled_part_of_the_buffer(script):
    assert (run_training(script, buffer_size=1_000_000) / "checkpoint.pt").stat().st_size < 200_000


@parametrize_implementations("write_atomically")
def test_full_disk_leaves_the_previous_checkpoint_intact(script, monkeypatch):
    before = read_checkpoint(run_training(script))

    def fail_halfway(value, file):
        file.write(b"half a checkpoint")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fail_halfway)
    assert "No space left" in run_cli(script, "--resume", "run", "--total-timesteps", "100")
    assert is_state_equal(before, read_checkpoint())


@run_implementations
def test_signals_save_the_last_completed_step(script, capsys):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        flags = make_flags(
            script, kwargs={"fault": name, "pid": os.getpid(), "fault_step": 53}, num_envs=1, run_dir=name
        )
        assert run_cli(script, *flags) == 128 + getattr(signal, name)
        assert read_checkpoint(name)["step"] == 52 and not Path(name, "result.json").exists()
        _, script_path, *resume_flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
        assert script_path == str(script.SCRIPT_PATH) and run_cli(script, *resume_flags) is None
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    status = run_cli(script, *make_flags(script, kwargs={"fault": "SIGHUP", "pid": os.getpid(), "fault_step": 23}))
    signal.signal(signal.SIGHUP, previous_handler)
    assert status is None  # as under nohup


@parametrize_implementations("install_signal_handlers")
def test_repeated_signal_does_not_interrupt_the_final_checkpoint(script, monkeypatch):
    write_atomically = script.write_atomically

    def signal_and_write(path, value):
        if path.name == "checkpoint.pt" and value["step"]:
            signal.raise_signal(signal.SIGTERM)
        write_atomically(path, value)

    monkeypatch.setattr(script, "write_atomically", signal_and_write)
    assert (
        run_cli(
            script, *make_flags(script, kwargs={"fault": "SIGINT", "pid": os.getpid(), "fault_step": 23}, num_envs=1)
        )
        == 130
    )
    assert get_saved_step() == 22


@parametrize_implementations("install_signal_handlers")
def test_signal_ends_a_long_evaluation(script):
    fault = {"fault": "SIGINT", "pid": os.getpid(), "fault_step": 200}
    assert run_cli(script, *make_flags(script, kwargs=fault, eval_episodes=10**15)) == 130
    assert get_saved_step() == 60 and not Path("run/result.json").exists()


def train_with_signal_at_line(script, flags, signal_index):
    """Raises SIGTERM at that executed line of the script or of Adam, counted in the loop. Returns status and count."""
    line_counter = itertools.count()
    traced_files = (str(script.SCRIPT_PATH), sys.modules[torch.optim.Adam.__module__].__file__)
    active_runs = []

    def trace(frame, event, arg):
        if frame.f_code.co_filename not in traced_files:
            return None
        if frame.f_code.co_name == "iterate_steps":
            active_runs.append(frame)
        elif frame.f_code.co_name == "finish":
            active_runs.clear()
        if active_runs and event == "line" and next(line_counter) == signal_index:
            signal.raise_signal(signal.SIGTERM)
        return trace

    sys.settrace(trace)
    try:
        return run_cli(script, *flags), next(line_counter)
    finally:
        sys.settrace(None)


@pytest.mark.parametrize(("name", "obs"), [("rainbow", IMAGE), ("td7", "Discrete(4)"), ("ppo", "Discrete(4)")])
def test_run_resumes_wherever_the_signal_falls(name, obs):
    script = SCRIPTS[name]
    settings = {"total_timesteps": 10, "learning_starts": 7, "buffer_size": 4, "target_network_frequency": 2}
    _, line_count = train_with_signal_at_line(script, make_flags(script, kwargs={"obs": obs}, **settings), None)
    for index in random.Random(0).sample(range(line_count), 8):
        flags = make_flags(script, kwargs={"obs": obs}, run_dir=str(index), **settings)
        assert train_with_signal_at_line(script, flags, index)[0] == 143
        assert script.train(script.Args(resume=str(index), total_timesteps=20))["step"] == 20


@parametrize_implementations("create_adam_state")
def test_adam_state_is_complete_before_the_first_step(script):
    """A signal inside Adam's own initialization would save a state that cannot be stepped."""
    run_cli(script, *make_flags(script, kwargs={"fault": "SIGINT", "pid": os.getpid(), "fault_step": 1}))
    for name, optimizer in read_checkpoint().items():
        if name.endswith("optimizer"):
            indices = [index for group in optimizer["param_groups"] for index in group["params"]]
            assert all(optimizer["state"][i].keys() == {"step", "exp_avg", "exp_avg_sq"} for i in indices)
    assert run_cli(script, "--resume", "run") == 130


@run_implementations
def test_environment_error_saves_and_keeps_its_traceback(script):
    with pytest.raises(KeyError, match="the user's own bug") as error:
        run_cli(script, *make_flags(script, kwargs={"fault": "raise", "fault_step": 48}, num_envs=1))
    assert get_saved_step() == 47 and error.value.__notes__ == ["(at step 48)"]
    assert [step for step, _ in read_scalar("charts/episodic_return")] == list(range(5, 46, 5))
    assert run_cli(script, "--resume", "run") is None


@parametrize_implementations("Run.iterate_steps")
def test_slow_steps_are_checkpointed_by_wall_time(script, monkeypatch):
    monkeypatch.setattr(script, "CHECKPOINT_SECONDS", -1)
    with spy_on(script, "write_atomically") as write:
        run_training(script, total_timesteps=12, num_envs=1)
    assert {call.args[1]["step"] for call in write.call_args_list if call.args[0].stem == "checkpoint"} == set(
        range(13)
    )


@run_implementations
def test_active_run_cannot_be_resumed(script):
    messages = []
    resume = lambda agent, env: messages.append(run_cli(script, "--resume", "run", "--total-timesteps", "500"))
    script.train(script.parse_args(make_flags(script)), on_evaluation=resume)
    assert "run.lock" in messages[0]
    assert get_saved_step() == read_checkpoint()["args"]["total_timesteps"] == read_result()["step"] == 60


@parametrize_implementations("create_run_directory")
def test_environment_may_change_the_working_directory(script):
    directory = Path("run").resolve()
    run_training(script, kwargs={"fault": "chdir", "fault_step": 9}, num_envs=1)
    assert read_result(directory)["step"] == 60


@parametrize_implementations("get_default_args", "resolve_args")
def test_resume_rejects_other_settings_and_an_edited_script(script):
    before = read_files(run_training(script))
    for flags in (["--gamma", "0.1"], ["--seed", "5"], ["--total-timesteps", "50"], ["--run-dir", "other"]):
        assert f"{' '.join(flags)} differs" in run_cli(script, "--resume", "run", *flags)
    assert "elsewhere" in run_cli(script, "--resume", "elsewhere")
    assert f"run/{script.SCRIPT_PATH.name}" in run_cli(SCRIPTS["sac"], "--resume", "run")
    edited_script = load_patched_script(script, ("def train(", "def train(  # edited\n"))
    assert f"differs from run/{script.SCRIPT_PATH.name}" in run_cli(edited_script, "--resume", "run")
    assert read_files() == before
    shutil.copy(edited_script.SCRIPT_PATH, "run")
    assert run_cli(edited_script, "--resume", "run") is None


@parametrize_by_name("dqn")
def test_saved_source_is_the_one_that_ran(script):
    """The file is edited while PyTorch is being imported."""
    shutil.copy(script.SCRIPT_PATH, "mine.py")
    process = start_python("-X", "importtime", "mine.py", *make_flags(script))
    next(line for line in process.stderr if "torch" in line)
    Path("mine.py").write_text("edited")
    process.communicate()
    assert Path("run/mine.py").read_bytes() == script.SOURCE


@run_implementations
def test_best_agent_is_kept_across_resumes(script, monkeypatch):
    scores = iter([1, 9, 2, 99, 3])
    monkeypatch.setattr(script, "evaluate", lambda *_: [next(scores)])
    states = []
    record_state = lambda agent, env: states.append(copy.deepcopy(agent.state_dict()))
    script.train(script.parse_args(make_flags(script, "DelayedReward", eval_frequency=20)), record_state)
    assert run_cli(script, "--resume", "run", "--eval-episodes", "1") is None  # evaluates the final agent again
    assert run_cli(script, "--resume", "run", "--total-timesteps", "80") is None
    best = read_checkpoint(name="best.pt")
    assert (best["step"], best["score"]) == (40, 9)
    assert is_state_equal(load_run("run", best=True)[3].state_dict(), states[1])


@pytest.mark.parametrize(("name", "kill_count"), [("td3", 3), pytest.param("rainbow", 20, marks=pytest.mark.slow)])
def test_killed_run_resumes(name, kill_count):
    script = SCRIPTS[name]
    rng = random.Random(0)
    step = 0
    flags = make_flags(script, total_timesteps=10**9, checkpoint_frequency=10)  # most of its time goes to saving
    for _ in range(kill_count):
        process = warm.start_program(script.SCRIPT_PATH, *flags)
        wait_until(lambda step=step, process=process: not process.is_alive() or (get_saved_step() or 0) > step)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        assert process.exitcode == -9 and get_saved_step() > step
        step = get_saved_step()
        flags = ["--resume", "run"]


@parametrize_by_name("q_learning", "dqn", "td3", "fast_sac", "ppo", "pqn")
def test_init_from_starts_a_new_run_with_the_trained_agent(script):
    source = read_checkpoint(run_training(script, "DelayedReward", run_dir="source"))["agent"]
    Path("source", script.SCRIPT_PATH.name).write_text("raise SystemError('this must not run')")
    interrupt = {"fault": "SIGINT", "pid": os.getpid(), "fault_step": 1}
    for index, path in enumerate(["source", "source/best.pt"]):
        with spy_on(script.Agent, "act" if script.__name__ == "q_learning" else "select_action") as select_action:
            run_cli(script, *make_flags(script, kwargs=interrupt, init_from=path, gamma=0.5, run_dir=str(index)))
        checkpoint = read_checkpoint(str(index))
        assert select_action.called  # no random warm-up
        changed_names = {name for name in source if not is_state_equal(checkpoint["agent"][name], source[name])}
        assert checkpoint["step"] == 0 and all(
            re.match(r"normalizer\.\w*(reward|batch)", name) for name in changed_names
        )
        assert checkpoint["args"]["gamma"] == 0.5 and checkpoint["args"].get("start_e", 0.05) <= 0.05
    message = run_cli(script, *make_flags(script, kwargs={"obs": "Discrete(9)"}, init_from="source"))
    assert "size mismatch for" in message and not Path("run").exists()
    run_training(script, init_from="source")
    shutil.rmtree("source")
    assert run_cli(script, "--resume", "run", "--total-timesteps", "70") is None


@parametrize_by_name("ppo")
def test_init_from_takes_the_valid_actions_from_the_new_space(script):
    run_training(script, kwargs={"actions": "MultiDiscrete([3, 3])"}, run_dir="source")
    directory = run_training(script, kwargs={"actions": "MultiDiscrete([2, 3])"}, init_from="source")
    assert read_result(directory)["step"] == 60


@parametrize_by_name("td3", "ppo")
def test_other_action_bounds_are_rejected(script):
    run_training(script, kwargs={"actions": "Box(-1, 1, (1,))"}, run_dir="source")
    both_bounds = r"Box\(-1.0, 1.0.*Box\(-5.0, 5.0"
    message = run_cli(script, *make_flags(script, kwargs={"actions": "Box(-5, 5, (1,))"}, init_from="source"))
    assert re.search(both_bounds, message) and not Path("run").exists()
    with pytest.raises(FolderError, match=both_bounds):
        load_run("source", actions="Box(-5, 5, (1,))")


@parametrize_by_name("dqn")
def test_init_from_loads_matching_tensors_and_lists_the_others(script, capsys):
    source = read_checkpoint(run_training(script, run_dir="source"))["agent"]
    copy = load_patched_script(
        script, ("        self.q_target =", "        self.extra = nn.Linear(2, 2)\n        self.q_target =")
    )
    state = read_checkpoint(run_training(copy, init_from="source", learning_rate=0))["agent"]
    assert "Not loaded from --init-from: extra.weight, extra.bias\n" in capsys.readouterr().out
    assert is_state_equal(state["q.head.0.weight"], source["q.head.0.weight"])
    other = SCRIPTS["ppo"]
    assert "dqn.py wrote it" in run_cli(other, *make_flags(other, init_from="source", run_dir="other"))


@parametrize_by_name("dqn", "td3")
def test_init_from_rejects_other_observation_normalization(script):
    for normalize_obs in (True, False):
        source = run_training(script, normalize_obs=normalize_obs, run_dir=str(normalize_obs))
        message = run_cli(script, *make_flags(script, init_from=source, normalize_obs=not normalize_obs))
        assert f"normalize_obs={normalize_obs}" in message

"""Worker processes: --async-envs, fast_sac.py and a3c.py."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import warm
from harness import (
    ROOT,
    accepts_spaces,
    build_agent,
    has_field,
    is_state_equal,
    load_training_state,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    read_checkpoint,
    read_result,
    run_python,
    run_training,
    spy_on,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals and fork")
worker_scripts = parametrize_by_name("ppo", "fast_sac", "a3c")


def list_session_processes(session):
    """Without zombies, which only wait for init to collect them."""
    lines = subprocess.run(["ps", "-A", "-o", "sid=,stat=,args="], capture_output=True, text=True).stdout.splitlines()
    return [line for line in lines if int(line.split()[0]) == session and "Z" not in line.split()[1]]


def start_training(script, kwargs=None, **overrides):
    settings = {"total_timesteps": 10**9, "checkpoint_frequency": 50, "async_envs": True} | overrides
    flags = make_flags(script, "ExternalProgram", kwargs, **settings)
    return warm.start_program(script.SCRIPT_PATH, *flags, outputs=("stdout", "stderr"), new_session=True)


def wait_for_exit(process):
    """Returns the exit code and stderr, once no process of the run is left."""
    process.join(120)
    wait_until(lambda: not list_session_processes(process.pid), 60)
    return process.exitcode, Path("stderr").read_text()


def wait_for_progress():
    wait_until(lambda: Path("run/checkpoint.pt").exists() and read_checkpoint()["step"])


@parametrize_by_name("ppo", "fast_sac")
def test_async_envs_give_the_same_run(script):
    env_id = "CartPole-v1" if accepts_spaces(script, actions="Discrete(2)") else "Pendulum-v1"
    settings = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 30}, "total_timesteps": 200}
    runs = [run_training(script, **settings, async_envs=value, run_dir=str(value)) for value in (False, True)]
    assert is_state_equal(*map(load_training_state, runs))


@parametrize_by_name("ppo", "fast_sac")
def test_adjacent_seeds_share_no_initial_state(script):
    env_id = "CartPole-v1" if accepts_spaces(script, actions="Discrete(2)") else "Pendulum-v1"
    settings = {"env_id": env_id, "env_kwargs": {}, "num_envs": 4, "num_steps": 2, "total_timesteps": 8}
    initial_states = set()
    for seed in (0, 1):
        with spy_on(script.Agent, "select_action") as select_action:
            run_training(script, **settings, learning_starts=0, eval_episodes=1, seed=seed, run_dir=str(seed))
        initial_states |= set(map(tuple, select_action.call_args_list[0].args[1].tolist()))
    assert len(initial_states) == 8


@parametrize_by_name("ppo", "fast_sac")
def test_environment_may_use_pytorch_and_start_processes(script):
    exit_code, stderr = wait_for_exit(start_training(script, total_timesteps=60))
    assert (exit_code, stderr, read_result()["step"]) == (0, "", 60)


@worker_scripts
def test_signal_to_the_process_group_saves_and_leaves_no_process(script):
    process = start_training(script)
    wait_for_progress()
    os.killpg(process.pid, signal.SIGINT)
    assert wait_for_exit(process) == (130, "")
    assert f"Saved at step {read_checkpoint()['step']}." in Path("stdout").read_text()


@parametrize_by_name("ppo", "fast_sac")
def test_signal_stops_a_worker_that_hangs(script):
    process = start_training(script, kwargs={"fault": "hang", "fault_step": 100})
    wait_until(Path("hanging").exists)
    os.kill(process.pid, signal.SIGTERM)
    assert wait_for_exit(process) == (143, "")


@worker_scripts
def test_workers_exit_when_the_trainer_is_killed(script):
    process = start_training(script)
    wait_for_progress()
    process.kill()
    assert wait_for_exit(process)[0] == -9


@worker_scripts
@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "the user's own bug"), ("reward", "non-finite reward"), ("segfault", "SIGSEGV|Segm")]
)
def test_worker_failure_saves_and_reports_its_cause(script, fault, cause):
    flags = make_flags(
        script, kwargs={"fault": fault, "fault_step": 48}, total_timesteps=1000, async_envs=True, num_envs=2
    )
    with warnings.catch_warnings(action="ignore"), pytest.raises(Exception, match=cause) as error:
        script.train(script.parse_args(flags))
    assert fault != "reward" or error.type is script.RunError
    assert read_checkpoint()["step"] >= 45


@pytest.mark.spawned
@parametrize_by_name("dqn", "ppo", "fast_sac", "a3c")
def test_single_instance_simulator_trains_and_is_evaluated(script):
    for async_envs in {False, has_field(script, "async_envs")}:
        directory = run_training(script, "SingleInstance", num_envs=1, async_envs=async_envs, run_dir=str(async_envs))
        assert read_result(directory)["eval_returns"] == [5, 5] and not Path("simulator.busy").exists()


@parametrize_by_name("ppo", "fast_sac")
def test_workers_need_no_main_guard_and_see_the_program_s_environments(script):
    Path("program.py").write_text(f"""
import sys
import warnings
sys.path.append({str(ROOT)!r})
import envs, gymnasium, {script.__name__} as script
gymnasium.register("Mine-v0", envs.ProbeEnv, max_episode_steps=5)
print("once")
script.train(script.parse_args({make_flags(script, env_id="Mine-v0", async_envs=True)!r}))
""")
    stdout, _ = run_python("program.py")
    assert stdout.count("once") == 1 and read_result()["step"] == 60


def test_a3c_asks_for_a_missing_main_guard():
    Path("program.py").write_text(f"import sys; sys.path.append({str(ROOT)!r}); import a3c; a3c.main()")
    _, stderr = warm.run_program("program.py", "--num-envs", 1, status=1)
    assert "if __name__ == '__main__':" in stderr


@parametrize_implementations("PackInfo")
def test_info_values_of_varying_shape_reach_the_training_loop(script):
    with script.make_envs(build_agent(script, async_envs=True)[0]) as envs:
        envs.reset(seed=[0, 1])
        *_, info = envs.step(np.zeros(envs.action_space.shape, int))
    assert [np.shape(step_info["path"]) for _, _, step_info in info["episodes"]] == [(), (2,)]

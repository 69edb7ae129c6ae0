"""Run directories that the releases wrote (write_released_runs.py) lose nothing in tools/upgrade.py."""

import errno
import tarfile
from dataclasses import asdict
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from harness import (
    ROOT,
    SCRIPTS,
    assert_close,
    format_flags,
    is_state_equal,
    read_checkpoint,
    read_result,
    run_cli,
    run_python,
)

from tools import export, format1, play, upgrade
from tools.runs import FolderError, import_script, load_run

RENAMED_MODULES = {
    "embedder": "encoder",
    "embedder_frozen": "fixed_encoder",
    "embedder_target": "fixed_encoder_target",
    "memory": "lstm",
    "seen_range": "running_target_bounds",
    "target_range": "value_clip_bounds",
}
TRANSFERRED_RUNS = ["1/a2c-image", "2/rainbow-stack", "2/td7", "2/recurrent_ppo", "2/masked_ppo"]


@cache
def read_archives():
    """Returns the bytes of each file, by "format/run" and file name."""
    runs = {}
    for checkpoint_format in (1, 2):
        with tarfile.open(ROOT / f"tests/format{checkpoint_format}.tar.xz") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                run_name, file_name = member.name.split("/")
                files = runs.setdefault(f"{checkpoint_format}/{run_name}", {})
                files[file_name] = archive.extractfile(member).read()
    return runs


def extract_run(name, directory="run"):
    """Returns the current version of the run's script."""
    if "atari" in name:
        pytest.importorskip("ale_py")
    Path(directory).mkdir()
    for file_name, content in read_archives()[name].items():
        Path(directory, file_name).write_bytes(content)
    return SCRIPTS[name[2:].split("-")[0]]


def read_files(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name != "run.lock"}


def run_upgrade(*directories):
    upgrade.main(tuple(map(Path, directories or ["run"])))


def format_score(returns):
    return f"Score: {np.mean(returns):.5g} ± {np.std(returns):.4g} "


def group_tensors_by_module(agent):
    """Returns each top-level module's parameters and buffers in order, without statistics and format 1's optimizers."""
    tensors = {}
    for name, tensor in [*agent.named_parameters(), *agent.named_buffers()]:
        if not any(part in name for part in ("optimizer", "normalizer", "moments", "reward_scaler", "padding")):
            module_name = name.split(".")[0]
            tensors.setdefault(RENAMED_MODULES.get(module_name, module_name), []).append(tensor)
    return tensors


def assert_statistics_equal(old_state, args, agent):
    """The observation statistics are unchanged, and so is the number that multiplies rewards."""
    returns = {}
    for name, expected in old_state.items():
        module_name, _, statistic = name.rpartition(".")
        if module_name in ("encoder.moments", "normalizer.obs") and statistic != "var":
            actual = getattr(agent.normalizer.obs, statistic).flatten().tolist()
            assert actual == expected.flatten().tolist(), name
            assert getattr(agent.normalizer.obs, "is_enabled", True)
        elif module_name in ("reward_scaler", "normalizer.returns"):
            returns[statistic] = expected.item()
        elif name == "normalizer._extra_state":
            returns = dict(zip(["count", "mean_square", "largest_reward"], expected.tolist(), strict=False))
    if returns and args["normalize_rewards"]:
        return_magnitude = max(returns["mean_square"] ** 0.5, returns.get("largest_reward", 0) / 10)
        if "buffer_size" in args:
            assert agent.normalizer.reward_scale.item() == pytest.approx(args["return_size"] / (return_magnitude or 1))
        else:
            assert agent.normalizer.reward_means[0].item() / (1 - args["gamma"]) == pytest.approx(return_magnitude)


def collect_adam_states(script, agent, checkpoint):
    """Returns [parameter, eps, step, exp_avg, exp_avg_sq] for each parameter, as the script's own code restores it."""
    rows = []
    if checkpoint["format"] == 1:
        for adam in (module for module in agent.modules() if type(module).__name__ == "Adam"):
            for i, parameter in enumerate(adam.params):
                moments = getattr(adam, f"mean_{i}"), getattr(adam, f"square_{i}")
                rows.append([parameter, adam.eps, adam.count, *moments])
    elif hasattr(script.Args, "hidden_sizes"):
        find_optimizers = script.optimizers_of if checkpoint["format"] == 2 else script.find_optimizers
        for name, optimizer in find_optimizers(agent).items():
            optimizer.load_state_dict(checkpoint[name])
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    state = optimizer.state[parameter]
                    rows.append([parameter, group["eps"], state["step"], state["exp_avg"], state["exp_avg_sq"]])
    return sorted(rows, key=lambda row: row[0].flatten().tolist())  # by the parameter's value, not by its index


def restore_replay(script, args, env, checkpoint):
    """Returns every transition, the buffer's count and the priorities, as the script's own code reads them."""
    spaces = env.observation_space, env.action_space
    if checkpoint["format"] == 1:
        buffer = getattr(script, "PrioritizedBuffer", script.ReplayBuffer)(args, env)
    elif hasattr(script, "make_buffer"):
        buffer = script.make_buffer(args, env)
    elif hasattr(script, "FrameBuffer") and env.observation_space.image_shapes:
        buffer = script.FrameBuffer(args, *spaces)
    else:
        buffer = script.ReplayBuffer(args, *spaces)
    buffer.load_state_dict(checkpoint["buffer"])

    priorities = None
    if hasattr(script, "PrioritizedBuffer"):
        priorities = [buffer.tree.levels[0].tolist(), buffer.max_priority, buffer.entered]
    elif "priorities" in checkpoint:
        sampler = script.Priorities(args) if checkpoint["format"] == 2 else script.PrioritizedSampler(args)
        sampler.load_state_dict(checkpoint["priorities"])
        max_priority = sampler.largest if checkpoint["format"] == 2 else sampler.max_priority
        priorities = [sampler.tree.levels[0].tolist(), max_priority, sampler.count]

    index = np.arange(len(buffer))
    gather_n_steps = getattr(script, "gather_n_step_batch", getattr(script, "n_step_batch", None))
    batch = gather_n_steps(args, buffer, index) if gather_n_steps else buffer.gather(index)
    return batch, buffer.count, priorities


def assert_state_preserved():
    """Compares the upgraded directory `run` with its original, `old`."""
    old = read_checkpoint("old")
    new = read_checkpoint()
    assert (new["format"], new["step"], new["wall_seconds"]) == (3, old["step"], old["wall_seconds"])
    old_script, old_args, old_env, old_agent = load_run("old")
    script, args, env, agent = load_run("run")
    if hasattr(args, "hidden_sizes"):
        assert is_state_equal(group_tensors_by_module(agent), group_tensors_by_module(old_agent))
    else:
        assert is_state_equal(new["agent"], old["agent"])
    assert_statistics_equal(old["agent"], old["args"], agent)
    assert is_state_equal(collect_adam_states(script, agent, new), collect_adam_states(old_script, old_agent, old))
    if old.get("buffer"):
        old_batch, *old_counters = restore_replay(old_script, old_args, old_env, old)
        batch, *counters = restore_replay(script, args, env, new)
        assert counters == old_counters
        for field, expected in old_batch._asdict().items():
            actual = getattr(batch, field)
            assert_close(actual, expected.reshape(actual.shape).numpy(), 1e-6)
        if args.normalize_rewards:  # the next estimate continues from the saved scale
            buffer_class = script.FrameBuffer if "frames" in new["buffer"] else script.ReplayBuffer
            buffer = buffer_class(args, env.observation_space, env.action_space)
            buffer.load_state_dict(new["buffer"])
            estimated_scale = args.return_size / script.measure_rewards(buffer)[1]
            assert estimated_scale == pytest.approx(agent.normalizer.reward_scale.item(), 1e-4)
    if Path("old/best.pt").exists():
        old_best = read_checkpoint("old", "best.pt")
        best = read_checkpoint("run", "best.pt")
        assert (best["step"], best["score"]) == (old_best["step"], old_best["score"])
        *_, best_agent = load_run("run", best=True)
        assert_statistics_equal(old_best["agent"], old["args"], best_agent)
        assert_close(np.mean(script.evaluate(args, best_agent, env)), old_best["score"])


def assert_resumes_and_extends(script):
    expected_returns = read_result()["eval_returns"]
    flags = ["--resume", "run", *["--no-compile"] * hasattr(script.Args, "compile")]
    assert run_cli(script, *flags) is None
    assert_close(read_result()["eval_returns"], expected_returns)
    assert run_cli(script, *flags, "--total-timesteps", "110") is None
    assert read_result()["step"] == 110


@pytest.mark.parametrize("name", read_archives())
def test_upgrade_preserves_state_and_score(name, capsys):
    script = extract_run(name)
    extract_run(name, "old")
    play.main(Path("run"))
    assert format_score(read_result()["eval_returns"]) in capsys.readouterr().out
    assert "upgrade.py" in run_cli(script, "--resume", "run")

    run_upgrade()
    old_args = read_checkpoint("old")["args"]
    args = read_checkpoint()["args"]
    changed_flags = {flag for flag in old_args if old_args[flag] != args[flag]} - {"return_size"}
    assert changed_flags == ({"normalize_obs"} if name == "1/a2c-image" else set())  # it had no effect on pixels
    script_name = script.SCRIPT_PATH.name
    assert read_files()[f"{script_name}.old"] == read_files("old")[script_name]
    assert read_files()[script_name] == script.SOURCE
    assert_state_preserved()
    assert_resumes_and_extends(script)


@pytest.mark.parametrize("name", TRANSFERRED_RUNS)
def test_upgraded_run_initializes_new_run(name):
    script = extract_run(name)
    run_upgrade()
    checkpoint = read_checkpoint()
    settings = {flag: value for flag, value in checkpoint["args"].items() if value is not None}
    settings |= {"init_from": "run", "run_dir": "new", "learning_rate": 0, "seed": 2}
    assert run_cli(script, *format_flags(settings)) is None
    state = read_checkpoint("new")["agent"]
    *_, agent = load_run("run")
    for parameter_name, parameter in agent.named_parameters():
        if parameter.requires_grad:
            assert_close(state[parameter_name], parameter.detach().numpy(), 1e-6)


@pytest.mark.parametrize("name", TRANSFERRED_RUNS)
def test_upgraded_run_exports(name, capsys):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    extract_run(name)
    with pytest.raises(FolderError, match="upgrade.py"):
        export.main(Path("run"))
    run_upgrade()
    export.main(Path("run"))
    assert "agrees with the agent" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["rainbow-image", "sac"])
def test_upgrade_accepts_directory_that_release_2_upgraded(name):
    script = extract_run(f"1/{name}")
    extract_run(f"1/{name}", "old")
    saved_script = Path("run", script.SCRIPT_PATH.name)
    backup = saved_script.rename(f"{saved_script}.old")
    saved_script.write_bytes(read_archives()[f"2/{saved_script.stem}"][saved_script.name])
    default_args = asdict(import_script(saved_script).Args())
    torch.save(format1.convert_checkpoint(read_checkpoint(), default_args), "run/checkpoint.pt")
    run_upgrade()
    assert backup.read_bytes() == read_files("old")[saved_script.name]
    assert_state_preserved()
    assert_resumes_and_extends(script)


def test_load_run_resets_lstm_state_of_format_2():
    extract_run("2/recurrent_ppo")
    _, _, env, agent = load_run("run")
    agent.act(env.reset()[0])
    assert agent.remembered.any()
    env.reset()
    assert not agent.remembered.any()


def test_upgrade_command_is_idempotent():
    extract_run("1/ppo-floats")
    assert "upgraded to format 3" in run_python(ROOT / "tools/upgrade.py", "run")[0]
    expected_files = read_files()
    run_upgrade()
    assert read_files() == expected_files


def test_upgrade_skips_edited_script_without_running_it(capsys):
    extract_run("1/dqn")
    extract_run("2/td3", "other")
    with Path("run/dqn.py").open("a") as file:
        file.write("open('executed', 'w')\n")
    expected_files = read_files()
    with pytest.raises(SystemExit, match="1 of 2"):
        run_upgrade("run", "other")
    assert "not a released script" in capsys.readouterr().out
    assert read_files() == expected_files
    assert not Path("executed").exists()
    assert read_checkpoint("other")["format"] == 3


def test_upgrade_changes_nothing_on_full_disk_or_held_lock(capsys):
    extract_run("2/dqn")
    expected_files = read_files()
    full_disk = mock.patch.object(torch, "save", side_effect=OSError(errno.ENOSPC, "No space left"))
    for fault, message in [(full_disk, "No space left"), (FileLock("run/run.lock"), "another process")]:
        with fault, pytest.raises(SystemExit):
            run_upgrade()
        assert message in capsys.readouterr().out
        assert read_files() == expected_files


def test_interrupted_upgrade_can_be_repeated():
    script = extract_run("2/dqn-dict", "expected")
    run_upgrade("expected")
    replace = Path.replace
    for interrupted_name in ("dqn.py.old", "dqn.py", "args.json", "best.pt", "checkpoint.pt"):

        def replace_or_interrupt(path, target, interrupted_name=interrupted_name):
            if target.name == interrupted_name:
                raise KeyboardInterrupt
            return replace(path, target)

        directory = f"before_{interrupted_name}"
        extract_run("2/dqn-dict", directory)
        with mock.patch.object(Path, "replace", replace_or_interrupt), pytest.raises(KeyboardInterrupt):
            run_upgrade(directory)
        assert "upgrade.py" in run_cli(script, "--resume", directory)
        run_upgrade(directory)
        files = read_files(directory)
        assert files.keys() == read_files("expected").keys()
        for file_name, expected in read_files("expected").items():
            if file_name.endswith(".pt"):
                assert is_state_equal(read_checkpoint(directory, file_name), read_checkpoint("expected", file_name))
            else:
                assert files[file_name] == expected

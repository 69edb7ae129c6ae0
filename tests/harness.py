"""Finds the scripts and runs them. A new script at the root is covered without new test code."""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import fields
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import warm
from envs import BaseEnv

from tools.runs import import_script, read_scalars
from tools.source import parse_definitions

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {path.stem: importlib.import_module(path.stem) for path in sorted(ROOT.glob("*.py"))}
CHILD_ENV = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
IMAGE = "Box(0, 255, (10, 10, 3), np.uint8)"
TINY = {
    "total_timesteps": 60, "hidden_sizes": (16,), "buffer_size": 40, "batch_size": 10, "learning_starts": 10,
    "train_frequency": 1, "target_network_frequency": 7, "num_envs": 2, "num_steps": 5, "num_minibatches": 2,
    "update_epochs": 2, "eval_frequency": 0, "eval_episodes": 2, "async_envs": False, "embedding_size": 8,
    "memory_size": 8, "sequence_length": 3,
}  # fmt: skip
LEARNING = {
    "total_timesteps": 1500, "hidden_sizes": (32,), "buffer_size": 1500, "batch_size": 32, "learning_starts": 300,
    "train_frequency": 2, "target_network_frequency": 50, "tau": 0.05, "learning_rate": 0.005, "num_steps": 16,
    "gamma": 0.9, "eval_episodes": 20, "exploration_noise": 0.5,
}  # fmt: skip
UNNORMALIZED = {"normalize_obs": False, "normalize_rewards": False}
ALL_FIELDS = {field.name for script in SCRIPTS.values() for field in fields(script.Args)}


def has_field(script, name):
    assert name in ALL_FIELDS, f"no script has the field {name}"
    return name in {field.name for field in fields(script.Args)}


def has_network(script):
    return has_field(script, "hidden_sizes")


def has_action_mask(script):
    return hasattr(script.EnvAdapter, "add_mask")


def is_deterministic(script):
    return not hasattr(script, "Worker")


def uses_rollouts(script):
    return has_field(script, "num_steps") and is_deterministic(script)


def make_adapter(script, obs="Discrete(2)", actions=None, **overrides):
    """The script's EnvAdapter around an environment with these spaces, given as source."""
    actions = actions or get_default_actions(script)
    return script.EnvAdapter(BaseEnv(obs, actions), script.Args(**overrides))


def accepts_spaces(script, obs="Discrete(2)", actions=None):
    try:
        make_adapter(script, obs, actions)
    except script.RunError:
        return False
    return True


def get_default_actions(script, discrete="Discrete(2)"):
    return discrete if accepts_spaces(script, actions=discrete) else "Box(2, 6, (1,))"


def select_scripts(where, having):
    scripts = [script for script in SCRIPTS.values() if where(script) and (not having or has_field(script, having))]
    assert scripts
    return scripts


def parametrize_scripts(where=lambda script: True, *, having=None):
    """Runs a test for every script that satisfies `where` and has the field `having`."""
    return pytest.mark.parametrize("script", select_scripts(where, having), ids=lambda script: script.__name__)


def parametrize_by_name(*names):
    assert set(names) <= SCRIPTS.keys()
    return parametrize_scripts(lambda script: script.__name__ in names)


@cache
def get_definitions(script):
    return parse_definitions(script.SOURCE.decode())


def parametrize_implementations(*names, where=lambda script: True, having=None):
    """Runs a test once for each distinct source of the named definitions. A class name includes its methods."""
    representatives = {}
    for script in select_scripts(where, having):
        sources = {
            key: source for key, source in get_definitions(script).items() if {key, key.split(".")[0]} & {*names}
        }
        if sources:
            representatives.setdefault(tuple(sources.items()), script.__name__)
    assert representatives, f"no script defines {names}"
    return parametrize_by_name(*representatives.values())


def make_settings(script, env="Probe", kwargs=None, **overrides):
    """Settings for a tiny run on a test environment, without the fields that only other scripts have."""
    actions = get_default_actions(script, "Discrete(2, start=10)" if env == "Probe" else "Discrete(2)")
    tiny = TINY if is_deterministic(script) else TINY | {"num_envs": 1}
    settings = tiny | {"env_id": f"envs:{env}-v0", "env_kwargs": {"actions": actions} | (kwargs or {})} | overrides
    if has_action_mask(script):
        settings["wrappers"] = settings.get("wrappers", {}) | {"envs:AllowAll": {}}
    return {name: value for name, value in settings.items() if has_field(script, name)}


def format_flags(settings):
    tokens = []
    for name, value in settings.items():
        if isinstance(value, bool):
            tokens.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        else:
            value = json.dumps(value) if isinstance(value, dict) else value
            tokens += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return tokens


def make_flags(script, *args, **overrides):
    return format_flags(make_settings(script, *args, **{"run_dir": "run"} | overrides))


def run_cli(script, *argv):
    """Runs the script's `main` in this process. Returns its exit code: None, a status or an error message."""
    with mock.patch.object(sys, "argv", [script.SCRIPT_PATH.name, *argv]):
        try:
            script.main()
        except SystemExit as error:
            return error.code


def run_training(script, *args, **overrides):
    assert run_cli(script, *make_flags(script, *args, **overrides)) is None
    return Path(overrides.get("run_dir", "run"))


def start_python(*argv, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, argv)], **{"env": CHILD_ENV} | pipes | options)


def run_python(*argv, **options):
    """Returns stdout and stderr. Without `options`, a .py file runs in a fork that has the libraries imported."""
    if not options and str(argv[0]).endswith(".py"):
        return warm.run_program(*argv)
    process = start_python(*argv, **options)
    stdout, stderr = process.communicate(timeout=500)
    assert process.returncode == 0, stdout + stderr
    return stdout, stderr


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def build_agent(script, *args, **overrides):
    """Returns a script's arguments, environment and agent, with γ = 0.5."""
    args = script.Args(**make_settings(script, *args, **{"gamma": 0.5} | overrides))
    script.seed_everything(args.seed)
    env = script.make_env(args)
    return args, env, script.Agent(args, env.observation_space, env.action_space).to(overrides.get("device", "cpu"))


def read_checkpoint(directory="run", name="checkpoint.pt"):
    return torch.load(Path(directory, name), "cpu", weights_only=True)


def load_training_state(directory="run"):
    return {
        key: value for key, value in read_checkpoint(directory).items() if key not in ("args", "wall_seconds", "paths")
    }


def load_patched_script(script, *replacements):
    """Imports a copy of the script from the working directory, with each (old, new) replaced."""
    source = script.SOURCE.decode()
    for old, new in replacements:
        assert old in source, old
        source = source.replace(old, new)
    Path(script.SCRIPT_PATH.name).write_text(source, "utf-8")
    return import_script(Path(script.SCRIPT_PATH.name).resolve())


def read_result(directory="run"):
    return json.loads(Path(directory, "result.json").read_text())


def read_scalar(tag, directory="run"):
    return read_scalars(Path(directory))[tag]


def is_state_equal(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_state_equal(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(is_state_equal, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def assert_close(actual, expected, tolerance=1e-4):
    actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def to_float_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def set_constant_output(mlp, values):
    with torch.no_grad():
        for parameter in mlp[-1].parameters():
            parameter.zero_()
        mlp[-1].bias.copy_(to_float_tensor(values))


def spy_on(owner, method_name):
    """Patches a method so that it still runs and records its calls."""
    return mock.patch.object(owner, method_name, autospec=True, side_effect=getattr(owner, method_name))


def assert_resume_loses_no_state(script, monkeypatch):
    """Every step gets its own seed and the episodes are all alike, so only lost state can make the two runs differ."""
    iterate_steps = script.Run.iterate_steps
    stop_steps = []

    def iterate_seeded_steps(run, stride=1):
        for step in iterate_steps(run, stride):
            if run.step in stop_steps:
                stop_steps.remove(run.step)
                raise KeyboardInterrupt
            script.seed_everything(step)
            yield step

    monkeypatch.setattr(script.Run, "iterate_steps", iterate_seeded_steps)
    expected = load_training_state(run_training(script, total_timesteps=70, run_dir="uninterrupted"))
    stop_steps += [20, 50]
    assert run_cli(script, *make_flags(script, total_timesteps=70)) == 130
    assert run_cli(script, "--resume", "run") == 130
    assert read_checkpoint()["step"] == 50
    assert run_cli(script, "--resume", "run") is None
    actual = load_training_state()
    assert [key for key in expected if not is_state_equal(expected[key], actual[key])] == []

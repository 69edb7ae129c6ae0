"""Reads run directories, for the other tools and for your own Python."""

import importlib.util
import json
import os
import pickle
import sys
import tomllib
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import torch
import tyro
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import SessionLog

from .source import parse_flag_types

CHECKPOINT_FORMAT = 3
ROOT_DIRECTORY = Path(__file__).resolve().parent.parent
RECIPES_FILE = ROOT_DIRECTORY / "benchmarks" / "recipes.toml"
RECIPES = tomllib.loads(RECIPES_FILE.read_text("utf-8"))


class FolderError(Exception):
    """A run directory cannot be read."""


def run_tool(main: Callable[..., Any]) -> Any:
    """Runs `main` with the command line's arguments."""
    with suppress(AttributeError):  # a Windows pipe cannot encode γ
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        return tyro.cli(main)
    except FolderError as error:
        sys.exit(f"error: {error}")


def require_packages(packages: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        sys.exit(f"error: this needs an extra; run: pip install {packages}")


def find_script(name: str | Path) -> Path:
    """A file of your own, or one of plainrl's by name, with or without `.py`."""
    for path in (Path(name), Path(f"{name}.py"), ROOT_DIRECTORY / name, ROOT_DIRECTORY / f"{name}.py"):
        if path.is_file():
            return path.resolve()
    script_names = sorted(path.stem for path in ROOT_DIRECTORY.glob("*.py"))
    sys.exit(f"error: there is no script {name}; plainrl has {', '.join(script_names)}")


def read_flag_types(script: Path) -> dict[str, str]:
    try:
        return parse_flag_types(script.read_text("utf-8-sig"))
    except (SyntaxError, ValueError) as error:
        sys.exit(f"error: {script} is not valid Python: {error}")


def import_script(path: Path) -> ModuleType:
    """Runs the file, under a name of its own so that copies with one file name do not clash."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{uuid.uuid4().hex}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    code = compile(path.read_bytes(), path, "exec")  # an import would leave __pycache__ in the run directory
    exec(code, vars(module))
    return module


def find_saved_script(directory: Path) -> Path:
    scripts = list(directory.glob("*.py"))
    if len(scripts) > 1 and (directory / "checkpoint.pt").is_file():
        checkpoint = torch.load(directory / "checkpoint.pt", "cpu", weights_only=True, mmap=True)
        return directory / Path(checkpoint["script"]).name
    if not scripts or not (directory / "args.json").is_file():
        raise FolderError(f"{directory} is not a run directory")
    return scripts[0]


def load_run(folder: str | Path, best: bool = False, **env_kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """A run's script, arguments, environment and trained agent, on the CPU. This runs the script in `folder`.

    The agent is the checkpoint's, or with `best` that of the best evaluation.
    """
    directory = Path(folder).expanduser()
    script = import_script(find_saved_script(directory))
    if best and not (directory / "best.pt").is_file():
        raise FolderError(f"{directory} has no best.pt; it is written at a run's first evaluation")
    try:
        checkpoint = script.load_checkpoint(directory)
        checkpoint |= script.load_checkpoint(directory, "best.pt") if best else {}
    except (script.RunError, OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise FolderError(f"cannot load the checkpoint in {directory}: {error}") from error
    args = script.Args(**checkpoint["args"] | {"env_kwargs": checkpoint["args"]["env_kwargs"] | env_kwargs})
    args.device = "cpu"
    args.compile = False
    try:
        with extend_import_path(checkpoint.get("paths", [])):
            env = script.make_env(args)
    except script.RunError as error:
        raise FolderError(str(error)) from error
    trained_space = checkpoint.get("action_space", "")
    if trained_space.startswith("Box") and trained_space != str(env.env.action_space):  # ±1 maps onto the bounds
        env.close()
        raise FolderError(f"the agent was trained with actions in {trained_space}, not {env.env.action_space}")
    with torch.random.fork_rng(devices=[]):  # initializing the parameters must not advance the caller's generator
        agent = script.Agent(args, env.observation_space, env.action_space)
    try:
        agent.load_state_dict(checkpoint["agent"])
    except RuntimeError as error:
        env.close()
        raise FolderError(f"the saved agent does not match this environment's spaces: {error}") from error
    if reset_state := getattr(agent, "reset_lstm_state", getattr(agent, "forget", None)):  # `forget` in format 2
        env.env = CallOnReset(env.env, reset_state)
    return script, args, env, agent.eval()


def require_select_action(directory: Path, agent: Any) -> None:
    if not hasattr(agent, "select_action"):
        raise FolderError(f"the script in {directory} has no Agent.select_action; run tools/upgrade.py on it")


class CallOnReset(gym.Wrapper):
    def __init__(self, env: gym.Env, callback: Callable[[], None]) -> None:
        super().__init__(env)
        self.callback = callback

    def reset(self, **kwargs: Any) -> Any:
        self.callback()
        return self.env.reset(**kwargs)


@contextmanager
def extend_import_path(training_paths: list[str]) -> Iterator[None]:
    """Adds the directories in which training found the user's modules, but not another environment's packages."""
    previous_paths = sys.path.copy()
    sys.path += [os.getcwd(), *(path for path in training_paths if Path(path).name != "site-packages")]
    try:
        yield
    finally:
        sys.path[:] = previous_paths


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def read_scalars(directory: Path) -> dict[str, list[tuple[int, float]]]:
    """(step, value) points by tag, without those that a resumed run has replaced."""
    scalars: dict[str, list[tuple[int, float]]] = defaultdict(list)
    files = [list(LegacyEventFileLoader(str(path)).Load()) for path in directory.glob("events.out.tfevents.*")]
    for events in sorted(filter(None, files), key=lambda events: events[0].wall_time):
        for event in events:
            if event.session_log.status == SessionLog.START:
                for points in scalars.values():
                    points[:] = [point for point in points if point[0] < event.step]
            for value in event.summary.value:
                scalars[value.tag].append((event.step, value.simple_value))
    return scalars

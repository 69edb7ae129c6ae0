"""The package runs when it is installed outside the checkout, from a wheel or from a git URL."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import CHILD_ENV, ROOT, SCRIPTS, make_flags, read_result, run_python

PIP = ["-m", "pip", "--quiet"]
OFFLINE_FLAGS = ["--no-deps", "--no-build-isolation"]


def copy_checkout():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*venv*", "*.egg-info"))


def install_package(requirement):
    run_python(*PIP, "install", *OFFLINE_FLAGS, "--target", "site", requirement)
    shutil.rmtree("source", ignore_errors=True)


def run_installed_module(name, *argv):
    """Returns its stdout."""
    python_path = os.pathsep.join([str(Path("site").resolve()), CHILD_ENV["PYTHONPATH"]])
    return run_python("-m", f"plainrl.{name}", *argv, env=CHILD_ENV | {"PYTHONPATH": python_path})[0]


def test_wheel_runs_scripts_and_tools():
    copy_checkout()
    run_python(*PIP, "wheel", *OFFLINE_FLAGS, "./source")
    (wheel,) = Path().glob("*.whl")
    file_names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected_paths = [*ROOT.glob("*.py"), *ROOT.glob("tools/*.py"), ROOT / "benchmarks/recipes.toml"]
    assert file_names == {f"plainrl/{path.relative_to(ROOT).as_posix()}" for path in expected_paths}
    install_package(wheel)

    run_installed_module("a3c", *make_flags(SCRIPTS["a3c"]))  # its workers must import the installed module
    assert "Score: 5 ± 0" in run_installed_module("tools.play", "run")
    assert "next_action" in run_installed_module("tools.diff", "double_dqn")
    flags = "--flags=--total-timesteps 10 --learning-starts 0 --eval-episodes 1"
    assert "seed1" in run_installed_module("tools.sweep", "--recipes", "dqn-cartpole", "--seeds", 1, flags)


@pytest.mark.slow
def test_git_install_runs_mujoco_and_extras():
    copy_checkout()
    for command in ("init", "add .", "-c user.name=test -c user.email=test commit -m start"):
        subprocess.run(["git", *command.split()], cwd="source", check=True, capture_output=True)
    install_package(f"git+{Path('source').resolve().as_uri()}")
    flags = "--env-id HalfCheetah-v4 --total-timesteps 60 --learning-starts 50 --eval-episodes 1 --run-dir run"
    run_installed_module("td3", *flags.split())
    assert read_result()["step"] == 60

    for name in ("onnxruntime", "onnxscript", "optuna"):
        pytest.importorskip(name)
    assert "Wrote policy.onnx" in run_installed_module("tools.export", "run")
    search = ["q_learning", "--search", "gamma=0..1", "--trials", 1, "--final-seeds", 1]
    stdout = run_installed_module("tools.tune", *search, "--flags=--total-timesteps 9 --eval-episodes 1")
    assert "Best parameters on held-out seeds" in stdout

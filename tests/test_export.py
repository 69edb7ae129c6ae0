"""An exported policy reproduces the run's evaluation returns with onnxruntime alone."""

import os
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from harness import (
    IMAGE,
    ROOT,
    SCRIPTS,
    accepts_spaces,
    has_action_mask,
    has_network,
    load_patched_script,
    parametrize_implementations,
    read_result,
    run_python,
    run_training,
)

from tools import export
from tools.runs import FolderError

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def evaluate_onnx_policy(script, path="policy.onnx"):
    """Returns the ONNX policy's return from each initial state of the final evaluation."""
    session = onnxruntime.InferenceSession(path)
    input_names = [value.name for value in session.get_inputs()]
    args = read_result()["args"]
    env = gym.make(args["env_id"], **args["env_kwargs"])
    returns = []
    for episode in range(args["eval_episodes"]):
        obs, info = env.reset(seed=script.derive_seed(args["seed"], episode))
        lstm_state = np.zeros((1, 2, 8), np.float32)
        episode_return = 0
        done = False
        while not done:
            inputs = {"memory": lstm_state, "action_mask": np.array([info.get("action_mask", 0)], bool)}
            for name in (name for name in input_names if name.startswith("obs")):
                keys = [int(key) if key.isdigit() else key for key in name.split(".")[1:]]
                inputs[name] = np.array([reduce(getitem, keys, obs)])
            action, *next_states = session.run(None, {name: inputs[name] for name in input_names})
            lstm_state = next_states[0] if next_states else lstm_state
            obs, reward, terminated, truncated, info = env.step(action[0])
            episode_return += reward
            done = terminated or truncated
        returns.append(episode_return)
    return returns


def assert_export_matches_evaluation(script, *args, **overrides):
    run_training(script, *args, eval_episodes=8, **overrides)
    export.main(Path("run"))
    assert evaluate_onnx_policy(script) == pytest.approx(read_result()["eval_returns"], rel=1e-4)


@parametrize_implementations(
    "Agent.select_action", "QNetwork", "Actor", where=lambda script: has_network(script) and not has_action_mask(script)
)
def test_export_reproduces_evaluation(script):
    actions = "Discrete(3, start=10)" if accepts_spaces(script, actions="Discrete(3)") else "Box(2, 600, (2,))"
    spaces = {"obs": "Box(1e3, 2e3, (3,), np.float64)", "actions": actions}
    assert_export_matches_evaluation(script, "MixedTermination", spaces)


@pytest.mark.parametrize(
    ("obs", "actions"),
    [
        ("Discrete(5, start=-2)", "MultiDiscrete([[2, 3]], start=[[5, -5]])"),
        ("Box(0, 255, (2, 8, 9, 3), np.uint8)", "Box(-9, 9, (2,), np.int16)"),
        ("Box(0, 1, (2, 3))", "MultiBinary(3)"),
        (f"Dict(a=MultiDiscrete([2, 3]), b=Tuple([MultiBinary(2), {IMAGE}]))", "Box(np.float32([0, -inf]), inf)"),
    ],
)
def test_export_converts_spaces(obs, actions):
    spaces = {"obs": obs, "actions": actions}
    assert_export_matches_evaluation(SCRIPTS["ppo"], "MixedTermination", spaces, learning_rate=0.02)


def test_export_takes_action_mask_as_input():
    spaces = {"actions": "MultiDiscrete([2, 5, 3], start=[3, 0, -1])"}
    assert_export_matches_evaluation(SCRIPTS["masked_ppo"], "ActionMask", spaces)


def test_export_command_accepts_edited_script_and_omits_absolute_paths():
    script = load_patched_script(SCRIPTS["td3"], ("nn.ReLU()", "nn.SiLU()"), ("self.net", "self.layers"))
    run_training(script, "MixedTermination")
    stdout, stderr = run_python(ROOT / "tools/export.py", Path("run").resolve(), "--out", "mine.onnx", "--best")
    assert stderr == ""
    assert "Input: obs, tensor(int64) of shape ['batch']" in stdout
    assert evaluate_onnx_policy(script, "mine.onnx") == pytest.approx(read_result()["eval_returns"], rel=1e-4)
    for directory in (Path.home(), ROOT, Path.cwd(), sys.prefix):
        assert f"{directory}{os.sep}".encode() not in Path("mine.onnx").read_bytes()


def test_export_writes_nothing_if_policy_differs_from_agent():
    run_training(load_patched_script(SCRIPTS["td3"], ("sample).cpu().numpy()[0]", "sample).cpu().numpy()[0] + 0.3")))
    Path("policy.onnx").write_text("previous export")
    with pytest.raises(SystemExit, match="nothing was written.*differs from the agent on 200 of 200"):
        export.main(Path("run"))
    assert Path("policy.onnx").read_text() == "previous export"


def test_export_rejects_invalid_input(monkeypatch):
    run_training(SCRIPTS["q_learning"])
    with pytest.raises(FolderError, match="no network"):
        export.main(Path("run"))
    with pytest.raises(SystemExit, match=".onnx file"):
        export.main(Path("run"), Path("run/checkpoint.pt"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="pip install onnx onnxruntime onnxscript"):
        export.main(Path("run"))

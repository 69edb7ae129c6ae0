"""Writes a run's policy as ONNX: a batch of the environment's raw observations in, its own actions out.

python tools/export.py RUN --out policy.onnx

It runs the script that is saved in RUN, so use it only on directories whose code you trust.
"""

import logging
import sys
import textwrap
import warnings
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

if not __package__:  # run as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .runs import FolderError, load_run, require_packages, require_select_action, run_tool

CHECKED_STEPS = 200
ADVICE = "`Agent.select_action` must use PyTorch alone, and the networks must write x.shape[0] for len(x)."


def find_leaf_spaces(space: gym.Space, path: tuple = ()) -> dict[tuple, Any]:
    """The spaces inside Dicts and Tuples, by their keys, in the order of `gym.spaces.flatten`."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {path: space}
    children: Any = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
    return {key: leaf for name, child in children for key, leaf in find_leaf_spaces(child, (*path, name)).items()}


def flatten_obs(space: gym.Space, values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.reshape(values.shape[0], -1)
    if isinstance(space, Discrete | MultiDiscrete):  # one-hot
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        codes = np.concatenate([start + np.arange(n) for start, n in zip(np.ravel(space.start), sizes, strict=True)])
        values = values.long()[:, torch.tensor(np.arange(len(sizes)).repeat(sizes))] == torch.tensor(codes)
    return values.to(dtype)


def convert_actions(space: Any, actions: Tensor) -> Tensor:
    actions = actions.reshape(-1, *space.shape)
    if isinstance(space, Box):
        bounds = np.array([space.low, space.high], float)
        low, high = torch.tensor(bounds)
        is_bounded = torch.tensor(np.asarray(abs(bounds).max(0) < 1e30))
        offset = torch.where(is_bounded, (low + high) / 2, 0)
        actions = (offset + torch.where(is_bounded, (high - low) / 2, 1) * actions.double()).maximum(low).minimum(high)
        actions = actions if space.low.dtype.kind == "f" else actions.round()
    elif isinstance(space, Discrete | MultiDiscrete):
        actions = actions + torch.tensor(space.start)
    return actions.to(torch.from_numpy(np.zeros(0, space.dtype)).dtype)


class Policy(nn.Module):
    """`Agent.select_action` between PyTorch versions of the environment's `convert_obs` and `convert_action`."""

    def __init__(self, env: Any, agent: Any) -> None:
        super().__init__()
        self.env = env
        self.agent = agent
        self.leaves = find_leaf_spaces(env.env.observation_space)
        self.input_names = {path: ".".join(["obs", *map(str, path)]) for path in self.leaves}
        self.is_recurrent = hasattr(agent, "reset_lstm_state")
        self.mask_columns = None  # of the columns that `add_mask` appends, those that are not padding
        if hasattr(env, "add_mask"):
            self.mask_columns = env.add_mask(np.zeros(0), np.ones(env.mask_size)) != 0

    def forward(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        dtype = torch.double if self.env.observation_space.dtype == float else torch.float
        parts = [flatten_obs(self.leaves[path], inputs[name], dtype) for path, name in self.input_names.items()]
        obs = torch.cat(parts, 1)
        order = getattr(self.env.observation_space, "order", np.arange(0))
        if (np.diff(order) != 1).any():
            obs = obs[:, torch.tensor(order)]
        if self.mask_columns is not None:
            mask = inputs["action_mask"].to(dtype)[:, torch.tensor(self.mask_columns.cumsum() - 1)]
            obs = torch.cat([obs, mask * torch.tensor(self.mask_columns)], 1)
        if self.is_recurrent:
            self.agent.eval_lstm_state = inputs["memory"]
        actions = convert_actions(self.env.env.action_space, self.agent.select_action(obs))
        return [actions, self.agent.eval_lstm_state] if self.is_recurrent else [actions]


class RecordRawObs(gym.ObservationWrapper):
    def observation(self, observation: Any) -> Any:
        self.raw_obs = observation
        return observation


def collect_examples(policy: Policy) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Runs the agent. Returns the policy's inputs at each step, and its expected outputs."""
    env, agent = policy.env, policy.agent
    env.env = recorder = RecordRawObs(env.env)
    inputs, outputs = [], []
    obs, _ = env.reset(seed=0)
    for _ in range(CHECKED_STEPS):
        row = {}
        for path, name in policy.input_names.items():
            space = policy.leaves[path]
            row[name] = np.array(reduce(getitem, path, recorder.raw_obs), space.dtype).reshape(space.shape)
        if policy.mask_columns is not None:
            row["action_mask"] = obs[-len(policy.mask_columns) :][policy.mask_columns] != 0
        if policy.is_recurrent:
            row["memory"] = agent.eval_lstm_state[0].numpy()
        action = agent.act(obs)
        inputs.append(row)
        outputs.append([env.convert_action(action)])
        if policy.is_recurrent:
            outputs[-1].append(agent.eval_lstm_state[0].numpy())
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
    batch = {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}
    return batch, [np.array(column) for column in zip(*outputs, strict=True)]


def to_onnx(policy: Policy, inputs: dict[str, np.ndarray]) -> bytes:
    example = {name: torch.tensor(values[:7]) for name, values in inputs.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            policy.eval(),
            (),
            kwargs={"inputs": example},
            input_names=list(inputs),
            output_names=["action", "next_memory"][: 1 + policy.is_recurrent],
            dynamic_shapes={"inputs": {name: {0: "batch"} for name in inputs}},
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the absolute path of each source file
    return program.model_proto.SerializeToString()


def check_outputs(session: Any, inputs: dict[str, np.ndarray], expected_outputs: list[np.ndarray]) -> None:
    """On the whole batch and on one row. Rounding may break a near tie differently, so 1% of the rows may differ."""
    batch_outputs = session.run(None, inputs)
    row_outputs = session.run(None, {name: values[:1] for name, values in inputs.items()})
    for actual, first_row, expected in zip(batch_outputs, row_outputs, expected_outputs, strict=True):
        tolerance = 1e-3 * abs(expected).max(0) + 1e-6 if expected.dtype.kind == "f" else 0
        if actual.shape != expected.shape or first_row.shape != expected[:1].shape:
            raise ValueError(f"its output has shape {actual.shape}, expected {expected.shape}")
        matches = (abs(actual.astype(float) - expected) <= tolerance).reshape(len(expected), -1).all(1)
        if matches.mean() < 0.99 or (abs(first_row.astype(float) - actual[:1]) > tolerance).any():
            raise ValueError(f"it differs from the agent on {(~matches).sum()} of {len(matches)} steps")


def main(run: Path, /, out: Path = Path("policy.onnx"), best: bool = False) -> None:
    """Writes a run's deterministic policy as ONNX. This runs the script that is saved in the directory.

    Args:
        run: a run directory.
        out: the file to write.
        best: export the agent of the best evaluation, not the last.
    """
    require_packages(
        "onnx onnxruntime onnxscript (on Python 3.14, while onnxruntime has no build for 3.15)",
        "onnx",
        "onnxruntime",
        "onnxscript",
    )
    import onnxruntime

    if out.suffix.lower() != ".onnx" or not out.parent.is_dir():
        sys.exit("error: --out takes a .onnx file in an existing directory")
    _, args, env, agent = load_run(run, best)
    with env:
        if not hasattr(args, "hidden_sizes"):
            raise FolderError(f"{run} has no network to export")
        require_select_action(run, agent)
        policy = Policy(env, agent)
        inputs, expected = collect_examples(policy)
    try:
        model = to_onnx(policy, inputs)
        session = onnxruntime.InferenceSession(model)
        check_outputs(session, inputs, expected)
    except Exception as error:
        cause = textwrap.shorten(str(error.__cause__ or error), 300)
        sys.exit(f"error: nothing was written, because the export failed: {cause}\n{ADVICE}")
    try:
        out.write_bytes(model)
    except OSError as error:
        sys.exit(f"error: cannot write {out}. {error}")
    for side, values in [("Input", session.get_inputs()), ("Output", session.get_outputs())]:
        for value in values:
            print(f"{side}: {value.name}, {value.type} of shape {value.shape}")
    print(f"Wrote {out}, which agrees with the agent over {CHECKED_STEPS} steps")


if __name__ == "__main__":
    run_tool(main)

"""Converts a checkpoint of format 1 to format 2."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor


def convert_checkpoint(old: dict[str, Any], default_args: dict[str, Any]) -> dict[str, Any]:
    new = {name: old[name] for name in ("script", "step", "wall_seconds")}
    new["format"] = 2
    new["args"] = args = convert_args(old, default_args)
    new["agent"] = {rename_tensor(name): value for name, value in old["agent"].items() if is_saved(name, args)}
    if "normalizer.returns.count" in new["agent"]:
        new["agent"]["normalizer.returns.largest_reward"] = torch.tensor(0.0)
    new |= convert_optimizers(old["agent"], args)
    if old["buffer"] is not None:
        new["agent"]["normalizer._extra_state"] = torch.zeros(4, dtype=torch.float64)
        has_frames = "frames" in old["buffer"]
        new["buffer"] = convert_frame_buffer(old["buffer"], args) if has_frames else convert_row_buffer(old)
    if "alpha" in args:
        names = {"leaves": "leaves", "largest": "max_priority", "count": "entered"}
        new["priorities"] = {name: old["buffer"][old_name] for name, old_name in names.items()}
    return new


def convert_args(old: dict[str, Any], default_args: dict[str, Any]) -> dict[str, Any]:
    """A boolean flag that the run lacks is off, unless the run already did what the flag enables."""
    args = {name: False if isinstance(value, bool) else value for name, value in default_args.items()}
    args |= {name: False for name in args if name.startswith("normalize_")} | old["args"]
    if any("encoder.layers." in name for name in old["agent"]):  # pixels were only divided by their range
        args |= {"images": True, "normalize_obs": False}
    if "max_episode_steps" in args:  # REINFORCE always standardized its returns
        args["normalize_rewards"] = True
    return args


def is_saved(name: str, args: dict[str, Any]) -> bool:
    """Optimizers are saved separately, and what follows from the spaces or the flags is not saved."""
    is_fixed_support = name.endswith(".atoms") and args["v_max"]
    return not ("optimizer." in name or name in ("encoder.moments.var", "policy.padding") or is_fixed_support)


def rename_tensor(name: str) -> str:
    name = name.replace("encoder.moments.", "normalizer.obs.").replace("reward_scaler.", "normalizer.returns.")
    if "encoder.layers." in name:
        return name.replace("encoder.layers.", "encoder.cnns.0.")
    return re.sub(r"\.(\d+)\.", lambda layer: f".{2 * int(layer[1])}.", name)  # activations are layers too


def convert_optimizers(agent: dict[str, Tensor], args: dict[str, Any]) -> dict[str, Any]:
    """SAC's temperature becomes the second parameter group of the actor's optimizer."""
    state_dicts = {}
    for name in ("optimizer", "actor_optimizer", "critic_optimizer"):
        if f"{name}.count" not in agent:
            continue
        sources = [name, "alpha_optimizer"] if name == "actor_optimizer" and "log_alpha" in agent else [name]
        groups = []
        state = {}
        for source in sources:
            size = sum(key.startswith(f"{source}.mean_") for key in agent)
            parameters = [torch.zeros(()) for _ in range(size)]  # placeholders: a state_dict holds only their indices
            groups.append({"params": parameters})
            for i, parameter in enumerate(parameters):
                moments = {"exp_avg": agent[f"{source}.mean_{i}"], "exp_avg_sq": agent[f"{source}.square_{i}"]}
                state[parameter] = {"step": agent[f"{source}.count"].clone(), **moments}
        eps = 1e-5 if "start_std" in args else 1e-8
        optimizer = torch.optim.Adam(groups, args["learning_rate"], eps=eps, fused=True)
        optimizer.state.update(state)
        state_dicts[f"agent.{name}"] = optimizer.state_dict()
    return state_dicts


def convert_row_buffer(old: dict[str, Any]) -> dict[str, Any]:
    """The continuous scripts stored each transition as one row of floats."""
    obs_size = old["agent"]["actor.net.0.weight"].shape[1]
    critic = old["agent"].get("critic.net.0.weight", old["agent"].get("critic.q1.net.0.weight"))
    sizes = [obs_size, critic.shape[1] - obs_size, 1, obs_size, 1]
    rows = np.frombuffer(old["buffer"]["rows"].numpy().tobytes(), np.float32).reshape(-1, sum(sizes))
    obs, action, reward, next_obs, terminated = np.split(rows, np.cumsum(sizes)[:-1], axis=1)
    columns = [obs, action, reward[:, 0], next_obs, terminated[:, 0]]
    return {"count": old["buffer"]["count"], "columns": [torch.from_numpy(column.copy()) for column in columns]}


def convert_frame_buffer(old: dict[str, Any], args: dict[str, Any]) -> dict[str, Any]:
    """The discrete scripts stored a ring of frames, and rows with the indices of their frames."""
    stack_size = 4 if re.search(r"^ale_py:|^ALE/|NoFrameskip-v", args["env_id"]) else 1
    fields: Any = [("slots", "i8", (stack_size + 1,)), ("action", "i8"), ("reward", "f4"), ("terminated", "f4")]
    rows = np.frombuffer(old["rows"].numpy().tobytes(), [*fields, ("last", "?")])
    old_frames = old["frames"].flatten(1).numpy()
    final_frames = dict(zip(old["final_rows"], old["final_frames"].flatten(1).numpy(), strict=True))

    def get_stack(index: int) -> np.ndarray:
        """The frames of a row's observation, and the newest frame of its next observation."""
        stack = old_frames[rows[index]["slots"]]
        if rows[index]["last"]:
            stack[-1] = final_frames[index]
        return stack

    frames = np.zeros((len(rows), old_frames.shape[1]), old_frames.dtype)
    for index in range(len(rows)):
        frames[index] = get_stack(index)[-1]
    state: dict[str, Any] = {"count": old["count"]}
    if args["images"]:
        obs = next_obs = np.zeros((len(rows), 0), np.float32)
        state |= {"frames": torch.from_numpy(frames), "whole": {}}
        for index in range(len(rows)):
            stack = get_stack(index)
            if index < stack_size or not np.array_equal(stack, frames[index - stack_size : index + 1]):
                state["whole"][index] = torch.from_numpy(np.stack([stack[:-1], stack[1:]]))
    else:
        obs, next_obs = old_frames[rows["slots"][:, 0]], frames
    columns = [obs, rows["action"], rows["reward"], next_obs, rows["terminated"]]
    if "n_step" in args:
        columns += [np.maximum(rows["last"], rows["terminated"]), np.full(len(rows), args["gamma"], np.float32)]
    return state | {"columns": [torch.from_numpy(column.copy()) for column in columns]}

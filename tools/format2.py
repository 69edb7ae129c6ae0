"""Converts a checkpoint or a best.pt of format 2 to format 3."""

from typing import Any

import torch

RENAMED_PREFIXES = {  # of the names in the agent's state_dict
    "embedder.": "encoder.",
    "embedder_frozen.": "fixed_encoder.",
    "embedder_target.": "fixed_encoder_target.",
    "seen_range": "running_target_bounds",
    "target_range": "value_clip_bounds",
    "memory.lstm.": "lstm.",
}
AUTO_NORMALIZING_SCRIPTS = ("ddpg.py", "td3.py", "sac.py", "td7.py", "fast_sac.py")


def convert_checkpoint(old: dict[str, Any], script_name: str) -> dict[str, Any]:
    new = {name.replace("embedder", "encoder"): value for name, value in old.items() if name != "random"}
    new["format"] = 3
    new["action_space"] = ""  # unknown
    new["agent"] = convert_agent(old, script_name)
    if old.get("buffer", {}).get("count") and old["args"]["normalize_rewards"]:
        # The scale is now estimated from the buffer. With this return_size, the estimate is the scale that was saved.
        return_size = new["agent"]["normalizer.reward_scale"].item() * estimate_return_magnitude(old)
        new["args"] = old["args"] | {"return_size": return_size}
    if script_name == "masked_ppo.py":  # the mask was always an input of the networks
        new["args"] = old["args"] | {"observe_mask": True}
    if "whole" in old.get("buffer", {}):
        new["buffer"] = {name: value for name, value in old["buffer"].items() if name != "whole"}
        new["buffer"]["full_pairs"] = {row: pair.flatten(1) for row, pair in old["buffer"]["whole"].items()}
    if priorities := old.get("priorities"):
        new["priorities"] = {name.replace("largest", "max_priority"): value for name, value in priorities.items()}
    return new


def convert_agent(checkpoint: dict[str, Any], script_name: str) -> dict[str, Any]:
    args = checkpoint["args"]
    new = {rename_tensor(name): value for name, value in checkpoint["agent"].items()}
    for name in new.keys() & {"normalizer.obs.mean", "normalizer.obs.std"}:
        new[name] = new[name].flatten()
    statistics: dict[str, Any] = {}
    if "normalizer._extra_state" in new:
        count, mean_square, max_reward, _ = new.pop("normalizer._extra_state").tolist()
    elif "normalizer.returns.count" in new:
        names = ("count", "mean_square", "largest_reward")
        count, mean_square, max_reward = (new.pop(f"normalizer.returns.{name}").item() for name in names)
    else:
        return new
    return_magnitude = max(mean_square**0.5, max_reward / 10)

    if "buffer_size" in args:
        scale = args["return_size"] / (return_magnitude or 1) if args["normalize_rewards"] else 1.0
        statistics |= {"batch_count": 0, "reward_scale": scale, "reward_limit": 1e38}
    else:  # with no termination, this mean reward gives the saved magnitude
        mean_reward = return_magnitude * max(1 - args["gamma"], 1e-3)
        statistics |= {"batch_count": int(count), "reward_means": [mean_reward, 0.0]}
        statistics["reward_maxima"] = [max_reward or return_magnitude] * 10  # format 1 saved no maximum
    if script_name in AUTO_NORMALIZING_SCRIPTS:
        statistics |= {"obs.is_enabled": args["normalize_obs"], "scales_rewards": args["normalize_rewards"]}
        if not args["normalize_obs"]:
            obs_size = new["actor.project.weight" if script_name == "td7.py" else "actor.net.0.weight"].shape[1]
            statistics |= {"obs.count": 0, "obs.mean": [0.0] * obs_size, "obs.std": [1.0] * obs_size}
    return new | {f"normalizer.{name}": torch.tensor(value) for name, value in statistics.items()}


def estimate_return_magnitude(checkpoint: dict[str, Any]) -> float:
    """The estimate of the replay scripts of format 3."""
    _, _, reward, _, terminated, *_ = checkpoint["buffer"]["columns"]
    blocks = reward.abs().tensor_split(list(range(100, len(reward) - 99, 100)))
    block_maxima = sorted(block.max().item() for block in blocks)
    max_reward = min(filter(None, block_maxima[-10:]), default=0)
    horizon = 1 / max(1 - checkpoint["args"]["gamma"] * (1 - terminated.mean().item()), 1e-3)
    return max(reward.abs().clamp(max=max_reward).mean().item() * horizon, max_reward / 10) or 1


def rename_tensor(name: str) -> str:
    for old_prefix, new_prefix in RENAMED_PREFIXES.items():
        if name.startswith(old_prefix):
            name = new_prefix + name.removeprefix(old_prefix)
            return name.replace(".f.", ".state_encoder.").replace(".g.", ".state_action_encoder.")
    return name

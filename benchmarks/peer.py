"""Trains a peer library with a script's settings: peer.py LIBRARY SCRIPT THREADS ARGS_AS_JSON."""

import importlib
import json
import os
import sys
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

# For other scripts the class name is the script name in upper case.
ALGORITHM_CLASS_NAMES = {"recurrent_ppo": "RecurrentPPO", "masked_ppo": "MaskablePPO", "fast_sac": "SAC"}


def make_envs(args: SimpleNamespace) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    env_count = getattr(args, "num_envs", 1)
    if "NoFrameskip" in args.env_id:
        kwargs = args.env_kwargs | {"obs_type": "rgb"}
        wrapper_kwargs = {"terminal_on_life_loss": False}
        return VecFrameStack(
            make_atari_env(args.env_id, env_count, env_kwargs=kwargs, wrapper_kwargs=wrapper_kwargs), 4
        )
    envs = make_vec_env(lambda: gym.make(args.env_id, **args.env_kwargs), env_count)
    is_box_obs = isinstance(envs.observation_space, gym.spaces.Box)  # VecNormalize supports only Box observations
    return VecNormalize(envs, norm_obs=is_box_obs, gamma=args.gamma) if args.normalize_obs else envs


def make_algorithm_kwargs(library: str, script: str, args: SimpleNamespace, envs: Any) -> dict[str, Any]:
    """Maps the script's flags to the peer's constructor arguments."""
    from stable_baselines3.common.noise import NormalActionNoise

    is_atari = "NoFrameskip" in args.env_id  # the peers' CNNs include the dense layer, except in SBX's DQN
    kwargs = {"policy": "CnnPolicy" if is_atari else "MlpPolicy", "seed": args.seed}
    kwargs |= {"learning_rate": args.learning_rate, "gamma": args.gamma}
    kwargs["policy_kwargs"] = {
        "net_arch": [] if is_atari and (library, script) != ("sbx", "dqn") else args.hidden_sizes
    }
    if script.endswith(("a2c", "ppo")):
        kwargs |= {"n_steps": args.num_steps, "gae_lambda": args.gae_lambda}
    else:
        kwargs |= {"train_freq": args.train_frequency}
        kwargs |= {name: getattr(args, name) for name in ("buffer_size", "batch_size", "learning_starts")}
    if script == "recurrent_ppo":
        kwargs["policy"] = "MlpLstmPolicy"
        kwargs["policy_kwargs"] |= {"lstm_hidden_size": args.memory_size, "shared_lstm": True}
        kwargs["policy_kwargs"] |= {"enable_critic_lstm": False}
    if script.endswith("ppo"):
        kwargs |= {"n_epochs": args.update_epochs, "batch_size": args.num_envs * args.num_steps // args.num_minibatches}
    if script == "dqn":
        kwargs |= {"exploration_initial_eps": args.start_e, "exploration_final_eps": args.end_e}
        kwargs |= {"target_update_interval": args.target_network_frequency}
    if script in ("ddpg", "td3", "sac", "fast_sac"):
        kwargs["tau"] = args.tau
    if script == "td3":
        kwargs |= {"policy_delay": args.policy_frequency, "target_policy_noise": args.policy_noise}
    if script == "fast_sac":  # the peer's train_freq counts vector steps
        kwargs |= {"train_freq": 1, "gradient_steps": args.num_envs // args.train_frequency}
        kwargs |= {"policy_delay": args.policy_frequency}
        kwargs["policy_kwargs"]["layer_norm"] = args.layer_norm
        kwargs["learning_rate"] = lambda remaining: args.learning_rate * remaining
    if script.endswith("sac"):
        return_size = args.return_size if args.normalize_obs else 1  # VecNormalize scales returns to 1
        kwargs["ent_coef"] = f"auto_{args.start_alpha / return_size}"
        kwargs["target_entropy"] = -args.entropy_scale * envs.action_space.shape[0]
    if script in ("ddpg", "td3"):
        zeros = np.zeros(envs.action_space.shape)
        kwargs["action_noise"] = NormalActionNoise(zeros, zeros + args.exploration_noise)
    return kwargs


def run_rltools(script: str, args: SimpleNamespace) -> None:
    """RLtools compiles C++ for these settings and steps the Gymnasium environment from it, without normalization."""
    import rltools

    def make_env() -> gym.Env:
        return gym.make(args.env_id, **args.env_kwargs)

    kwargs = {"GAMMA": args.gamma, "OPTIMIZER_ALPHA": args.learning_rate, "EPISODE_STEP_LIMIT": 1000}
    for network in ("ACTOR", "CRITIC"):
        kwargs |= {f"{network}_HIDDEN_DIM": args.hidden_sizes[0], f"{network}_NUM_LAYERS": len(args.hidden_sizes) + 1}
        if script == "ppo":
            kwargs[f"{network}_ACTIVATION_FUNCTION"] = "TANH"
        else:
            kwargs[f"{network}_BATCH_SIZE"] = args.batch_size
    if script == "ppo":
        kwargs |= {"N_ENVIRONMENTS": args.num_envs, "ON_POLICY_RUNNER_STEPS_PER_ENV": args.num_steps}
        kwargs |= {"N_EPOCHS": args.update_epochs, "BATCH_SIZE": args.num_envs * args.num_steps // args.num_minibatches}
        kwargs |= {"TOTAL_STEP_LIMIT": args.total_timesteps}
    else:
        kwargs |= {"STEP_LIMIT": args.total_timesteps, "REPLAY_BUFFER_CAP": args.buffer_size}
        kwargs |= {"N_WARMUP_STEPS": args.learning_starts}
    loop = getattr(rltools, script.upper())(make_env, enable_evaluation=False, **kwargs).State(args.seed)
    while not loop.step():
        pass


def make_model(library: str, script: str, threads: int, args: SimpleNamespace) -> Any:
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its thread pool by the cores it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import torch

    torch.set_num_threads(threads)
    algorithm = getattr(importlib.import_module(library), ALGORITHM_CLASS_NAMES.get(script, script.upper()))
    envs = make_envs(args)
    return algorithm(env=envs, device=args.device, **make_algorithm_kwargs(library, script, args, envs))


def main(library: str, script: str, threads: str, flags: str) -> None:
    """Trains, and prints each evaluation in the scripts' format."""
    args = SimpleNamespace(**json.loads(flags))
    if library == "rltools":
        return run_rltools(script, args)
    model = make_model(library, script, int(threads), args)
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import sync_envs_normalization

    def evaluate_periodically(*scopes: Any) -> bool:
        if model.num_timesteps % args.eval_frequency < model.n_envs:
            sync_envs_normalization(model.get_env(), eval_envs)
            mean_return, _ = evaluate_policy(model, eval_envs, args.eval_episodes)
            print(f"step {model.num_timesteps}: evaluation {mean_return:.5g}", flush=True)
        return True

    if args.eval_frequency:
        eval_envs = make_envs(SimpleNamespace(**vars(args) | {"num_envs": args.eval_episodes}))
        eval_envs.training = False
    model.learn(args.total_timesteps, evaluate_periodically if args.eval_frequency else None)


if __name__ == "__main__":
    main(*sys.argv[1:])

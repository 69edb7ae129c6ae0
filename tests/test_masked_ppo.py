"""masked_ppo.py never sends an illegal action, which `ActionMaskEnv.step` asserts. γ = 0.5."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import BaseEnv
from harness import (
    SCRIPTS,
    assert_close,
    build_agent,
    format_flags,
    make_settings,
    read_checkpoint,
    read_result,
    run_cli,
    set_constant_output,
    spy_on,
    to_float_tensor,
)
from test_policy_gradient import make_rollout

from tools import play
from tools.runs import load_run

MASKED = SCRIPTS["masked_ppo"]


class RotatingMaskEnv(BaseEnv):
    """Step t allows only action t % 3. The mask is a key of the observation."""

    def __init__(self):
        super().__init__("Dict(position=Box(0, 9, (1,)), action_mask=Box(0, 1, (3,), np.int8))", "Discrete(3)")

    def get_obs(self):
        return {"position": np.float32([self.step_count]), "action_mask": np.eye(3, dtype=np.int8)[self.step_count % 3]}

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.get_obs(), {}

    def step(self, action):
        self.step_count += 1
        return self.get_obs(), 0, False, False, {}


class MissingFinalMaskEnv(BaseEnv):
    """Has a constant observation, and is truncated after one step, whose info has no mask."""

    def __init__(self, obs):
        super().__init__(obs, "Discrete(3)")
        self.observation_space.seed(0)
        self.obs = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.obs, {"action_mask": [1, 0, 1]}

    def step(self, action):
        return self.obs, 1, False, True, {}


def train_on_masks(kwargs, **options):
    settings = make_settings(MASKED, "ActionMask", kwargs, **{"run_dir": "run"} | options)
    return run_cli(MASKED, *format_flags(settings | {"wrappers": {}}))


@pytest.mark.parametrize("source", ["info", "tuple", "method", "observation"])
def test_actions_are_legal_in_training_evaluation_and_play(source):
    for actions, async_envs in [("Discrete(4, start=3)", False), ("MultiDiscrete([2, 5, 3])", True)]:
        run_dir = f"async_{async_envs}"
        kwargs = {"actions": actions, "source": source}
        assert train_on_masks(kwargs, async_envs=async_envs, eval_frequency=20, run_dir=run_dir) is None
        assert read_result(run_dir)["step"] == 60
        for sample in (False, True):
            play.main(Path(run_dir), episodes=20, sample=sample)


def test_environment_detects_illegal_action_of_unmasked_ppo():
    settings = make_settings(SCRIPTS["ppo"], "ActionMask", {"actions": "Discrete(4)"})
    with pytest.raises(AssertionError, match="illegal"):
        run_cli(SCRIPTS["ppo"], *format_flags(settings))


def test_agent_learns_best_legal_action_and_accepts_explicit_mask():
    options = {"total_timesteps": 2000, "num_steps": 32, "learning_rate": 0.01, "eval_episodes": 10}
    assert train_on_masks({"actions": "Discrete(4, start=3)"}, **options) is None
    assert read_result()["eval_returns"] == [4] * 10
    _, _, env, agent = load_run("run")
    assert env.convert_action(agent.act(env.add_mask(env.convert_obs(0), [True, True, False, False]))) == 4


@pytest.mark.parametrize("async_envs", [False, True])
def test_invalid_mask_error_names_step_and_mask(async_envs):
    for fault, mask_text in [("missing", "mask None"), ("short", "expected 4"), ("empty", "[0 0 0 0]")]:
        kwargs = {"actions": "Discrete(4)", "fault": fault, "fault_step": 23}
        message = train_on_masks(kwargs, num_envs=1, async_envs=async_envs, run_dir=fault)
        assert "at step 23" in message
        assert mask_text in message
        assert read_checkpoint(fault)["step"] == 22


def test_missing_mask_error_suggests_ppo():
    message = run_cli(MASKED, "--env-id", "CartPole-v1")
    assert "action mask" in message
    assert "ppo.py" in message


def test_mask_must_allow_an_action_in_every_dimension():
    _, env, _ = build_agent(MASKED, kwargs={"actions": "MultiDiscrete([2, 3])"})
    with pytest.raises(MASKED.RunError, match="action mask"):
        env.add_mask(env.convert_obs(0), [0, 0, 1, 1, 1])


def test_frame_stack_uses_mask_of_newest_frame():
    env = MASKED.EnvAdapter(gym.wrappers.FrameStackObservation(RotatingMaskEnv(), 2), MASKED.Args())
    observations = [env.reset()[0], *(env.step(np.array([t % 3]))[0] for t in range(4))]
    assert_close(np.array(observations)[:, -3:], np.eye(3)[[0, 1, 2, 0, 1]])


@pytest.mark.parametrize("obs_space", ["Box(0, 1, (2,))", "Box(0, 255, (10, 10, 3), np.uint8)"])
def test_mask_is_network_input_only_with_observe_mask(obs_space):
    for observe_mask in (False, True):
        args = MASKED.Args(gamma=0.5, observe_mask=observe_mask)
        env = MASKED.EnvAdapter(MissingFinalMaskEnv(obs_space), args)
        MASKED.seed_everything(0)
        agent = MASKED.Agent(args, env.observation_space, env.action_space)
        torch.nn.init.normal_(agent.actor[-1].weight)
        obs = torch.as_tensor(env.reset()[0])[None]
        next_obs = torch.as_tensor(env.step(np.array([0]))[0])[None]
        assert not torch.equal(obs, next_obs)
        features = agent.encode_obs(obs)
        assert torch.equal(agent.actor(features), agent.actor(agent.encode_obs(next_obs))) != observe_mask
        fields = {"obs": obs[None], "action": torch.zeros(1, 1, 1, dtype=int), "next_obs": next_obs[None]}
        value_target = agent.make_batch(make_rollout(MASKED, [1], [0], [1], **fields)).value_target.item()
        assert math.isclose(value_target, 1 + 0.5 * agent.critic(features).item(), abs_tol=1e-6) != observe_mask


def test_masked_action_has_no_probability_entropy_or_gradient():
    *_, agent = build_agent(MASKED, kwargs={"obs": "Discrete(1)", "actions": "Discrete(3)"}, ent_coef=1)
    set_constant_output(agent.actor, [0, 50, 0])
    obs = to_float_tensor([[1, 1, 0, 1]])
    columns = to_float_tensor([[1], [0], [math.log(0.5)]])  # advantage, value_target and log_prob
    losses = agent.compute_losses(MASKED.Batch(obs, torch.tensor([[2]]), *columns))
    agent.compute_total_loss(losses).backward()
    assert_close(torch.stack([losses["entropy"], losses["approx_kl"]]), [math.log(2), 0])
    assert_close(agent.actor[-1].bias.grad, [0.5, 0, -0.5])
    set_constant_output(agent.actor, [0, 50, math.log(3)])
    counts = agent.select_action(obs.repeat(20_000, 1), sample=True).ravel().bincount()
    assert counts[1] == 0
    assert_close(counts / 20_000, [0.25, 0, 0.75], 0.02)


def test_minibatch_contains_mask_of_acting_step():
    with spy_on(MASKED.Agent, "update") as update:
        assert train_on_masks({"actions": "Discrete(4)"}, learning_rate=0.01) is None
    for batch in (call.args[1] for call in update.call_args_list):
        masks = batch.obs[:, -4:]
        assert masks.gather(1, batch.action).all()
        assert not masks.all(1).any()
        assert (batch.log_prob[masks.sum(1) == 1] == 0).all()

"""Exact values for REINFORCE, A2C, A3C and PPO. γ = 0.5."""

import copy
import math
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from harness import (
    accepts_spaces,
    assert_close,
    build_agent,
    has_action_mask,
    has_field,
    is_deterministic,
    is_state_equal,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    read_scalar,
    run_training,
    set_constant_output,
    spy_on,
    to_float_tensor,
    uses_rollouts,
)
from torch.distributions import Bernoulli, Categorical, Normal


class RandomObservation(gym.ObservationWrapper):
    """Replaces each observation with uniform noise near 1000, so that every rollout changes the statistics."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(990, 1000, (2,))

    def observation(self, obs):
        return np.float32(self.np_random.uniform(990, 1000, 2))


def to_column(values):
    return to_float_tensor(values)[:, None]


def make_rollout(script, reward, terminated, done, **fields):
    columns = {"reward": to_column(reward), "terminated": to_column(terminated), "done": to_column(done)}
    return script.Rollout(**dict.fromkeys(script.Rollout._fields) | columns | fields)


@parametrize_by_name("reinforce")
def test_returns_exclude_earlier_rewards(script):
    *_, agent = build_agent(script)
    rollout = script.Rollout(None, None, to_float_tensor([1, 0, 8, 100]), to_float_tensor([0, 0, 1, 1]))
    assert_close(agent.compute_returns(rollout), [3, 4, 8, 100])


@parametrize_by_name("reinforce")
def test_reinforce_updates_on_complete_episodes_and_truncates_long_ones(script):
    with spy_on(script.Agent, "update") as update:
        run_training(script, batch_size=7, total_timesteps=20, run_dir="complete")
        run_training(script, kwargs={"length": 99}, batch_size=1, max_episode_steps=3, total_timesteps=3)
    assert [call.args[1].done.tolist() for call in update.call_args_list] == [[0, 0, 0, 0, 1] * 2] * 2 + [[0, 0, 1]]


@parametrize_by_name("reinforce")
def test_reinforce_updates_on_episode_longer_than_run(script):
    with spy_on(script.Agent, "update") as update:
        run_training(script, kwargs={"length": 99})
    assert update.call_count == 1


@parametrize_implementations("Agent.compute_gae", "compute_discounted_cumsum", having="gae_lambda")
def test_gae_distinguishes_termination_from_truncation(script):
    *_, agent = build_agent(script, gae_lambda=0.5)
    for terminated, expected in [(1, [0.75, 1, 3.5]), (0, [1.125, 2.5, 3.5])]:
        rollout = make_rollout(script, [1, 2, 4], [0, terminated, 0], [0, 1, 0])
        assert_close(agent.compute_gae(rollout, to_column([1, 1, 1]), to_column([1, 3, 1]))[:, 0], expected)


@parametrize_by_name("a2c", "a3c", "ppo", "masked_ppo")
def test_bootstrap_value_is_discounted_by_distance(script):
    *_, agent = build_agent(script, "Counter", gae_lambda=1, normalize_obs=False)
    agent.critic = torch.nn.Identity()  # V(s) = s
    action_mask = [1, 1] if has_action_mask(script) else []
    obs = to_float_tensor([[[state, *action_mask]] for state in (5, 6, 7, 8)])
    fields = {"obs": obs[:-1], "next_obs": obs[1:], "action": torch.zeros(3, 1, 1, dtype=int)}
    batch = agent.make_batch(make_rollout(script, [1, 1, 1], [0] * 3, [0] * 3, **fields))
    assert_close(batch.value_target, [2.75, 3.5, 5])
    assert_close(batch.advantage, [-2.25, -2.5, -2])


@parametrize_scripts(uses_rollouts)
def test_rollout_contains_no_reset_step(script):
    with spy_on(script.Agent, "make_batch") as make_batch:
        run_training(script, "Counter", num_steps=6, total_timesteps=12, normalize_rewards=False)
    agent, rollout = make_batch.call_args.args
    assert rollout.reward.sum() == 12
    assert not rollout.terminated.any()
    assert_close(rollout.obs[:, 1, 0], [0, 1, 2] * 2)
    assert_close(rollout.next_obs[:, 1, 0], [1, 2, 3] * 2)
    assert {agent.normalizer.obs(rollout.obs).dtype, rollout.reward.dtype} == {torch.float32}
    assert not any(tensor.requires_grad for tensor in agent.make_batch(rollout))
    assert [score for _, score in read_scalar("charts/episodic_return")] == [3, 3, 3, 3]


@parametrize_by_name("a3c")
def test_worker_updates_shared_parameters_from_real_steps(script):
    args, _, shared = build_agent(script, "Counter", num_steps=6)
    initial_state = copy.deepcopy(shared.critic.state_dict())
    with script.Worker(args, shared) as worker, spy_on(script.Agent, "make_batch") as make_batch:
        _, episodes = worker.learn(0)
    assert_close(make_batch.call_args.args[1].next_obs.flatten(), [1, 2, 3] * 2)
    assert episodes == [(3, 3, {})] * 2
    assert is_state_equal(worker.agent.critic.state_dict(), initial_state)
    assert not is_state_equal(shared.critic.state_dict(), initial_state)


@parametrize_by_name("a3c")
def test_workers_share_optimizer_state(script):
    checkpoint = read_checkpoint(run_training(script, total_timesteps=2000, num_envs=2))
    assert 380 <= checkpoint["agent.optimizer"]["state"][0]["step"] <= 401  # without a lock, increments can be lost


@parametrize_implementations("Gaussian", "Categorical")
def test_distributions_match_torch_distributions(script):
    references = {  # from the actor's outputs to the distribution of each action dimension
        "Box(0, 1, (2,))": lambda x: [Normal(x[:, 0], 0.5), Normal(x[:, 1], 0.5)],
        "Discrete(3)": lambda x: [Categorical(logits=x)],
        "MultiDiscrete([2, 3])": lambda x: [Categorical(logits=x[:, :2]), Categorical(logits=x[:, 3:])],
        "MultiBinary(2)": lambda x: [Bernoulli(logits=x[:, 1] - x[:, 0]), Bernoulli(logits=x[:, 3] - x[:, 2])],
    }
    for actions, make_references in references.items():
        *_, agent = build_agent(script, kwargs={"actions": actions}, start_std=0.5)
        outputs = torch.randn(1, agent.policy.size).repeat(20_000, 1)
        action = agent.policy.select_action(outputs, sample=True).detach()
        log_prob, entropy = agent.policy.compute_log_prob_and_entropy(outputs, action)
        parts = make_references(outputs)
        assert_close(log_prob, sum(part.log_prob(action[:, i].float()) for i, part in enumerate(parts)).numpy())
        assert_close(entropy, sum(part.entropy().mean() for part in parts).numpy())
        assert_close(-log_prob.mean(), entropy.item(), 0.03)  # holds if the samples follow the distribution


@parametrize_implementations("Agent.select_action", where=lambda s: not has_action_mask(s), having="start_std")
def test_sampled_action_follows_policy(script):
    def select_actions(actions, actor_outputs, sample):
        *_, agent = build_agent(script, kwargs={"actions": actions}, start_std=0.5)
        set_constant_output(agent.actor, actor_outputs)
        if has_field(script, "memory_size"):
            agent.eval_lstm_state = agent.eval_lstm_state.repeat(20_000, 1, 1)
        return agent.select_action(torch.zeros(20_000, 4), sample)[:, 0]

    probs = [0.1, 0.6, 0.3]
    assert_close(select_actions("Discrete(3)", np.log(probs), True).bincount() / 20_000, probs, 0.02)
    assert select_actions("Discrete(3)", np.log(probs), False).unique().tolist() == [1]
    assert_close(torch.stack(torch.std_mean(select_actions("Box(0, 1, (1,))", [0.3], True))), [0.5, 0.3], 0.02)
    assert_close(select_actions("Box(0, 1, (1,))", [0.3], False).unique(), [0.3])


@parametrize_by_name("a2c", "a3c")
def test_a2c_total_loss_is_exact(script):
    *_, agent = build_agent(script, ent_coef=0.1, vf_coef=0.5)
    set_constant_output(agent.actor, [0, 0])
    set_constant_output(agent.critic, [1])
    batch = script.Batch(torch.eye(4)[:2], torch.tensor([[0], [1]]), to_float_tensor([1, 3]), to_float_tensor([1, 5]))
    assert_close(agent.compute_total_loss(agent.compute_losses(batch)), 2 * math.log(2) + 0.5 * 8 - 0.1 * math.log(2))


@parametrize_scripts(having="clip_coef")
def test_policy_loss_clips_ratio(script):
    _, env, agent = build_agent(script, clip_coef=0.2)
    set_constant_output(agent.actor, [0, 0])
    obs = torch.ones(1, *env.observation_space.shape)
    lstm_fields = [torch.zeros(1, 2, 8), torch.tensor([True])] if has_field(script, "memory_size") else []
    for ratio, advantage, objective in [(2, 1, 1.2), (2, -1, -2), (0.5, 1, 0.5), (0.5, -1, -0.8), (1.1, 1, 1.1)]:
        columns = to_column([advantage, 0, math.log(0.5 / ratio)])  # advantage, value_target and log_prob
        losses = agent.compute_losses(script.Batch(obs, torch.tensor([[0]]), *columns, *lstm_fields))
        assert_close(losses["policy_loss"], -objective)
        assert_close(losses["approx_kl"], ratio - 1 - math.log(ratio))
        assert losses["clipfrac"] == (ratio != 1.1)


@parametrize_by_name("ppo")
def test_explained_variance_is_logged(script):
    columns = to_float_tensor([[1, -1], [2, -2], [0, 0]])  # advantage, value_target and log_prob
    batch = script.Batch(torch.zeros(2, 4), torch.zeros(2, 1, dtype=int), *columns)
    with mock.patch.object(script.Agent, "make_batch", return_value=batch):
        run_training(script, total_timesteps=10)
    assert_close(read_scalar("losses/explained_variance")[0][1], 0.75)
    assert read_scalar("losses/clipfrac")


@parametrize_scripts(having="clip_coef")
def test_first_ratio_is_one_for_policy_that_acted(script):
    """`Batch.log_prob` equals the log-probability at acting time, and the first minibatch reproduces it."""
    is_discrete = has_action_mask(script)
    policy_class = script.Categorical if is_discrete else script.Gaussian
    select_action, make_batch = policy_class.select_action, script.Agent.make_batch
    acting_log_probs, batches = [], []

    def record_log_prob(policy, outputs, sample):
        action = select_action(policy, outputs, sample)
        if sample:
            reference = Categorical(logits=outputs[:, None]) if is_discrete else Normal(outputs, policy.log_std.exp())
            acting_log_probs.append(reference.log_prob(action).sum(1).numpy())
        return action

    def record_batch(agent, rollout):
        batches.append(make_batch(agent, rollout))
        return batches[-1]

    env, actions = ("ActionMask", "Discrete(4)") if is_discrete else ("MixedTermination", "Box(0, 1, (2,))")
    wrappers = {f"{__name__}:RandomObservation": {}}
    with (
        mock.patch.object(policy_class, "select_action", record_log_prob),
        mock.patch.object(script.Agent, "make_batch", record_batch),
        spy_on(script.Run, "log_losses") as log_losses,
    ):
        run_training(script, env, {"actions": actions}, wrappers=wrappers, start_std=3, learning_rate=0.01)

    expected = np.reshape(acting_log_probs, (6, 5, 2))  # [rollouts, T, N]
    if has_field(script, "memory_size"):  # its rows are ordered by environment
        expected = expected.swapaxes(1, 2)
    assert_close(torch.stack([batch.log_prob for batch in batches]), expected.reshape(6, 10), 1e-5)
    approx_kls = [call.args[1]["approx_kl"] for call in log_losses.call_args_list if "approx_kl" in call.args[1]]
    assert max(approx_kls[::4]) < 1e-7 < max(approx_kls)  # 4 updates per rollout
    assert max(batch.action.max() for batch in batches) > 1  # a Gaussian action is stored unclipped


@parametrize_scripts(having="start_std")
def test_single_step_batch_keeps_parameters_finite(script):
    options = {"batch_size": 1, "num_envs": 1, "num_steps": 2 if has_field(script, "clip_coef") else 1}
    state = read_checkpoint(run_training(script, kwargs={"length": 1}, total_timesteps=10, **options))["agent"]
    assert all(tensor.isfinite().all() for tensor in state.values())


@parametrize_implementations("train", where=lambda script: hasattr(script, "Rollout") and is_deterministic(script))
def test_learning_rate_is_that_of_rollout_start(script):
    with spy_on(script, "set_learning_rate") as set_learning_rate:
        run_training(script, total_timesteps=20, learning_rate=0.01)
    assert_close([call.args[1] for call in set_learning_rate.call_args_list], [0.01, 0.005])


@parametrize_implementations("train", having="async_envs")
def test_adjacent_seeds_share_no_initial_observation(script):
    env_id = "CartPole-v1" if accepts_spaces(script, actions="Discrete(2)") else "Pendulum-v1"
    options = {"env_id": env_id, "env_kwargs": {}, "num_envs": 4, "num_steps": 2, "learning_starts": 0}
    reset = script.EnvAdapter.reset
    observations = []

    def record_obs(env, **kwargs):
        obs, info = reset(env, **kwargs)
        observations.append(obs.tobytes())
        return obs, info

    with (
        mock.patch.object(script.EnvAdapter, "reset", record_obs),
        mock.patch.object(script, "evaluate", return_value=[0.0]),
    ):
        for seed in (0, 1):
            run_training(script, total_timesteps=8, seed=seed, run_dir=f"seed{seed}", **options)
    assert len(set(observations)) == len(observations) == 8

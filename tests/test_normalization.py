"""Learning is independent of the environment's units, and the statistics are saved with the agent. γ = 0.5."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    LEARNING,
    ROOT,
    SCRIPTS,
    UNNORMALIZED,
    assert_close,
    build_agent,
    has_field,
    is_state_equal,
    make_adapter,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    read_checkpoint,
    read_result,
    read_scalar,
    run_python,
    run_training,
    spy_on,
    to_float_tensor,
)
from test_policy_gradient import make_rollout

from tools.runs import load_run

PRINT_ACTION = f"""
import sys
sys.path.append({str(ROOT)!r})
from tools.runs import load_run
_, _, env, agent = load_run("run")
print(agent.act(env.reset()[0]).item())
"""


def make_running_mean_std(script, obs):
    space = make_adapter(script, obs).observation_space
    return script.Normalizer(script.Args(normalize_obs=True), space).obs


@parametrize_implementations("RunningMeanStd")
def test_running_mean_std_is_exact_at_any_scale(script):
    torch.manual_seed(0)
    samples = (torch.randn(100, 3) + 200) * to_float_tensor([1e-6, 1, 1e6])
    statistics = make_running_mean_std(script, "Box(0, 1, (3,))")
    for batch in samples.split([1, 39, 60]):
        statistics.update(batch)
    assert_close(statistics(samples).mean(0), [0, 0, 0], 1e-3)
    assert_close(statistics(samples).std(0, correction=0), [1, 1, 1], 1e-3)


@parametrize_implementations("RunningMeanStd")
def test_constant_feature_is_ignored_until_it_varies(script):
    torch.manual_seed(0)
    samples = to_float_tensor([[0, 0.1, 101_325.7]]).repeat(77, 1)
    statistics = make_running_mean_std(script, "Box(0, 1, (3,))")
    for _ in range(3):
        statistics.update(samples)
    for moved_samples in (samples, samples + 1e-6, samples * 1.0001, samples + 5):
        assert_close(statistics(moved_samples), np.zeros((77, 3)), 1e-9)
    varying_samples = samples + torch.randn(77, 3)
    statistics.update(varying_samples)
    assert_close(statistics(varying_samples).std(0), [2, 2, 2], 0.1)  # a quarter of the samples vary


@parametrize_implementations("RunningMeanStd")
def test_outlier_observation_does_not_inflate_std(script):
    torch.manual_seed(0)
    samples = torch.randn(128, 2)
    samples[:, 1] = 0
    samples[:3] = 1e9  # the second feature is a rare event, not an outlier of a signal
    statistics = make_running_mean_std(script, "Box(0, 1, (2,))")
    statistics.update(samples)
    assert statistics.std[0] < 10
    assert statistics(samples)[0, 1] > 6


@parametrize_implementations("RunningMeanStd")
def test_float64_observation_is_centered_before_the_cast(script):
    samples = 5.7e6 + torch.tensor([[-0.01], [0.01]], dtype=torch.double)
    assert make_adapter(script, "Box(0, 1e7, (1,), float)").convert_obs(samples[0].numpy()) == samples[0].item()
    assert make_adapter(script, "Box(0, 1e7, (1,), float)", device="mps").observation_space.dtype == np.float32
    statistics = make_running_mean_std(script, "Box(0, 1e7, (1,), float)")
    statistics.update(samples)
    assert statistics(samples).dtype == torch.float32
    assert_close(statistics(samples), [[-1], [1]])


@parametrize_implementations("RunningMeanStd", where=lambda script: hasattr(script, "ObsSpace"))
def test_image_statistics_are_per_channel(script):
    torch.manual_seed(0)
    images = torch.rand(5, 2, 8, 9) * to_float_tensor([1, 1000])[:, None, None]
    statistics = make_running_mean_std(script, "Box(0, 1, (2, 8, 9))")
    statistics.update(images.flatten(1))
    for channel in range(2):
        assert_close(statistics.mean.view(2, 8, 9)[channel] / images[:, channel].mean(), np.ones((8, 9)))
        assert_close(statistics.std.view(2, 8, 9)[channel] / images[:, channel].std(correction=0), np.ones((8, 9)))


def fill_buffer(script, args, env, rewards, terminated=False, obs=0):
    """Assigns the columns directly, as a copy that reads its data from a file does."""
    buffer = script.ReplayBuffer(replace(args, buffer_size=len(rewards)), env.observation_space, env.action_space)
    buffer.columns.reward[:] = rewards
    buffer.columns.terminated[:] = terminated
    buffer.columns.obs[:] = obs
    buffer.count = len(rewards)
    return buffer


def scale_rewards(script, rewards, terminated=False):
    args, env, agent = build_agent(script, normalize_obs=False, normalize_rewards=True, return_size=1)
    if has_field(script, "buffer_size"):
        buffer = fill_buffer(script, args, env, rewards, terminated)
        return agent.normalizer(buffer.gather(np.arange(len(rewards))), buffer).reward
    terminated = np.broadcast_to(terminated, len(rewards)).tolist()
    return agent.normalizer(make_rollout(script, list(rewards), terminated, terminated)).reward.flatten()


scaling_implementations = parametrize_implementations("Normalizer", where=lambda script: script.__name__ != "reinforce")


@scaling_implementations
def test_rewards_are_divided_by_magnitude_of_returns(script):
    assert_close(scale_rewards(script, [2, -2]), [0.5, -0.5])  # the horizon is 1 / (1 − γ) = 2
    assert_close(scale_rewards(script, [2e-9, 2e-9], terminated=True), [1, 1])
    assert_close(scale_rewards(script, [3, 1], terminated=[0, 1]), [3 / (2 / 0.75), 1 / (2 / 0.75)])
    assert_close(scale_rewards(script, [0] * 9999 + [5])[-1], 10)
    assert_close(scale_rewards(script, [0, 0]), [0, 0])
    assert_close(scale_rewards(script, [1] * 100 + [1e-6])[0], 0.505)  # the last row is not a block of its own


@scaling_implementations
def test_outlier_reward_is_clipped_until_it_recurs(script):
    for outlier_rows in ([0], [500], range(290, 320), range(0, 900, 100)):
        rewards = np.ones(2000)
        rewards[outlier_rows] = -1e6
        assert_close(
            scale_rewards(script, rewards), np.where(rewards == 1, 0.5, -5 * getattr(script.Args, "n_step", 1))
        )
    rewards[900] = -1e6  # its tenth block
    scaled_rewards = scale_rewards(script, rewards)
    assert (scaled_rewards[0] / scaled_rewards[1]).item() == pytest.approx(-1e6)
    assert_close(scaled_rewards[0], -10)


@parametrize_by_name("a2c")
def test_outlier_in_first_rollout_is_forgotten(script):
    *_, agent = build_agent(script, normalize_obs=False)
    for rewards in ([1, -1e6], [1, 1]):
        rollout = agent.normalizer(make_rollout(script, rewards, [0, 0], [0, 0]))
    assert_close(rollout.reward, [[0.5], [0.5]])


@parametrize_implementations("Normalizer", having="buffer_size")
def test_observation_statistics_follow_relabeled_batches(script):
    args, env, agent = build_agent(script, kwargs={"obs": "Box(0, 1, (1,))"}, normalize_obs=True)
    buffer = fill_buffer(script, args, env, [1, 1], obs=7)  # one fixed goal
    batch = agent.normalizer(buffer.gather(np.arange(2))._replace(obs=to_float_tensor([[3], [5]])), buffer)
    assert_close(batch.obs, [[-1], [1]])


@pytest.mark.parametrize(
    ("mean", "std", "reward", "expected"),
    [
        (1.22, 0.019, 0.9, (False, False)),  # Hopper's height
        (0, 12, 15, (False, False)),  # a fast HalfCheetah
        (0, 1, 0, (False, False)),
        (294, 3, 1, (True, False)),
        (20, 0.01, 1e-3, (True, True)),
        (0, 1e-4, 1e4, (True, True)),
        (0, 1, 1e-3, (False, True)),
    ],
)
@parametrize_by_name("td3")
def test_only_badly_scaled_data_is_normalized(script, mean, std, reward, expected, capsys):
    args, env, agent = build_agent(script, kwargs={"obs": "Box(0, 1, (3,))"}, gamma=0.99)
    obs = np.zeros((256, 3))  # the second feature is constant, and the third a rare event
    obs[:, 0] = np.random.normal(mean, std, 256)
    obs[0, 2] = 0.01
    buffer = fill_buffer(script, args, env, [reward] * 256, obs=obs)
    raw_batch = buffer.gather(np.arange(256))
    batch = agent.normalizer(raw_batch, buffer)
    assert (not batch.obs.equal(raw_batch.obs), not batch.reward.equal(raw_batch.reward)) == expected
    assert capsys.readouterr().out == "Normalize observations: {}, rewards: {}\n".format(*expected)
    state = agent.state_dict()
    assert (state["normalizer.obs.is_enabled"], state["normalizer.scales_rewards"]) == expected


@parametrize_by_name("td3")
def test_no_batch_has_a_huge_observation(script):
    with spy_on(script.Agent, "update") as update:
        run_training(script, "Reach", {"growth_step": 35})
    batches = [call.args[1] for call in update.call_args_list]
    assert batches[0].obs.abs().max() <= 0.2
    assert max(torch.cat([batch.obs, batch.next_obs]).abs().max() for batch in batches) <= 300  # raw, 2,000


@pytest.mark.parametrize(
    ("name", "env_id"), [("ddpg", "Ant-v4"), ("td3", "HalfCheetah-v4"), ("sac", "Hopper-v4"), ("td7", "Walker2d-v4")]
)
def test_default_run_on_mujoco_is_unnormalized(name, env_id):
    options = {"env_id": env_id, "env_kwargs": {}, "total_timesteps": 1110, "learning_starts": 1000}
    options |= {"buffer_size": 2000, "batch_size": 256, "eval_episodes": 1}
    default = read_checkpoint(run_training(SCRIPTS[name], **options))["agent"]
    raw = read_checkpoint(run_training(SCRIPTS[name], **options, **UNNORMALIZED, run_dir="raw"))["agent"]
    assert all(key.startswith("normalizer.") for key in raw if not is_state_equal(default[key], raw[key]))


@pytest.mark.parametrize("kwargs", [{"fault": "reward"}, {"fault": "observation"}, {"offset": 5.7e6}], ids=str)
@parametrize_by_name("dqn", "td3", "ppo")
def test_agent_learns_despite_outlier_or_offset(script, kwargs):
    directory = run_training(script, "Reach", kwargs, **LEARNING)
    _, args, env, agent = load_run(directory, fault=None, constant=1e-6)
    assert np.mean(script.evaluate(args, agent, env)) > -5


@parametrize_by_name("dqn", "sac", "ppo")
def test_init_from_adapts_to_other_reward_scale(script):
    run_training(script, "Reach", {"reward_scale": 1000}, **LEARNING, run_dir="source")
    options = LEARNING | {"total_timesteps": 3000, "init_from": "source"}  # the opposite policy takes time to unlearn
    directory = run_training(script, "Reach", {"reward_scale": -1e-3}, **options)
    assert np.mean(read_result(directory)["eval_returns"]) * 1e3 > 15  # now the bounds are best, and 20 is the maximum


@parametrize_by_name("per_dqn")
def test_priorities_follow_reward_scale(script):
    sampler = script.PrioritizedSampler(script.Args(buffer_size=40, alpha=0.5))
    sampler.rescale(8)
    sampler.update(np.array([0, 39]), to_float_tensor([4, 16]))
    sampler.rescale(2)
    assert_close(
        [sampler.max_priority, *sampler.tree.levels[0].take([0, 39]), sampler.tree.levels[-1].sum()], [4, 1, 2, 3]
    )


@parametrize_by_name("td7")
def test_value_bounds_follow_reward_scale(script):
    *_, agent = build_agent(script)
    agent.rescale_bounds(25)
    agent.running_target_bounds.copy_(to_float_tensor([-25, 100]))
    agent.update_targets()
    agent.rescale_bounds(1)
    assert_close(torch.stack([agent.running_target_bounds, agent.value_clip_bounds]), [[-1, 4], [-1, 4]])


@parametrize_implementations("train", "Normalizer", having="buffer_size")
def test_only_sampled_batches_are_normalized(script):
    with spy_on(script.Agent, "update") as update:
        run_training(script, kwargs={"obs": "Box(1e4, 2e4, (2,))", "reward": 1e5}, learning_starts=50, gamma=0.5)
    obs, _, reward, next_obs, *_ = read_checkpoint()["buffer"]["columns"]
    assert min(obs.min(), next_obs.min()) >= 1e4
    assert (reward == 1e5).all()
    assert {score for _, score in read_scalar("charts/episodic_return")} == {5e5} == set(read_result()["eval_returns"])
    batch = update.call_args.args[1]
    assert batch.obs.abs().max() <= 10
    assert batch.next_obs.abs().max() <= 10
    assert 0.1 < batch.reward.mean() / script.Args.return_size < 1


@parametrize_implementations("Normalizer")
def test_agent_learns_at_any_observation_and_reward_scale(script):
    total_timesteps = 1200 if has_field(script, "tau") else 800  # a continuous action takes longer to converge
    for reward_scale in (1e-4, 1e4):
        options = LEARNING | {"total_timesteps": total_timesteps, "run_dir": f"run{reward_scale}"}
        result = read_result(run_training(script, "ContextualBandit", {"reward_scale": reward_scale}, **options))
        assert result["eval_returns"] == pytest.approx([reward_scale] * 20)


@pytest.mark.parametrize(
    ("name", "form", "total_timesteps"),
    [
        ("dqn", "codes", 800),
        ("dqn", "vector_cue", 2400),  # one informative scalar and 100 pixels of noise
        ("ppo", "depth", 800),
        ("ppo", "stack", 800),
        ("pqn", "floats", 800),
        ("pqn", "dict", 800),
    ],
)
def test_agent_learns_from_unprocessed_images(name, form, total_timesteps):
    options = LEARNING | {"total_timesteps": total_timesteps, "learning_rate": 1e-3, "threads": 1}
    result = read_result(run_training(SCRIPTS[name], "ContextualBandit", {"form": form}, **options))
    assert result["eval_returns"] == [1] * 20


@parametrize_implementations("Normalizer", "Agent.select_action", having="normalize_obs")
def test_statistics_are_saved_and_constant_in_evaluation(script):
    saved_state = read_checkpoint(run_training(script, "Counter", {"offset": 1000}, learning_starts=50))["agent"]
    assert_close(saved_state["normalizer.obs.mean"][0], 1001, 0.5)
    args, env, agent = build_agent(script, "Counter", {"offset": 1000})
    agent.load_state_dict(saved_state)
    script.evaluate(args, agent, env)
    assert is_state_equal(agent.state_dict(), saved_state)


@parametrize_by_name("td3")
def test_loaded_agent_selects_same_action_in_new_process(script):
    agents = []
    args = script.parse_args(make_flags(script, "Counter", {"offset": 1000}))
    script.train(args, lambda agent, _: agents.append(agent))
    Path("print_action.py").write_text(PRINT_ACTION, "utf-8")
    stdout, _ = run_python("print_action.py")
    assert float(stdout) == agents[0].act(np.float32([1000])).item()

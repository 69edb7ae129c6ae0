"""Replay buffers, episode boundaries, batched action selection and the PyTorch runtime settings."""

import copy
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import (
    UNNORMALIZED,
    assert_close,
    build_agent,
    get_default_actions,
    has_action_mask,
    has_field,
    has_network,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    run_training,
    spy_on,
)


def make_extra_fields(script):
    return [0] * (len(script.Batch._fields) - 5)


@parametrize_implementations("train", "ReplayBuffer", having="buffer_size")
def test_replay_contains_no_reset_transition(script):
    for capacity in (100, 4):
        with spy_on(script.Agent, "update") as update:
            options = {"buffer_size": capacity, "n_step": 1, "total_timesteps": 30, "run_dir": f"run{capacity}"}
            run_training(script, "Counter", **options, **UNNORMALIZED)
        batches = [call.args[1] for call in update.call_args_list]
        pairs = {tuple(row) for batch in batches for row in torch.cat([batch.obs, batch.next_obs], 1).tolist()}
        assert pairs == {(0, 1), (1, 2), (2, 3)}
        assert not any(batch.terminated.any() for batch in batches)
        assert torch.float64 not in {column.dtype for column in batches[0]}


@parametrize_implementations("ReplayBuffer")
def test_replay_buffer_stores_nonconsecutive_transitions(script):
    args, env, _ = build_agent(script, "Counter")
    buffer = script.ReplayBuffer(args, env.observation_space, env.action_space)
    for obs in (0, 100):  # with no episode boundary between them
        transition = [obs], 0, 0, [obs + 1], False, *make_extra_fields(script)
        buffer.add(*([[value] for value in transition] if has_field(script, "num_envs") else transition))
    batch = buffer.gather(np.arange(2))
    assert_close(torch.cat([batch.obs, batch.next_obs], 1), [[0, 1], [100, 101]])


@parametrize_implementations("FrameBuffer", "Batch", where=lambda script: hasattr(script, "FrameBuffer"))
@pytest.mark.parametrize("capacities", [(1, 2, 4), (7, 50)], ids=["within_one_stack", "several_stacks"])
def test_frame_buffer_reconstructs_stacks(script, capacities):
    """Covers resets, discontinuities, wraparound and reloading, with frames that often repeat."""
    for capacity in capacities:
        options = {"buffer_size": capacity, "wrappers": {"TimeLimit": {"max_episode_steps": 999}}}
        args, probe, _ = build_agent(script, kwargs={"obs": "Box(0, 255, (8, 8), np.uint8)"}, **options)
        rng = np.random.default_rng(0)
        sample_frame = lambda _, rng=rng: np.full((8, 8), rng.integers(3), np.uint8)
        frame_env = gym.wrappers.TransformObservation(probe.env, sample_frame, None)
        env = script.EnvAdapter(gym.wrappers.FrameStackObservation(frame_env, 4), args)
        buffer = script.FrameBuffer(args, env.observation_space, env.action_space)
        assert buffer.frames.shape == (capacity, 64)
        expected_pairs = {}
        obs, _ = env.reset()
        for step in range(300):
            next_obs = env.step(0)[0] + np.uint8(step < 200 and rng.random() < 0.05)
            buffer.add(obs, 0, 0, next_obs, False, *make_extra_fields(script))
            expected_pairs[step % capacity] = obs, next_obs
            if rng.random() < 0.05:
                state = buffer.state_dict()
                buffer = script.FrameBuffer(args, env.observation_space, env.action_space)
                buffer.load_state_dict(state)
            obs = env.reset()[0] if step < 200 and rng.random() < 0.2 else next_obs
            batch = buffer.gather(np.array(list(expected_pairs)))
            assert np.array_equal(torch.stack([batch.obs, batch.next_obs], 1), list(expected_pairs.values()))
        assert len(buffer.full_pairs) <= 4  # within an episode, only the oldest rows need more than one frame


def compute_state_value(script, agent):
    """Returns the agent's value estimate for the only observation of Discrete(1)."""
    obs = torch.ones(1, 1)
    if not has_network(script):
        return agent.q.max()
    if has_field(script, "memory_size"):
        return agent.critic(agent.encode_obs(obs, agent.eval_lstm_state)[0])
    if has_field(script, "gae_lambda"):
        return agent.critic(obs)
    if has_field(script, "q_lambda"):
        return agent.compute_q(obs).max()
    if has_field(script, "embedding_size"):
        z_s = agent.fixed_encoder.encode_state(obs)
        action = agent.select_action(obs)
        return agent.critic.q1(obs, action, z_s, agent.fixed_encoder.encode_state_action(z_s, action))
    if hasattr(agent, "q"):
        return getattr(agent.q, "compute_mean", agent.q)(obs).max()
    inputs = [obs] if script.__name__ == "sac_discrete" else [obs, agent.select_action(obs)]
    return getattr(agent.critic, "q1", agent.critic)(*inputs).max()


@parametrize_scripts(lambda script: not has_field(script, "max_episode_steps"))  # REINFORCE learns no value
def test_td_target_bootstraps_on_truncation(script):
    """One state with reward 1, and episodes of one step."""
    expected_values = {"truncated": 2, "terminated": 1}
    if script.__name__ in ("q_learning", "dqn", "td3", "ppo"):
        expected_values["both"] = 1
    options = UNNORMALIZED | {"start_alpha": 1e-9, "v_max": 4, "noise_scale": 0, "tau": 0.2, "num_steps": 2}
    options |= {"gamma": 0.5, "learning_rate": 0.02 if has_network(script) else 0.5, "total_timesteps": 400}
    if has_field(script, "embedding_size"):
        options["learning_rate"] = 0.005
    if has_field(script, "update_epochs"):
        options |= {"update_epochs": 1, "num_minibatches": 1}
    for end_type, expected in expected_values.items():
        kwargs = {"obs": "Discrete(1)", "length": 1, "end_type": end_type}
        with mock.patch.object(script.Run, "log_episode"):  # it would run at every step, and is slow
            checkpoint = read_checkpoint(run_training(script, kwargs=kwargs, run_dir=end_type, **options))
        *_, agent = build_agent(script, kwargs=kwargs, **options)
        agent.load_state_dict(checkpoint["agent"])
        assert_close(compute_state_value(script, agent.eval()).item(), expected, 0.1)


@parametrize_implementations("Agent.select_action", "Agent.act")
def test_select_action_on_batch_matches_act_per_row(script):
    kwargs = {"obs": "Box(990, 1000, (4,))" if has_network(script) else "Discrete(50)"}
    _, env, agent = build_agent(
        script,
        kwargs=kwargs | {"actions": get_default_actions(script, "Discrete(8)"), "length": 99},
        normalize_obs=True,
    )
    observations = np.array([env.reset()[0], *(env.step(env.action_space.sample())[0] for _ in range(31))])
    if has_action_mask(script):
        observations[:, -7:] = np.random.randint(2, size=(32, 7))  # action 0 stays legal
    if has_network(script):
        agent.normalizer.obs.update(torch.as_tensor(observations))
    for tensor in agent.parameters() if has_network(script) else [agent.table]:
        torch.nn.init.normal_(tensor, std=1 if tensor.ndim == 2 else 0.1)
    expected = np.array([copy.deepcopy(agent).act(obs) for obs in observations])  # each copy has a new LSTM state
    assert len(np.unique(expected)) > 1
    assert_close(agent.select_action(torch.as_tensor(observations)), expected, 1e-5)


@parametrize_by_name("td3")
def test_onednn_is_selected_only_for_large_networks_on_zen_5(script):
    for overrides, large_precision in [
        ({}, "bf16"),
        ({"avx512_bf16": False}, "none"),
        ({"avx_vnni": False}, "none"),
        ({"amx_bf16": True}, "none"),
    ]:
        capabilities = {"avx512_bf16": True, "avx_vnni": True} | overrides
        for hidden_sizes, expected in [((256, 256), large_precision), ((64, 64), "none")]:
            args, _, agent = build_agent(script, hidden_sizes=hidden_sizes)
            with (
                mock.patch("torch.cpu.get_capabilities", return_value=capabilities),
                script.configure_torch_runtime(args, agent),
            ):
                assert torch.backends.mkldnn.matmul.fp32_precision == expected


@parametrize_by_name("td3")
def test_onednn_multiplies_in_float32(script):
    args, _, agent = build_agent(script, hidden_sizes=(256, 256))
    a, b = torch.randn(2, 256, 256)
    with script.configure_torch_runtime(args, agent):
        if torch.backends.mkldnn.matmul.fp32_precision != "bf16":
            pytest.skip("oneDNN is not selected on this processor")
        assert_close(a @ b, (a.double() @ b.double()).numpy(), 1e-3)  # the error in bfloat16 would be 0.1

"""Exact values for TD7. γ = 0.5."""

import numpy as np
import torch
from harness import SCRIPTS, assert_close, build_agent, run_training, set_constant_output, spy_on, to_float_tensor
from test_actor_critic import find_changed_modules, make_batch, set_critic_outputs

TD7 = SCRIPTS["td7"]


def test_state_embedding_has_mean_absolute_value_one():
    assert_close(TD7.avg_l1_norm(to_float_tensor([[1, -3], [0, 0], [10, 10]])), [[0.5, -1.5], [0, 0], [1, 1]])
    *_, agent = build_agent(TD7)
    assert_close(agent.encoder.encode_state(torch.eye(4)).abs().mean(1), [1] * 4)


def test_encoder_loss_target_has_no_gradient():
    *_, agent = build_agent(TD7, embedding_size=2)
    set_constant_output(agent.encoder.state_encoder, [1, 3])
    # This output is independent of z_s, so state_encoder could get a gradient only through the target.
    set_constant_output(agent.encoder.state_action_encoder, [0.5, 3.5])
    loss = agent.compute_encoder_loss(make_batch(TD7, [0], [0]))
    loss.backward()
    assert_close(loss, 2)
    assert not agent.encoder.state_encoder[-1].bias.grad.any()
    assert agent.encoder.state_action_encoder[-1].bias.grad.any()


def test_next_value_is_clipped_to_bounds_of_last_target_update():
    *_, agent = build_agent(TD7, learning_rate=0)
    batch = make_batch(TD7, [1, 3], [0, 0])
    for critic in (agent.critic, agent.critic_target):
        set_critic_outputs(critic, [40], [60])
    for _ in range(2):
        assert_close(agent.compute_td_target(batch), [1, 3])  # value_clip_bounds starts as [0, 0]
        agent.update(batch, False)
    agent.update_targets()
    assert_close(agent.compute_td_target(batch), [2.5, 4.5])
    for first, second, expected in [(-9, 2, [1.5, 3]), (2.5, 2, [2, 3])]:
        set_critic_outputs(agent.critic_target, [first], [second])
        assert_close(agent.compute_td_target(make_batch(TD7, [1, 3], [0, 1])), expected)
    assert not agent.requires_grad_(True).compute_td_target(batch).requires_grad


def test_critic_loss_is_huber_and_priority_is_at_least_one():
    *_, agent = build_agent(TD7)
    set_critic_outputs(agent.critic, [0], [0.5])
    batch = make_batch(TD7, [0] * 3, [0] * 3)
    loss, priority = agent.compute_critic_loss(batch, torch.zeros(3, 8), to_float_tensor([0.5, 4, -2]))
    assert_close(loss, (0.125 + 3.5 + 1.5) / 3 + (0 + 3 + 2) / 3)
    assert_close(priority, [1, 4, 2.5])


def test_sampler_applies_alpha_and_gives_new_rows_current_max_priority():
    args, env, _ = build_agent(TD7, batch_size=5)
    sampler = TD7.PrioritizedSampler(args)
    buffer = TD7.ReplayBuffer(args, env.observation_space, env.action_space)
    buffer.count = 2
    sampler.sample_indices(buffer)
    sampler.update(np.arange(2), to_float_tensor([1, 32]))
    assert_close(sampler.sample_indices(buffer), [0, 1, 1, 1, 1])  # 32^0.4 = 4
    sampler.update(np.arange(2), to_float_tensor([1, 2**2.5]))
    sampler.recompute_max_priority()
    buffer.count = 3
    sampler.sample_indices(buffer)
    assert_close(sampler.tree.levels[0][0, :4], [1, 2, 2, 0])


def test_actor_loss_uses_mean_q_and_fixed_encoder():
    *_, agent = build_agent(TD7)
    batch = make_batch(TD7, [0], [0])
    z_s = torch.ones(1, 8)
    for critic in (agent.critic.q1, agent.critic.q2):
        torch.nn.init.zeros_(critic.project.weight)  # Q then depends on the action only through z_sa
    agent.compute_actor_loss(batch, z_s).backward()
    assert agent.actor.net[-1].bias.grad.any()
    assert all(parameter.grad is None for parameter in agent.encoder.parameters())
    set_critic_outputs(agent.critic, [6], [4])
    assert_close(agent.compute_actor_loss(batch, z_s), -5)


def test_update_changes_no_fixed_or_target_network():
    *_, agent = build_agent(TD7)
    batch = make_batch(TD7, [1], [1])
    assert find_changed_modules(agent, batch, update_actor=False) == {"encoder", "critic", "running_target_bounds"}
    assert find_changed_modules(agent, batch, update_actor=True) == {"encoder", "critic", "actor"}


def test_acting_target_and_encoder_loss_use_separate_encoders():
    *_, agent = build_agent(TD7)
    batch = make_batch(TD7, [1], [0])
    for method, argument, expected in [
        (agent.act, np.zeros(4, np.float32), agent.fixed_encoder),
        (agent.compute_td_target, batch, agent.fixed_encoder_target),
        (agent.compute_encoder_loss, batch, agent.encoder),
    ]:
        with spy_on(TD7.Encoder, "encode_state") as state, spy_on(TD7.Encoder, "encode_state_action") as state_action:
            method(argument)
        assert {call.args[0] for call in state.call_args_list + state_action.call_args_list} == {expected}


def test_target_update_copies_oldest_encoder_first():
    *_, agent = build_agent(TD7)
    encoders = agent.encoder, agent.fixed_encoder, agent.fixed_encoder_target
    for value, encoder in enumerate(encoders):
        set_constant_output(encoder.state_action_encoder, [value] * 8)
    agent.update_targets()
    assert [encoder.state_action_encoder[-1].bias[0] for encoder in encoders] == [0, 0, 1]


def test_target_network_frequency_counts_updates():
    with spy_on(TD7.Agent, "update_targets") as update_targets:
        run_training(TD7, learning_starts=0, train_frequency=2, target_network_frequency=3, total_timesteps=24)
    assert update_targets.call_count == 4

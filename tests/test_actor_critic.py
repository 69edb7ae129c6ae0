"""Exact values for DDPG, TD3 and the three SACs. γ = 0.5."""

import copy
import math
from unittest import mock

import numpy as np
import torch
from harness import (
    assert_close,
    build_agent,
    has_field,
    is_state_equal,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    run_training,
    set_constant_output,
    spy_on,
    to_float_tensor,
)
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def has_discrete_actions(script):
    return script.__name__ == "sac_discrete"


def make_batch(script, reward, terminated):
    obs = torch.zeros(len(reward), 4)
    action = torch.ones(len(reward), dtype=int) if has_discrete_actions(script) else torch.zeros(len(reward), 1)
    return script.Batch(obs, action, to_float_tensor(reward), obs, to_float_tensor(terminated))


def set_critic_outputs(critic, first, second):
    set_constant_output(getattr(critic, "q1", critic).net, first)
    if hasattr(critic, "q2"):
        set_constant_output(critic.q2.net, second)


def update_all_networks(script, agent, batch):
    agent.update(batch, *([True] if has_field(script, "policy_frequency") else []))


def find_changed_modules(agent, batch, update_actor):
    before = copy.deepcopy(agent.state_dict())
    agent.update(batch, update_actor)
    return {name.split(".")[0] for name, value in agent.state_dict().items() if not is_state_equal(value, before[name])}


@parametrize_by_name("ddpg", "td3", "sac", "fast_sac")
def test_td_target_uses_minimum_of_target_critics(script):
    *_, agent = build_agent(script, start_alpha=1e-20)
    batch = make_batch(script, [1, 1], [0, 1])
    set_critic_outputs(agent.critic_target, [4], [6])
    assert_close(agent.compute_td_target(batch), [3, 1])
    set_critic_outputs(agent.critic_target, [6], [4])
    assert_close(agent.compute_td_target(batch), [4 if script.__name__ == "ddpg" else 3, 1])


@parametrize_scripts(having="tau")
def test_critic_loss_is_mse_to_constant_target(script):
    *_, agent = build_agent(script)
    other_action = [100] if has_discrete_actions(script) else []
    set_critic_outputs(agent.critic, [*other_action, 0], [*other_action, 1])
    batch = make_batch(script, [1, 3], [1, 1])
    assert_close(agent.compute_critic_loss(batch), 5 if script.__name__ == "ddpg" else 5 + 2)
    assert not agent.requires_grad_(True).compute_td_target(batch).requires_grad


@parametrize_by_name("ddpg", "td3")
def test_actor_loss_uses_first_critic(script):
    *_, agent = build_agent(script)
    set_critic_outputs(agent.critic, [6], [4])
    assert_close(agent.compute_actor_loss(make_batch(script, [0], [0])), -6)


@parametrize_scripts(having="tau")
def test_update_trains_critics_on_their_loss_only_and_interpolates_targets(script):
    *_, agent = build_agent(script, tau=0.25)
    batch = make_batch(script, [1, 3], [1, 1])
    expected = copy.deepcopy(agent)
    expected.compute_critic_loss(batch).backward()
    expected.critic_optimizer.step()
    update_all_networks(script, agent, batch)
    assert is_state_equal(agent.critic.state_dict(), expected.critic.state_dict())
    old, new = expected.state_dict(), agent.state_dict()
    for name in (name for name in new if "_target" in name):
        assert_close(new[name], (0.75 * old[name] + 0.25 * new[name.replace("_target", "")]).numpy(), 1e-6)


@parametrize_by_name("td3", "td7")
def test_target_noise_is_clipped_and_differs_between_rows(script):
    *_, agent = build_agent(script, policy_noise=1, noise_clip=0.5)
    set_constant_output(agent.actor_target.net, [math.atanh(0.7)])
    with spy_on(script.TwinCritic, "forward") as forward:
        agent.compute_td_target(make_batch(script, [0] * 100, [0] * 100))
    actions = forward.call_args.args[2]
    assert_close(torch.stack(actions.aminmax()), [0.2, 1])
    assert len(actions.unique()) > 10


@parametrize_implementations("Agent.select_action", having="exploration_noise")
def test_sampled_action_has_clipped_gaussian_noise(script):
    *_, agent = build_agent(script, kwargs={"actions": "Box(2, 6, (2,))"}, exploration_noise=0.1)
    set_constant_output(agent.actor.net, [math.atanh(0.3), 20])
    action = agent.select_action(torch.zeros(20_000, 4), sample=True)
    assert_close(torch.stack(torch.std_mean(action[:, 0])), [0.1, 0.3], 0.005)
    assert action.max() == 1
    assert_close((action[:, 1] == 1).float().mean(), 0.5, 0.02)


@parametrize_by_name("td3", "fast_sac")
def test_actor_and_targets_change_on_every_second_update(script):
    with spy_on(script.Agent, "update") as update:
        run_training(script, learning_starts=0, train_frequency=2, total_timesteps=9, num_envs=1)
    assert [call.args[2] for call in update.call_args_list] == [False, True, False, True]
    *_, agent = build_agent(script)
    assert find_changed_modules(agent, make_batch(script, [1], [0]), update_actor=False) == {"critic"}


@parametrize_by_name("sac", "fast_sac")
def test_squashed_gaussian_has_exact_log_prob(script):
    for bound in (1, 100):
        *_, agent = build_agent(script, kwargs={"actions": f"Box(-{bound}, {bound}, (2,))"}, entropy_scale=1)
        assert agent.target_entropy == -2
        with mock.patch.object(torch, "randn_like", torch.zeros_like):
            set_constant_output(agent.actor.net, [0, 0, 0, 0])
            assert_close(agent.actor.sample(torch.zeros(1, 4))[1], [-1.8379])
            set_constant_output(agent.actor.net, [20, -20, 0, 0])
            assert_close(agent.actor.sample(torch.zeros(1, 4))[1], [-1.8379 + 2 * (40 - math.log(4))], 1e-3)
    set_constant_output(agent.actor.net, [0.3, -0.2, -1, -0.5])
    action, log_prob = agent.actor.sample(torch.zeros(9, 4))
    normal = Normal(to_float_tensor([0.3, -0.2]), to_float_tensor([-1, -0.5]).exp())
    assert_close(log_prob, TransformedDistribution(normal, TanhTransform()).log_prob(action.detach()).sum(1).numpy())


@parametrize_implementations("Agent.select_action", having="start_alpha")
def test_sampled_action_follows_sac_policy(script):
    obs = torch.zeros(20_000, 4)
    if has_discrete_actions(script):
        *_, agent = build_agent(script, kwargs={"actions": "Discrete(3)"})
        set_constant_output(agent.actor.net, np.log([0.1, 0.6, 0.3]))
        assert_close(agent.select_action(obs, sample=True).bincount() / len(obs), [0.1, 0.6, 0.3], 0.02)
        assert_close(agent.select_action(obs[:1]), [1])
    else:
        *_, agent = build_agent(script)
        set_constant_output(agent.actor.net, [0.3, math.log(0.5)])
        assert_close(torch.stack(torch.std_mean(agent.select_action(obs, sample=True).atanh())), [0.5, 0.3], 0.02)
        assert_close(agent.select_action(obs[:1]), [[math.tanh(0.3)]])


@parametrize_by_name("sac", "fast_sac")
def test_td_target_and_actor_loss_include_entropy(script):
    *_, agent = build_agent(script, start_alpha=2)
    set_constant_output(agent.actor.net, [0, 0])
    set_critic_outputs(agent.critic_target, [4], [6])
    set_critic_outputs(agent.critic, [5], [3])
    batch = make_batch(script, [1], [0])
    with mock.patch.object(torch, "randn_like", torch.zeros_like):
        assert_close(agent.compute_td_target(batch), [1 + 0.5 * (4 + 2 * 0.91894)])
        assert_close(torch.stack(agent.compute_actor_loss(batch)), [-3 - 2 * 0.91894, 0.91894])


@parametrize_scripts(having="start_alpha")
def test_alpha_is_trained_only_toward_target_entropy(script):
    batch = make_batch(script, [1], [0])
    for target_entropy in (-100, 100):
        *_, agent = build_agent(script)
        actor_loss, entropy = agent.compute_actor_loss(batch)
        actor_loss.backward()
        assert agent.log_alpha.grad is None
        assert not entropy.requires_grad
        agent.target_entropy = target_entropy
        initial_log_alpha = agent.log_alpha.item()
        update_all_networks(script, agent, batch)
        assert np.sign(agent.log_alpha.item() - initial_log_alpha) == np.sign(target_entropy)


@parametrize_by_name("sac_discrete")
def test_soft_value_sums_over_actions(script):
    *_, agent = build_agent(script, start_alpha=1)
    set_constant_output(agent.actor.net, [0, 0])
    for critic in (agent.critic, agent.critic_target):
        set_critic_outputs(critic, [1, 9], [9, 3])
    batch = make_batch(script, [1, 1], [0, 1])
    assert_close(agent.compute_td_target(batch), [1 + 0.5 * 2.6931, 1])
    assert_close(torch.stack(agent.compute_actor_loss(batch)), [-2.6931, 0.6931])


@parametrize_by_name("fast_sac")
def test_update_count_follows_steps_of_all_environments(script):
    """Updates cover the steps from learning_starts = 10 to the start of the last vector step."""
    for num_envs, train_frequency, update_count in [(4, 2, 23), (4, 3, 15), (2, 5, 9), (20, 1, 30)]:
        with spy_on(script.Agent, "update") as update:
            run_training(script, num_envs=num_envs, train_frequency=train_frequency, run_dir=f"run{update_count}")
        alternations = [[i % 2 == parity for i in range(update_count)] for parity in (0, 1)]
        assert [call.args[2] for call in update.call_args_list] in alternations


@parametrize_by_name("fast_sac")
def test_layer_norm_is_only_in_critics(script):
    *_, agent = build_agent(script)
    names = {name.split(".")[0] for name, layer in agent.named_modules() if isinstance(layer, torch.nn.LayerNorm)}
    assert names == {"critic", "critic_target"}


@parametrize_by_name("fast_sac")
def test_learning_rate_anneals_in_every_parameter_group(script):
    checkpoint = read_checkpoint(run_training(script, learning_rate=0.03))
    groups = [group for name in ("actor", "critic") for group in checkpoint[f"agent.{name}_optimizer"]["param_groups"]]
    assert_close([float(group["lr"]) for group in groups], [0.001] * 3, 1e-9)

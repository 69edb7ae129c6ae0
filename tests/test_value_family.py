"""Exact values for Q-learning and the DQN family. γ = 0.5."""

import math
from unittest import mock

import numpy as np
import torch
from harness import (
    UNNORMALIZED,
    assert_close,
    build_agent,
    has_field,
    has_network,
    is_state_equal,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    read_result,
    run_training,
    set_constant_output,
    spy_on,
    to_float_tensor,
)


def has_q_network(script):
    return hasattr(script, "QNetwork")


def make_batch(script, reward, terminated, action=0, discount=None):
    obs = torch.eye(4)[: len(reward)]
    n_step_fields = [None, to_float_tensor(discount)] if has_field(script, "n_step") else []
    actions = torch.full([len(reward)], action)
    return script.Batch(obs, actions, to_float_tensor(reward), obs, to_float_tensor(terminated), *n_step_fields)


def set_q_values(network, values):
    """Makes Q(s, ·) equal `values` for every observation. A dueling head has one more output, V."""
    is_dueling = network.head[-1].out_features > len(values)
    set_constant_output(network.head, [np.mean(values), *values] if is_dueling else values)


@parametrize_scripts(lambda script: has_q_network(script) and not has_field(script, "n_atoms"))
def test_td_target_is_exact_and_has_no_gradient(script):
    *_, agent = build_agent(script)
    set_q_values(agent.q, [5, 1])
    set_q_values(agent.q_target, [2, 8])
    is_double = script.__name__ in ("double_dqn", "d3qn")
    batch = make_batch(script, [1, 1], [0, 1])
    assert_close(agent.compute_td_target(batch), [2 if is_double else 5, 1])
    assert not agent.requires_grad_(True).compute_td_target(batch).requires_grad


@parametrize_scripts(lambda script: has_q_network(script) and not has_field(script, "alpha"))
def test_td_loss_is_huber_on_taken_action(script):
    *_, agent = build_agent(script, huber_delta=1)
    set_q_values(agent.q, [7, 0])
    assert_close(agent.compute_td_loss(make_batch(script, [0.5, 10], [1, 1], action=1)), (0.125 + 9.5) / 2)


@parametrize_by_name("dueling_dqn", "d3qn")
def test_dueling_mean_is_over_actions(script):
    *_, agent = build_agent(script)
    agent.q.head = torch.nn.Identity()
    assert_close(agent.q(to_float_tensor([[0, 1, 3], [0, 10, 30]])), [[-1, 1], [-10, 10]])


@parametrize_implementations("train", "Agent.update_target", where=has_q_network)
def test_target_update_is_independent_of_train_frequency(script):
    with spy_on(script.Agent, "update_target") as update_target:
        run_training(script, learning_starts=0, train_frequency=2, target_network_frequency=3, total_timesteps=12)
    assert update_target.call_count == 4
    state = read_checkpoint()["agent"]
    assert all(is_state_equal(state[name], state["q_target" + name[1:]]) for name in state if name.startswith("q."))


@parametrize_implementations("train", "linear_schedule", having="start_e")
def test_epsilon_decays_linearly(script):
    method_name = "select_action" if has_network(script) else "act"
    method = getattr(script.Agent, method_name)
    epsilons = []

    def record_epsilon(agent, obs, sample=False):
        if sample:
            epsilons.append(agent.epsilon)
        return method(agent, obs, sample)

    with mock.patch.object(script.Agent, method_name, record_epsilon):
        run_training(script, total_timesteps=8, learning_starts=0, end_e=0.2, exploration_fraction=0.5, num_envs=1)
    assert_close(epsilons, [1, 0.8, 0.6, 0.4] + [0.2] * 4)


@parametrize_implementations("Agent.select_action", where=has_q_network, having="start_e")
def test_sampled_action_is_epsilon_greedy(script):
    *_, agent = build_agent(script, kwargs={"actions": "Discrete(4)"}, hidden_sizes=(), normalize_obs=False)
    set_q_values(agent.q, [0, 0, 1, 0])
    agent.epsilon = 0.4
    actions = [agent.act(np.zeros(4, np.float32), sample=True) for _ in range(4000)]
    assert_close(np.bincount(actions) / 4000, [0.1, 0.1, 0.7, 0.1], 0.03)


@parametrize_implementations("NoisyLinear")
def test_noisy_linear_has_factorized_noise(script):
    torch.manual_seed(0)
    layer = script.NoisyLinear(4, 3, 0.5)
    assert_close(torch.cat([layer.weight_sigma.flatten(), layer.bias_sigma]), [0.25] * 15)
    assert layer.weight.abs().max() <= 0.5
    outputs = layer(torch.cat([torch.eye(4), torch.zeros(1, 4)]))
    noise = torch.cat([outputs[:4] - outputs[4] - layer.weight.T, outputs[4:] - layer.bias])
    assert torch.linalg.matrix_rank(noise, atol=1e-5) == 1
    samples = torch.stack([layer(torch.zeros(4)) - layer.bias for _ in range(2000)]) / 0.25
    assert_close(samples.square().mean(), math.sqrt(2 / math.pi), 0.03)  # E f(x)² = E |x|


@parametrize_scripts(having="noise_scale")
def test_weight_noise_is_resampled_and_disabled_only_in_evaluation(script):
    *_, agent = build_agent(script)
    batch = make_batch(script, [0.0], [0], discount=[0.5])
    assert is_state_equal(agent.eval().q(batch.obs), agent.q_target(batch.obs))
    assert not is_state_equal(agent.train().q(batch.obs), agent.q_target(batch.obs))
    assert not is_state_equal(agent.compute_td_target(batch), agent.compute_td_target(batch))

    update = script.Agent.update
    modes = set()

    def record_modes(agent, *inputs):
        modes.update(module.training for module in agent.modules())
        return update(agent, *inputs)

    with mock.patch.object(script.Agent, "update", record_modes):
        script.train(script.parse_args(make_flags(script, eval_frequency=20)))
    assert modes == {True}


@parametrize_scripts(having="noise_scale")
def test_sampled_action_follows_weight_noise(script):
    """With every μ = 0 the two actions are equally likely under noise, and argmax returns the first without it."""
    *_, agent = build_agent(script, hidden_sizes=(), n_atoms=3)
    for parameter in (agent.q.head[0].weight, agent.q.head[0].bias):
        torch.nn.init.zeros_(parameter)
    obs = np.ones(4, np.float32)
    assert {agent.act(obs) for _ in range(20)} == {0}
    assert_close(np.mean([agent.act(obs, sample=True) for _ in range(1000)]), 0.5, 0.06)


@parametrize_implementations("SumTree")
def test_sum_tree_does_not_drift_or_return_empty_leaf(script):
    tree = script.SumTree(5)
    for i in range(100):
        tree.set(np.arange(3), np.roll([1e8, 1e-8, 1e8], i))
    tree.set(np.array([0, 1, 1, 2, 0]), 1.0)
    assert tree.levels[-1].sum() == 3
    assert tree.find_prefix_sum_index(np.array([0, 0.34, 0.67, 1])).tolist() == [0, 1, 2, 2]


@parametrize_implementations("SumTree")
def test_sum_tree_matches_cumulative_sum(script):
    for size in (1, 16, 17, 257, 5000):
        rng = np.random.default_rng(size)
        leaves = rng.random(size) * (np.arange(size) % 3 == 0)
        fractions = rng.random(500)
        tree = script.SumTree(size)
        tree.set(np.arange(size), leaves)
        expected = np.searchsorted(leaves.cumsum(), fractions * leaves.sum(), side="right")
        assert_close(tree.find_prefix_sum_index(fractions), expected)


@parametrize_implementations("PrioritizedSampler", having="start_beta")
def test_sampler_has_exact_priorities_and_importance_weights(script):
    args, env, _ = build_agent(script, alpha=1, batch_size=5)
    sampler = script.PrioritizedSampler(args)
    buffer = script.ReplayBuffer(args, env.observation_space, env.action_space)
    buffer.count = 2
    sampler.sample_indices(buffer, 1)
    sampler.update(np.arange(2), to_float_tensor([1, 4]))
    index, weight = sampler.sample_indices(buffer, 1)
    assert_close(index, [0, 1, 1, 1, 1])  # one from each of five equal segments
    assert_close(weight, [1, 0.25, 0.25, 0.25, 0.25])
    assert_close(sampler.sample_indices(buffer, 0.5)[1][-1], 0.5)
    args.alpha = 0.5
    sampler.update(np.arange(2), to_float_tensor([1, 0.25]))
    buffer.count += 1
    sampler.sample_indices(buffer, 1)
    assert_close(sampler.tree.levels[0][0, :4], [1, 0.5, 2, 0])  # α is applied once; the new row has max_priority


@parametrize_scripts(having="start_beta")
def test_beta_anneals_to_one(script):
    with spy_on(script.PrioritizedSampler, "sample_indices") as sample_indices:
        run_training(script, total_timesteps=60, learning_starts=0)
    assert_close([call.kwargs["beta"] for call in sample_indices.call_args_list], np.arange(40, 100) / 100)


@parametrize_by_name("per_dqn")
def test_importance_weights_scale_loss_but_not_priorities(script):
    *_, agent = build_agent(script, huber_delta=1)
    set_q_values(agent.q, [0, 0])
    loss, priority = agent.compute_td_loss(make_batch(script, [2, 1], [1, 1]), to_float_tensor([1, 0.25]))
    assert_close(loss, 0.8125)
    assert_close(priority, [2, 1])


@parametrize_by_name("rainbow")
def test_projection_preserves_probability_mass(script):
    *_, agent = build_agent(script, n_atoms=3, v_max=1)
    target = agent.compute_td_target(make_batch(script, [0, 5, 0.5, -1], [1] * 4, discount=[1] * 4))
    assert_close(target, [[0, 1, 0], [0, 0, 1], [0, 0.5, 0.5], [1, 0, 0]])


@parametrize_by_name("rainbow")
def test_distributional_target_and_loss_are_exact(script):
    *_, agent = build_agent(script, n_atoms=3, v_max=1)
    set_constant_output(agent.q.head, [0, 0, 0, -50, 0, 50, 50, 0, -50])  # Q(s, 0) = +1
    set_constant_output(agent.q_target.head, [0, 0, 0, 50, 0, -50, -50, 0, 50])  # Q⁻(s, 0) = −1
    batch = make_batch(script, [0, 0], [0, 0], discount=[0.5, 0.25])
    assert_close(agent.compute_td_target(batch), [[0.5, 0.5, 0], [0.25, 0.75, 0]])
    assert not agent.requires_grad_(True).compute_td_target(batch).requires_grad
    set_constant_output(agent.q.head, [0] * 9)
    terminal_batch = make_batch(script, [0, 0.5], [1, 1], discount=[1, 1])
    loss, priority = agent.compute_td_loss(terminal_batch, to_float_tensor([1, 0.25]))
    assert_close(priority, [math.log(3), math.log(1.5)])
    assert_close(loss, (math.log(3) + 0.25 * math.log(1.5)) / 2)
    set_constant_output(agent.q.head, [1, 2, 3, 0, 0, 10, 4, 2, 30])
    assert_close(agent.q(batch.obs)[0], [[-1, 1, -7], [3, 3, 13]])  # the dueling sum is per atom


@parametrize_by_name("rainbow")
def test_default_support_shrinks_while_values_are_small(script):
    *_, agent = build_agent(script, kwargs={"obs": "Discrete(1)"})
    zeros = torch.zeros(1)
    batch = script.Batch(zeros[None], zeros.long(), zeros + 0.2, zeros[None], zeros + 1, zeros + 1, zeros + 0.5)
    for _ in range(100):
        agent.compute_td_target(batch)
    assert_close(agent.q.atoms[-1], 0.9999**100)


@parametrize_by_name("rainbow")
def test_default_support_grows_to_cover_returns(script):
    for reward in (-300, 0.5, 40):
        kwargs = {"obs": "Discrete(1)", "actions": "Discrete(1)", "reward": reward}
        options = {"gamma": 0.5, "total_timesteps": 1000, "learning_rate": 0.02, "run_dir": f"run{reward}"}
        checkpoint = read_checkpoint(run_training(script, kwargs=kwargs, **options, **UNNORMALIZED))
        *_, agent = build_agent(script, kwargs=kwargs, **UNNORMALIZED)
        agent.load_state_dict(checkpoint["agent"])
        assert_close(agent.eval().q.compute_mean(torch.ones(1, 1)) / reward, [[2]], 0.1)


@parametrize_by_name("rainbow")
def test_n_step_window_stops_at_episode_end(script):
    args, env, _ = build_agent(script, "Counter", n_step=3, buffer_size=6)
    steps = [(0, 0, 0, True)] * 5 + [(0, 1, 1, False), (1, 4, 8, True)] + [(0, 100, 0, False)] * 4
    for terminated, expected in [(False, [5, 8]), (True, [3, 4])]:
        buffer = script.ReplayBuffer(args, env.observation_space, env.action_space)
        for obs, reward, next_obs, done in steps:
            buffer.add(np.array([obs]), 0, reward, np.array([next_obs]), done and terminated, done, 0.5)
        batch = script.gather_n_step_batch(args, buffer, np.array([5, 0, 1, 3]))
        targets = batch.reward + batch.discount * (1 - batch.terminated) * batch.next_obs[:, 0]  # Q(s) = s
        assert_close(targets, [*expected, 175, 150])  # the last window stops at the newest row


@parametrize_by_name("rainbow")
def test_n_step_window_stops_at_resume(script):
    run_training(script, total_timesteps=12)  # two steps into an episode
    script.train(script.Args(resume="run", total_timesteps=18))
    done = read_checkpoint()["buffer"]["columns"][script.Batch._fields.index("done")]
    assert done.nonzero().flatten().tolist() == [4, 9, 11, 16]


@parametrize_by_name("q_learning")
def test_tabular_update_is_exact(script):
    *_, agent = build_agent(script, learning_rate=0.5)
    agent.q[1] = 2, 8
    agent.update(0, 0, 1, 1, False)
    agent.update(0, 1, 1, 1, True)
    assert_close(agent.q[0], [2.5, 0.5])


@parametrize_by_name("q_learning")
def test_tabular_sampling_is_epsilon_greedy_with_random_ties(script):
    *_, agent = build_agent(script, kwargs={"actions": "Discrete(4)"})
    agent.q[0] = 0, 1, 1, 0
    agent.epsilon = 0.4
    actions = agent.select_action(torch.zeros(4000, dtype=int), sample=True)
    assert_close(actions.bincount() / 4000, [0.1, 0.4, 0.4, 0.1], 0.03)


@parametrize_by_name("q_learning")
def test_q_learning_finds_optimal_cliff_walking_path(script):
    script.train(script.Args(total_timesteps=40_000, run_dir="run", eval_frequency=0, eval_episodes=1))
    assert read_result()["eval_returns"] == [-13]


@parametrize_by_name("q_learning")
def test_q_learning_accepts_toy_text_environments(script):
    for env_id in ("FrozenLake-v1", "Taxi-v4", "Blackjack-v1"):
        assert read_result(run_training(script, env_id=env_id, env_kwargs={}, run_dir=env_id))["step"] == 60

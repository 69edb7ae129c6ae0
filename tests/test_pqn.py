"""Exact values for PQN. γ = 0.5."""

import torch
from harness import IMAGE, SCRIPTS, assert_close, build_agent, set_constant_output, to_float_tensor
from test_policy_gradient import make_rollout, to_column

PQN = SCRIPTS["pqn"]


def test_lambda_returns_are_exact():
    for q_lambda, terminated, done, expected in [
        (0, 0, 0, [2, 4, 8]),
        (1, 0, 0, [4, 6, 8]),
        (0.5, 0, 0, [2.75, 5, 8]),
        (0.5, 0, 1, [2.5, 4, 8]),  # truncation: Q of the last observation, and no term from the next episode
        (0.5, 1, 1, [2, 2, 8]),
    ]:
        *_, agent = build_agent(PQN, q_lambda=q_lambda)
        rollout = make_rollout(PQN, [1, 2, 4], [0, terminated, 0], [0, done, 0])
        assert_close(agent.compute_lambda_returns(rollout, to_column([2, 4, 8]))[:, 0], expected)


def test_target_uses_online_maximum_at_next_obs():
    *_, agent = build_agent(PQN, kwargs={"obs": "Box(0, 9, (2,))"}, normalize_obs=False)
    agent.head = torch.nn.Identity()  # Q(s, ·) = s
    obs, next_obs = to_float_tensor([[[9, 7]]]), to_float_tensor([[[2, 6]]])
    batch = agent.make_batch(make_rollout(PQN, [1], [0], [0], obs=obs, action=torch.tensor([[1]]), next_obs=next_obs))
    assert_close(batch.target, [4])
    assert_close(agent.compute_td_loss(batch), 9)


def test_epsilon_greedy_samples_each_row_independently():
    *_, agent = build_agent(PQN, kwargs={"actions": "Discrete(4)"})
    set_constant_output(agent.head, [0, 0, 1, 0])
    agent.epsilon = 0.4
    actions = agent.select_action(torch.zeros(20_000, 4), sample=True)
    assert_close(actions.bincount() / 20_000, [0.1, 0.1, 0.7, 0.1], 0.02)


def test_agent_has_one_network_with_normalized_hidden_layers():
    *_, agent = build_agent(PQN, kwargs={"obs": IMAGE})
    layers = [type(layer).__name__ for layer in agent.modules() if list(layer.parameters(recurse=False))]
    assert layers == ["Conv2d", "GroupNorm", "Linear", "LayerNorm", "Linear"]

"""recurrent_ppo.py carries its LSTM state within an episode, and resets it between episodes. γ = 0.5."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import IMAGE, SCRIPTS, assert_close, build_agent, read_result, run_training, spy_on

from tools import play
from tools.runs import load_run

RECURRENT = SCRIPTS["recurrent_ppo"]
OPTIONS = {"num_envs": 3, "num_steps": 7, "total_timesteps": 84, "learning_rate": 0.02, "threads": 1}


def collect_rollouts(kwargs=None, **options):
    """Returns (agent, rollout) pairs from before each update. Episodes terminate at step 3 or are truncated at 5."""
    make_batch = RECURRENT.Agent.make_batch
    pairs = []

    def record_rollout(agent, rollout):
        pairs.append((copy.deepcopy(agent), rollout))
        return make_batch(agent, rollout)

    kwargs = {"obs": "Box(990, 1000, (2,))"} | (kwargs or {})
    with mock.patch.object(RECURRENT.Agent, "make_batch", record_rollout):
        run_training(RECURRENT, "MixedTermination", kwargs, **OPTIONS | options)
    terminated = torch.cat([rollout.terminated[:-1][rollout.done[:-1] == 1] for _, rollout in pairs])
    assert set(terminated.tolist()) == {0, 1}  # both truncation and termination occur inside a rollout
    return pairs


def assert_unroll_matches_single_steps(agent, rollout):
    minibatches = list(RECURRENT.split_minibatches(agent.make_batch(rollout), 4))
    assert sorted(len(minibatch.obs) for minibatch in minibatches) == [5, 5, 5, 6]
    for minibatch in minibatches:
        expected, _ = agent.encode_obs(minibatch.obs, minibatch.lstm_state)
        assert_close(agent.unroll_sequences(minibatch), expected.numpy(force=True), 1e-5)
        assert agent.compute_losses(minibatch)["approx_kl"] < 1e-7


@pytest.mark.parametrize(
    ("kwargs", "sequence_length"),
    [({}, 1), ({}, 3), ({"obs": IMAGE}, 3), ({"actions": "Box(0, 1, (2,))"}, 100)],
    ids=["single_step", "vector", "image", "continuous"],
)
def test_unrolled_minibatch_reproduces_stepwise_features(kwargs, sequence_length):
    for agent, rollout in collect_rollouts(kwargs, sequence_length=sequence_length)[1:]:
        assert_unroll_matches_single_steps(agent, rollout)


def test_first_rollout_lstm_states_match_statistics_of_update():
    """The observation statistics are first set during this rollout, and the stored states must agree with them."""
    assert_unroll_matches_single_steps(*collect_rollouts()[0])


def test_lstm_state_is_zero_only_at_episode_start():
    rollouts = [rollout for _, rollout in collect_rollouts()]
    state = torch.cat([rollout.lstm_state for rollout in rollouts])
    next_state = torch.cat([rollout.next_lstm_state for rollout in rollouts])
    done = torch.cat([rollout.done for rollout in rollouts])
    assert not state[0].any()
    assert next_state.all()
    assert torch.equal(state[1:], next_state[:-1] * (1 - done[:-1, :, None, None]))  # also across rollouts


def test_gradient_reaches_only_earlier_steps_of_same_episode():
    agent, rollout = collect_rollouts(sequence_length=100)[-1]
    batch = agent.make_batch(rollout)
    obs = batch.obs.requires_grad_()
    features = agent.unroll_sequences(batch)
    episode_id = (rollout.done.cumsum(0) - rollout.done + 100 * torch.arange(3)).T.flatten()
    for row in range(21):
        (gradient,) = torch.autograd.grad(features[row].sum(), obs, retain_graph=True)
        assert torch.equal(gradient.any(1), (episode_id == episode_id[row]) & (torch.arange(21) <= row))


def test_truncation_bootstraps_with_lstm_state_of_same_episode():
    agent, rollout = collect_rollouts({"obs": "Box(-1, 1, (2,))"}, gae_lambda=0, gamma=0.5, normalize_obs=False)[0]
    env_index = int(rollout.done[:5].argmax(0).argmax())
    assert rollout.done[:5, env_index].tolist() == [0, 0, 0, 0, 1]
    assert not rollout.terminated[4, env_index]
    lstm_state = torch.zeros(1, 2, 8)
    for obs in [*rollout.obs[:5, env_index], rollout.next_obs[4, env_index]]:
        features, lstm_state = agent.encode_obs(obs[None], lstm_state)
    expected = rollout.reward[4, env_index] + 0.5 * agent.critic(features).item()
    assert_close(agent.make_batch(rollout).value_target[7 * env_index + 4], expected.numpy(), 1e-6)


def test_evaluation_resets_lstm_state_for_each_episode():
    args, env, agent = build_agent(RECURRENT)
    with spy_on(RECURRENT.Agent, "encode_obs") as encode_obs:
        RECURRENT.evaluate(args, agent, env)
    assert [bool(call.args[2].any()) for call in encode_obs.call_args_list] == [False, True, True, True, True] * 2


def test_trained_agent_recalls_cue_in_evaluation_play_and_load_run(capsys):
    task = {"env_id": "benchmarks.tasks:Recall-v0", "env_kwargs": {"delay": 3}, "eval_episodes": 20}
    options = {"num_envs": 8, "num_steps": 16, "sequence_length": 16, "learning_rate": 0.01, "total_timesteps": 4000}
    assert read_result(run_training(RECURRENT, **task, **options))["eval_returns"] == [1] * 20
    for sample in (False, True):
        play.main(Path("run"), sample=sample)
        assert float(capsys.readouterr().out.splitlines()[-1].split()[1]) >= 0.9
    _, _, env, agent = load_run("run")
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        assert not agent.eval_lstm_state.any()
        for _ in range(4):
            obs, *_ = env.step(agent.act(obs))
        assert env.score == 1

"""The grid world against the book's values, and the effect that each experiment demonstrates."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from harness import ROOT, SCRIPTS, assert_close, read_result, run_training, spy_on

from experiments import (
    blind_cliff,
    chain,
    clipping,
    critic_bias,
    gradient_variance,
    gridworld,
    idle_actions,
    illegal_moves,
    lab,
    overestimation,
    recall,
    stability,
)

BOOK_STATE_VALUES = {
    -10: "3.5 3.9 4.3 4.8 5.3  3.1 3.5 4.8 5.3 5.9  2.8 2.5 10 5.9 6.6  2.5 10 10 10 7.3  2.3 9 10 9 8.1",
    -1: "5.8 5.6 6.2 6.5 5.8  6.5 7.2 8 7.2 6.5  7.2 8 10 8 7.2  8 10 10 10 8  7.2 9 10 9 8.1",
}


def test_value_iteration_matches_book():
    for penalty in BOOK_STATE_VALUES:
        expected = np.array(BOOK_STATE_VALUES[penalty].split(), float)
        assert_close(gridworld.compute_optimal_q(penalty).max(1), expected, 0.0501)


def test_gridworld_passes_env_checker_and_is_solvable():
    check_env(gym.make("experiments.gridworld:GridWorld-v0", render_mode="rgb_array").unwrapped)
    options = {"env_id": "experiments.gridworld:GridWorld-v0", "env_kwargs": {"penalty": -1}, "gamma": 0.9}
    run = run_training(SCRIPTS["q_learning"], total_timesteps=30_000, end_e=1, learning_rate=1, **options)
    # The optimal path has five steps, one of them through a forbidden cell. Then the reward is 1 per step.
    assert read_result(run)["eval_returns"] == [95, 95]


def run_variant(experiment, variant, seeds=(1,), scale=1):
    """Returns the mean of `experiment.run_trial` over `seeds`."""
    return np.mean([experiment.run_trial(variant, seed, lab.Options(scale=scale)) for seed in seeds], axis=0)


@pytest.mark.slow
def test_gridworld_q_network_requires_long_episode():
    long = gridworld.train_q_network((1000, 2), 23, lab.Options())
    short = gridworld.train_q_network((100, 2), 23, lab.Options(scale=0.5))
    assert long["error"][-1] < 0.1 and long["optimal"] == 25
    assert 1 < short["error"][-1] < 20 and short["optimal"] < 20  # with unbounded targets the error is in thousands
    assert short["loss"][-1] < 1e-3


@pytest.mark.slow
def test_double_dqn_reduces_overestimation():
    single, double = (run_variant(overestimation, (variant, 32), scale=0.5)[-1] for variant in overestimation.SCRIPTS)
    assert single > 3 and abs(double) < 0.3 * single


@pytest.mark.slow
def test_critic_reduces_gradient_variance():
    variances = run_variant(gradient_variance, "a2c", (1, 2, 3), scale=0.1)
    returns, centered, advantages = variances[len(variances) // 2 :].mean(0)  # the critic starts untrained
    assert advantages < centered - 0.3 < returns - 0.6  # in log₁₀


@pytest.mark.slow
def test_lstm_recalls_cue_beyond_frame_stack():
    stacked = run_variant(recall, ("ppo, 4 frames", 6), scale=0.2)
    recurrent = run_variant(recall, ("recurrent_ppo", 6))
    assert (stacked == 0.5).all() and recurrent[-1] == 1


def test_action_mask_outperforms_penalty():
    penalty, mask = (run_variant(illegal_moves, (variant, 256), scale=0.5)[-1] for variant in illegal_moves.VARIANTS)
    assert penalty < 4 and mask == 8


@pytest.mark.slow
def test_q_values_diverge_without_target_network():
    mean_return, log_value = run_variant(stability, "DQN")[-1]
    ablated_return, ablated_log_value = run_variant(stability, "no target network")[-1]
    assert log_value < 2.2 and ablated_log_value > 3 and mean_return > 2 * ablated_return


def test_blind_cliff_buffer_has_all_episodes_and_one_reward():
    args = SCRIPTS["per_dqn"].Args(env_id="BlindCliff-v0", env_kwargs={"length": 5})
    buffer = blind_cliff.make_exhaustive_buffer(args, SCRIPTS["per_dqn"].make_env(args), 5)
    assert (len(buffer), buffer.columns.terminated.sum(), buffer.columns.reward.sum()) == (62, 32, 1)


@pytest.mark.slow
def test_prioritized_replay_learns_sparse_reward_faster():
    uniform, prioritized = (run_variant(blind_cliff, (name, 11), (1, 2, 3), 0.5) for name in blind_cliff.ALPHAS)
    assert prioritized < 0.5 * uniform


@pytest.mark.slow
def test_dueling_reduces_error_with_many_noop_actions():
    baseline, dueling = (run_variant(idle_actions, (variant, 98), scale=0.5).mean() for variant in idle_actions.SCRIPTS)
    assert dueling < 0.75 * baseline


@pytest.mark.slow
def test_noisy_network_finds_distant_reward_more_often():
    greedy, noisy = (run_variant(chain, (variant, "40 cells"), range(1, 5)).mean() for variant in ("dqn", "noisy_dqn"))
    assert noisy > greedy + 2


@pytest.mark.slow
def test_td3_overestimates_less_than_ddpg():
    ddpg, td3 = (np.subtract(*run_variant(critic_bias, variant).mean(0)) for variant in ("ddpg", "td3"))
    assert ddpg > 1 and td3 < ddpg - 0.5


@pytest.mark.slow
def test_clipping_stabilizes_many_epochs():
    clipped, unclipped = (run_variant(clipping, (variant, 64), range(1, 6)) for variant in clipping.CLIP_COEFS)
    assert clipped > 450 and unclipped < clipped - 50


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("experiments/*.py")} - {"__init__", "lab"}))
def test_experiment_plots_each_variant(name, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(lab, "ProcessPoolExecutor", lambda mp_context: ThreadPoolExecutor(1))
    with spy_on(lab, "save_figure") as save:
        importlib.import_module(f"experiments.{name}").main(lab.Options((1,), 0.035, Path()))
    assert "nan" not in capsys.readouterr().out and Path(f"{name}.png").exists()
    assert len(save.call_args.args[0].axes[-1].get_legend().texts) >= 2

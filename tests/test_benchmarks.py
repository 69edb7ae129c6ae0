"""The benchmarks' measurement logic. No test depends on the machine's speed."""

import json
import tomllib
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from harness import ROOT, SCRIPTS

pytest.importorskip("resource")

from benchmarks import clock, curves, defaults, records, speed, tables, tasks  # noqa: E402

WORKLOADS = tomllib.loads((ROOT / "benchmarks/workloads.toml").read_text())


def test_timer_measures_whole_periods_after_warm_up(capsys):
    env = clock.ThroughputTimer("CartPole-v1", warm_up=10, period=4, seconds=2.5)
    get_time = lambda: clock.ThroughputTimer.step_count / 2
    with (
        mock.patch("time.perf_counter", get_time),
        mock.patch("os._exit", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        for _ in range(100):
            env.reset()
            env.step(0)
    assert (clock.ThroughputTimer.step_count, json.loads(capsys.readouterr().out)["sps"]) == (18, 2)


def test_workload_runs_as_subprocess():
    row = speed.run_workload(speed.Workload(**WORKLOADS["family-dqn"]), 1, 0.01, "cpu")["plainrl"]
    assert row["sps"] > 0 and row["start_s"] > 0 and row["memory_mb"] > 0


def test_workload_reports_median_of_repeats(monkeypatch):
    measurements = [{"sps": sps, "start_s": start} for sps, start in [(900, 1), (200, 9), (100, 2)]]
    monkeypatch.setattr(speed, "measure_throughput", mock.Mock(side_effect=measurements))
    workload = speed.Workload("dqn", "CartPole-v1", "", warm_up=0, period=1)
    expected = {"sps": 200, "start_s": 2, "runs": [900, 200, 100], "threads": None}
    assert speed.run_workload(workload, 3, 1, "cpu") == {"plainrl": expected}


def test_workload_period_is_multiple_of_update_period():
    for name in WORKLOADS:
        workload = speed.Workload(**WORKLOADS[name])
        args = SCRIPTS[workload.script].parse_args(workload.make_flags(1, "cpu"))
        assert workload.period % (getattr(args, "train_frequency", 0) or args.num_envs * args.num_steps) == 0, name
        assert workload.warm_up > getattr(args, "learning_starts", 0), name


def test_format_number_keeps_digits_of_small_values():
    assert [tables.format_number(value) for value in (0.95, -7.34, 5912.4)] == ["0.95", "−7.3", "5912"]


def test_speedup_is_relative_to_fastest_peer():
    result = {"plainrl": {"sps": 6}, "compiled": {"sps": 9}, "stable_baselines3": {"sps": 2}, "sbx": {"sps": 3}}
    assert [records.compute_speedup(result, runner) for runner in ("plainrl", "compiled")] == [2, 3]


def test_wall_seconds_use_race_or_measured_speed(monkeypatch):
    race = {"fast_sac-cheetah plainrl 1": {"points": [[90, 1000, 0], [130, 2000, 0]]}}
    monkeypatch.setattr(
        records, "read_results", {"race": race, "speed": {"td3-cheetah": {"compiled": {"sps": 200}}}}.get
    )
    assert curves.estimate_wall_seconds("fast_sac-cheetah", np.array([1500])) == [110]
    # The first 25,000 steps have no update.
    assert curves.estimate_wall_seconds("td3-cheetah", np.array([45_000])) == [100]


def test_rescaled_task_differs_only_in_units():
    pytest.importorskip("Box2D")
    for name in tasks.TASKS:
        original, rescaled = (defaults.run_trial(defaults.Trial("random", env, 0)) for env in (name, f"Rescaled{name}"))
        assert original == pytest.approx(rescaled, abs=0.11), name
        assert (gym.make(name).reset(seed=0)[0] != gym.make(f"Rescaled{name}").reset(seed=0)[0]).mean() > 0.8


def test_defaults_suite_covers_every_neural_script():
    assert {trial.script for trial in defaults.generate_trials()} == SCRIPTS.keys() - {"q_learning"} | {"random"}

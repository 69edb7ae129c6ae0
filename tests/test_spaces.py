"""Observation spaces, action spaces, wrappers and Atari."""

import importlib
import itertools
import shutil
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import parse_space
from harness import (
    IMAGE,
    SCRIPTS,
    accepts_spaces,
    assert_close,
    build_agent,
    has_action_mask,
    has_network,
    make_adapter,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    read_result,
    read_scalar,
    run_cli,
    run_python,
    run_training,
)

from tools import play

adapters = parametrize_implementations("EnvAdapter")
image_adapters = parametrize_implementations("ObsSpace", where=lambda script: not has_action_mask(script))


def sample_shape(rng):
    return tuple(rng.integers(1, 4, rng.integers(0, 3)).tolist())


def sample_box(rng, bounded):
    shape, dtype = sample_shape(rng), rng.choice(["float16", "float32", "float64", "int16", "int64", "uint8"])
    low = rng.uniform(0 if dtype == "uint8" else -50, 50, shape)
    high = low + rng.uniform(0, 50, shape) * (rng.random(shape) < 0.8)  # some bounds are equal
    if not bounded and "float" in dtype:
        high = np.where(rng.random(shape) < 0.3, np.inf, high)
    low, high = (f"np.array({np.asarray(bound).tolist()}).astype('{dtype}')" for bound in (low, high))
    return f"Box({low}, {high}, {shape}, '{dtype}')"


def sample_discrete_spaces(rng):
    sizes = rng.integers(1, 4, sample_shape(rng) or 2)
    return [
        f"Discrete({rng.integers(1, 5)}, start={rng.integers(-9, 9)})",
        f"MultiBinary({sample_shape(rng) or 3})",
        f"MultiDiscrete({sizes.tolist()}, start={(sizes - 5).tolist()})",
    ]


def sample_obs_space(rng, depth=2):
    options = [sample_box(rng, False), *sample_discrete_spaces(rng)]
    if depth:
        a, b = sample_obs_space(rng, depth - 1), sample_obs_space(rng, depth - 1)
        options += [f"Tuple([{a}, {b}])", f"Dict(z={a}, a={b})"]
    return str(rng.choice(options))


@adapters
def test_script_trains_on_generated_spaces(script):
    """The environment asserts that its space contains every action, in the warm-up and in evaluation too."""
    rng = np.random.default_rng(list(script.__name__.encode()))
    for i in range(6):
        tabular = f"Tuple([{sample_discrete_spaces(rng)[0]}, {sample_discrete_spaces(rng)[0]}])"
        obs = sample_obs_space(rng) if has_network(script) else tabular
        box = sample_box(rng, bounded=not accepts_spaces(script, actions="Box(0, inf)"))
        candidates = [
            actions for actions in (box, *sample_discrete_spaces(rng)) if accepts_spaces(script, actions=actions)
        ]
        kwargs = {"obs": obs, "actions": candidates[i % len(candidates)]}
        directory = run_training(script, kwargs=kwargs, total_timesteps=20, run_dir=str(i))
        assert read_result(directory)["eval_returns"] == [5, 5]


@parametrize_implementations("EnvAdapter.convert_obs", where=has_network)
def test_generated_observations_are_flattened(script):
    rng = np.random.default_rng(1)
    for _ in range(50):
        source = sample_obs_space(rng)
        env = make_adapter(script, source)
        obs = env.env.observation_space.sample()
        assert env.observation_space.contains(env.convert_obs(obs))
        assert make_adapter(script, source, device="mps").convert_obs(obs).dtype == np.float32
        assert_close(env.convert_obs(obs), gym.spaces.flatten(env.env.observation_space, obs))
    assert make_adapter(script, "Box(-inf, inf, (10, 17))").observation_space.dtype == np.float32  # not an image
    pixels = parse_space(IMAGE).sample()
    assert_close(make_adapter(script, IMAGE, images=False).convert_obs(pixels), pixels.ravel())


def test_table_rows_enumerate_a_tuple_of_states():
    env = make_adapter(SCRIPTS["q_learning"], "Tuple([Discrete(2, start=5), Discrete(3, start=-1)])")
    assert [env.convert_obs(obs) for obs in itertools.product([5, 6], [-1, 0, 1])] == list(range(6))


@parametrize_implementations(
    "EnvAdapter.convert_action", where=lambda script: accepts_spaces(script, actions="Box(0, 1)")
)
def test_actions_map_onto_each_dimension_s_bounds(script):
    env = make_adapter(script, actions="Box(np.float32([2, -1]), np.float32([6, 0]))")
    assert_close([env.convert_action(np.full(2, value)) for value in (-1, 0, 1)], [[2, -1], [4, -0.5], [6, 0]])
    rng = np.random.default_rng(2)
    for _ in range(200):
        env = make_adapter(script, actions=sample_box(rng, bounded=True))
        for value in (-9, -1, 0.3, 1, 9):
            assert env.env.action_space.contains(env.convert_action(np.full(env.action_space.shape, value, np.float32)))


@image_adapters
def test_images_of_any_layout_become_channels_first(script):
    for shape, dtype, to_expected in [
        ((84, 84, 3), "uint8", lambda pixels: pixels.transpose(2, 0, 1)),
        ((4, 40, 60), "uint8", lambda pixels: pixels),
        ((10, 10, 10), "bool", lambda pixels: pixels.transpose(2, 0, 1)),
        ((9, 35), "uint8", lambda pixels: pixels[None]),
        ((4, 12, 12, 3), "uint8", lambda pixels: pixels.transpose(0, 3, 1, 2).reshape(12, 12, 12)),
    ]:
        env = make_adapter(script, f"Box(0, {255 if dtype == 'uint8' else 1}, {shape}, '{dtype}')")
        pixels = env.env.observation_space.sample()
        (image,), vector = env.observation_space.split(torch.from_numpy(env.convert_obs(pixels)))
        assert image.dtype == torch.uint8 and not len(vector)
        assert_close(image, to_expected(pixels))


@parametrize_implementations("Encoder", where=lambda script: hasattr(script, "build_cnn"))
def test_each_image_in_a_dict_gets_its_own_convolutions(script):
    obs = "Dict(a=Discrete(3), b=Box(0, 9, (8, 9, 2), np.int32), c=Tuple([Box(0, 1, (1, 10, 10)), Box(5, 6, (2,))]))"
    args, env, _ = build_agent(script, kwargs={"obs": obs})
    encoder = script.Encoder(args, env.observation_space)
    cnn_inputs = []
    for cnn in encoder.cnns:
        cnn.register_forward_pre_hook(lambda _, inputs: cnn_inputs.append(inputs[0][0]))
    raw_obs = parse_space(obs).sample()
    features = encoder(torch.from_numpy(env.convert_obs(raw_obs))[None])
    assert_close(cnn_inputs[0], raw_obs["b"].transpose(2, 0, 1))
    assert_close(cnn_inputs[1], raw_obs["c"][0])
    assert_close(features[0, -5:], [*np.eye(3)[raw_obs["a"]], *raw_obs["c"][1]])


@parametrize_implementations("build_cnn", having="pool_images")
def test_only_images_of_16_to_35_pixels_are_pooled(script):
    for side, pool_images, grid_size in [(10, True, 8), (16, True, 5), (35, True, 5), (16, False, 14)]:
        cnn = script.build_cnn(script.Args(pool_images=pool_images), 1, side, side)
        assert cnn(torch.zeros(1, 1, side, side)).shape == (1, 16 * grid_size**2)


@parametrize_implementations("make_base_env")
@pytest.mark.parametrize("env_id", ["ALE/SpaceInvaders-v5", "SpaceInvadersNoFrameskip-v4"])
def test_atari_skips_four_frames_clips_rewards_and_keeps_the_true_score(script, env_id):
    pytest.importorskip("ale_py")
    env = script.make_env(script.Args(env_id=env_id))
    obs, _ = env.reset(seed=0)
    first_frame = env.unwrapped.ale.getEpisodeFrameNumber()
    rewards = [env.step(np.ones(env.action_space.shape, int))[1] for _ in range(150)]  # FIRE
    assert env.observation_space.image_shapes == [(4, 84, 84)] and obs.dtype == np.uint8
    assert env.unwrapped.ale.getEpisodeFrameNumber() - first_frame == 600
    assert max(rewards) == 1 and env.score >= 5 * sum(rewards)


@parametrize_by_name("rainbow", "ppo")
@pytest.mark.parametrize(("package", "env_id"), [("ale_py", "ALE/Breakout-v5"), ("minatar", "MinAtar/Breakout-v1")])
def test_script_trains_on_real_games(script, package, env_id):
    pytest.importorskip(package)
    settings = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 200}, "total_timesteps": 20, "eval_episodes": 1}
    assert read_result(run_training(script, **settings))["step"] == 20


def test_atari_id_changes_the_defaults_and_explicit_flags_win():
    for script in (script for script in SCRIPTS.values() if hasattr(script, "ATARI_FLAGS")):
        args = script.resolve_args(script.Args(env_id="ALE/Pong-v5"))
        default_rate = script.Args.learning_rate
        assert args.learning_rate <= 2.5e-4 < default_rate and args.total_timesteps == 10**7 and not args.normalize_obs
        args = script.parse_args(["--env-id", "ALE/Pong-v5", "--learning-rate", str(default_rate)])
        assert script.resolve_args(args).learning_rate == default_rate and args.total_timesteps == 10**7


@parametrize_by_name("dqn")
def test_atari_episode_that_never_presses_fire_is_truncated(script):
    pytest.importorskip("ale_py")
    args, env, agent = build_agent(script, env_id="ALE/Breakout-v5", env_kwargs={}, eval_episodes=1)
    with mock.patch.object(agent, "act", side_effect=itertools.cycle([2, 2, 3])):
        assert script.evaluate(args, agent, env) == [0] and 300 <= env.length < 1500


@parametrize_implementations("evaluate")
def test_evaluation_is_truncated_only_without_a_time_limit(script):
    with pytest.warns(UserWarning, match="--eval-max-steps 7"):
        assert script.evaluate(*get_evaluation_inputs(script, length=None)) == [7, 7]
    assert script.evaluate(*get_evaluation_inputs(script, length=None, max_episode_steps=9)) == [9, 9]


def get_evaluation_inputs(script, **kwargs):
    args, env, agent = build_agent(script, kwargs=kwargs, eval_max_steps=7)
    return args, agent, env


@parametrize_implementations("make_env")
def test_module_in_the_working_directory_is_found(script):
    name = f"my_{script.__name__}"
    Path(f"{name}.py").write_text(f"import envs, gymnasium\ngymnasium.register('ns/{name}-v0', envs.ProbeEnv)")
    importlib.invalidate_caches()
    for _ in range(2):  # two starts in one second
        assert run_cli(script, *make_flags(script, env_id=f"{name}:ns/{name}-v0", run_dir=None)) is None
    first, second = Path("runs").iterdir()
    assert not set(first.name) & set('<>:"/\\|?*') and read_result(second)["eval_returns"] == [5, 5]


@parametrize_by_name("a3c")
def test_module_beside_the_script_is_found_by_workers(script):
    Path("code").mkdir()
    Path("code/beside.py").write_text("import envs")
    run_python(shutil.copy(script.SCRIPT_PATH, "code"), *make_flags(script, env_id="beside:Probe-v0"))
    assert read_result()["step"] == 60


@parametrize_implementations("make_env")
def test_wrappers_apply_innermost_first_in_training_evaluation_and_play(script, capsys):
    wrappers = {"envs:Bonus": {"amount": 9}, "ClipReward": {"min_reward": 0, "max_reward": 3}}
    assert read_result(run_training(script, wrappers=wrappers))["eval_returns"] == [15, 15]
    assert {score for _, score in read_scalar("charts/episodic_return")} == {15}
    play.main(Path("run"))
    assert capsys.readouterr().out.endswith("Score: 15 ± 0 over 2 episodes\n")


@parametrize_by_name("dqn")
def test_wrappers_get_tuples_for_json_lists(script):
    _, env, _ = build_agent(script, kwargs={"obs": IMAGE}, wrappers={"ReshapeObservation": {"shape": [3, 10, 10]}})
    assert env.env.observation_space.shape == (3, 10, 10)

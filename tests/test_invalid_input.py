"""Invalid input gets a short message that names the cause, and leaves nothing behind."""

import importlib
import math
import traceback
from pathlib import Path
from typing import get_type_hints

import pytest
import torch
from envs import ContextualBanditEnv
from harness import (
    IMAGE,
    SCRIPTS,
    UNNORMALIZED,
    accepts_spaces,
    has_field,
    has_network,
    is_deterministic,
    is_state_equal,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    read_checkpoint,
    run_cli,
    run_training,
)

space_checks = parametrize_implementations("EnvAdapter.__init__")


def get_rejection(script, *args, **overrides):
    message = run_cli(script, *make_flags(script, *args, **overrides))
    assert message.startswith("error: ") and len(message) < 600
    assert not Path("run").exists()
    return message


def test_every_numeric_field_rejects_values_out_of_range():
    for script in SCRIPTS.values():
        for name, hint in get_type_hints(script.Args, include_extras=True).items():
            if hint in (bool, str, dict, str | None, SCRIPTS["td3"].AutoBool):
                continue
            _, maximum = hint.__metadata__
            for value in [-1, math.nan, math.inf, 2 * maximum, *([] if hint.__origin__ is float else [1.5])]:
                with pytest.raises(script.RunError, match=f"--{name.replace('_', '-')} must be"):
                    script.resolve_args(script.Args(**{name: (value,) if name == "hidden_sizes" else value}))


@parametrize_implementations("parse_flags")
def test_command_line_parses_numbers_and_json(script, capsys):
    for text in ("1000000", "1_000_000", "1e6", "1.0E6"):
        count = script.parse_args(["--total-timesteps", text]).total_timesteps
        assert (count, type(count)) == (1_000_000, int)
    for value in ("0", "1.5", "inf"):
        message = run_cli(script, "--total-timesteps", value)
        assert "--total-timesteps" in message and f"got {value}" in message
    for flag, value in [("--seed", "one"), ("--env-kwargs", "{g: 1}"), ("--env-kwargs", "[]")]:
        assert run_cli(script, flag, value) == 2 and flag in capsys.readouterr().err
    assert not any(Path().iterdir())


@parametrize_by_name("dqn", "a3c")
def test_unavailable_device_is_rejected(script):
    for device in ("cuda:99", "gpu", "meta"):
        assert "--device cpu" in get_rejection(script, device=device)


@parametrize_by_name("dqn")
def test_buffer_larger_than_memory_is_rejected(script):
    assert "Unable to allocate" in get_rejection(script, buffer_size=10**13)


@parametrize_implementations("make_env")
def test_invalid_id_kwargs_and_wrappers_are_rejected(script):
    hints = {"CartPoel-v1": "CartPole", "Taxi-v3": "Taxi-v4", "Hopper-v3": "Hopper-v3", "not an id": "Malformed"}
    for env_id, hint in (hints | {"no_such_module:Env-v0": "no_such_module"}).items():
        assert hint in get_rejection(script, env_id=env_id, env_kwargs={})
    assert "gravity" in get_rejection(script, "Counter", {"gravity": 1})
    for name in ("os:mkdir", "pathlib:Path", "gymnasium:Env", "gymnasium.wrappers", "envs:NoSuch"):
        assert f"{name} is not a subclass" in get_rejection(script, wrappers={name: {}})
    assert "amount" in get_rejection(script, wrappers={"envs:Bonus": {}})


@parametrize_implementations("make_env")
def test_error_in_the_environment_s_constructor_keeps_its_traceback(script):
    name = f"broken_{script.__name__}"
    Path(f"{name}.py").write_text(f"import gymnasium\ngymnasium.register('{name}-v0', lambda **_: None + 1)")
    importlib.invalidate_caches()
    with pytest.raises(TypeError, match="unsupported operand") as error:
        run_cli(script, *make_flags(script, env_id=f"{name}:{name}-v0"))
    assert f"{name}.py" in "".join(traceback.format_exception(error.value))


@space_checks
def test_unsupported_space_is_rejected_with_a_script_that_accepts_it(script):
    cases = [{"obs": IMAGE}, {"obs": "Box(0, 1)"}, {"obs": f"Dict(a=Discrete(2), b={IMAGE})"}]
    cases += [{"actions": source} for source in ("Discrete(2)", "Box(0, 1)", "MultiDiscrete([2, 2])", "MultiBinary(2)")]
    cases += [{"actions": source} for source in ("Box(-inf, inf)", "Box(0, inf)", "Box(-3.4e38, 3.4e38)")]
    for case in cases:
        if not accepts_spaces(script, **case):
            remedy = get_rejection(script, kwargs=case).split(";")[-1]
            suggestions = [other for name, other in SCRIPTS.items() if f" {name}.py" in remedy]
            assert suggestions and all(accepts_spaces(other, **case) for other in suggestions)
    assert "wrap" in get_rejection(script, kwargs={"actions": "Tuple([Discrete(2)])"})
    for part in ("Sequence(Discrete(2))", "Space()"):
        assert "'mission'" in get_rejection(script, kwargs={"obs": f"Dict(a=Discrete(2), mission={part})"})


@parametrize_by_name("td3")
def test_squashed_policy_rejects_infinite_bounds_and_images(script):
    for actions in ("Box(-inf, inf)", "Box(0, inf)", "Box(-3.4e38, 3.4e38)"):
        assert "finite bounds" in get_rejection(script, kwargs={"actions": actions})
    for form in ContextualBanditEnv.FORMS.keys() - {"units"}:
        assert "has an image" in get_rejection(script, "ContextualBandit", {"form": form})


@parametrize_implementations("create_run_directory")
def test_run_directory_must_be_empty(script):
    before = read_checkpoint(run_training(script))
    assert "--resume" in run_cli(script, *make_flags(script))
    assert is_state_equal(before, read_checkpoint())
    Path("file").touch()
    assert "Not a directory" in run_cli(script, *make_flags(script, run_dir="file/run"))


@parametrize_implementations("EnvAdapter.step", "EnvAdapter.convert_obs")
def test_invalid_environment_output_stops_the_run_and_saves_the_previous_step(script):
    obs = "Box(0, 1, (2,))" if has_network(script) else "Discrete(4)"
    for fault, cause in [("reward", "non-finite reward"), ("observation", "observation"), ("shape", "observation")]:
        flags = make_flags(script, kwargs={"fault": fault, "fault_step": 50, "obs": obs}, num_envs=1, run_dir=fault)
        message = run_cli(script, *flags)
        assert cause in message and "at step 50" in message
        assert read_checkpoint(fault)["step"] == 49 and not Path(fault, "result.json").exists()


@parametrize_by_name("dqn", "per_dqn", "td3", "ppo", "a3c")
def test_diverging_run_stops_and_keeps_finite_parameters(script):
    settings = {"learning_rate": 3e37, "total_timesteps": 100, "eval_frequency": 50, **UNNORMALIZED}
    message = run_cli(script, *make_flags(script, kwargs={"obs": "Box(0, 1e6)"}, **settings))
    assert "non-finite" in message and "at step" in message and "--learning-rate" in message
    for path in Path("run").glob("*.pt"):
        assert all(tensor.isfinite().all() for tensor in torch.load(path)["agent"].values())


@parametrize_implementations("Args.validate", where=is_deterministic)
def test_run_too_short_for_one_update_is_rejected(script):
    name = next(name for name in ("learning_starts", "num_steps", "batch_size") if has_field(script, name))
    assert f"--{name.replace('_', '-')}" in get_rejection(script, **{name: 61})
    if name == "learning_starts":
        assert "no update" in get_rejection(script, learning_starts=57, train_frequency=7)
    if has_field(script, "num_minibatches"):
        assert "--num-minibatches 11" in get_rejection(script, num_minibatches=11)


@parametrize_by_name("ppo", "a3c")
def test_too_many_processes_are_rejected(script):
    assert "256" in get_rejection(script, num_envs=1000, async_envs=True, total_timesteps=10**6)

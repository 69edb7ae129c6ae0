"""--device cuda and --compile. The CUDA tests skip where there is no GPU."""

import copy
import types
from unittest import mock

import pytest
import torch
from harness import (
    LEARNING,
    SCRIPTS,
    assert_close,
    build_agent,
    has_field,
    has_network,
    is_deterministic,
    load_patched_script,
    parametrize_implementations,
    parametrize_scripts,
    read_checkpoint,
    read_result,
    read_scalar,
    run_cli,
    run_training,
    spy_on,
)

gpu_scripts = parametrize_scripts(lambda script: has_network(script) and is_deterministic(script))
SLOW_CPU_SCRIPTS = ("rainbow", "sac", "ppo", "recurrent_ppo")


def record_update_inputs(script, device):
    with spy_on(script.Agent, "update") as update:
        run_training(script, "DelayedReward", device=device, total_timesteps=14, run_dir="inputs")
    return update.call_args.args[1:]


def set_learning_rates(script, agent, learning_rate):
    for optimizer in script.find_optimizers(agent).values():
        SCRIPTS["dqn"].set_learning_rate(optimizer, learning_rate)


def patch_noise(script):
    """Gives the script a torch whose Gaussian noise is constant, so that the order of draws does not matter."""
    patched_torch = types.ModuleType("patched_torch")
    vars(patched_torch).update({name: value for name, value in vars(torch).items() if not name.startswith("__")})
    patched_torch.randn = lambda size, device: torch.arange(size, device=device).cos()
    patched_torch.randn_like = lambda x: torch.arange(x.numel(), device=x.device).cos().view_as(x)
    return mock.patch.object(script, "torch", patched_torch)


@pytest.mark.parametrize(
    ("name", "device"),
    [pytest.param(name, "cpu", marks=pytest.mark.slow) for name in SLOW_CPU_SCRIPTS]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in SCRIPTS if has_field(SCRIPTS[name], "compile")],
)
def test_compiled_update_matches_eager_and_follows_the_schedule(name, device):
    script = SCRIPTS[name]
    inputs = record_update_inputs(script, device)
    eager = build_agent(script, "DelayedReward", device=device)[2]
    args, env, compiled = build_agent(script, "DelayedReward", device=device, compile=True, run_dir="run")
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with script.Run() as run:
        run.start(args, env, compiled, None)
        with patch_noise(script):
            for learning_rate in (0.01, 0.03, 0.002, 0.02):
                for agent in (eager, compiled):
                    set_learning_rates(script, agent, learning_rate)
                expected, actual = eager.update(*inputs), compiled.update(*inputs)
                for key in expected:
                    assert_close(actual[key].cpu(), expected[key].numpy(force=True), 1e-3)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graph_count + 1
        for key, value in eager.state_dict().items():
            assert_close(compiled.state_dict()[key].cpu(), value.cpu().numpy(), 1e-3)

        set_learning_rates(script, compiled, 0)
        before = copy.deepcopy(dict(compiled.named_parameters()))
        losses = {next(iter(compiled.update(*inputs).values())).item() for _ in range(3)}
        for key, parameter in compiled.named_parameters():
            assert not parameter.requires_grad or torch.allclose(before[key], parameter, rtol=0, atol=1e-12)
        if not has_field(script, "tau"):  # whose target networks move at any learning rate
            assert len(losses) == (3 if has_field(script, "noise_scale") else 1)  # noise is resampled


def add_second_network(optimizer, step="take_gradient_step(self.extra_optimizer, extra_loss)"):
    """A copy of dqn.py that also predicts the reward."""
    network = f"        self.extra = nn.Linear(4, 1)\n        self.extra_optimizer = {optimizer}\n"
    update = f"        extra_loss = F.mse_loss(self.extra(batch.obs)[:, 0], batch.reward)\n        {step}\n"
    init_line, return_line = "        self.q_target = copy", '        return {"td_loss"'
    return load_patched_script(SCRIPTS["dqn"], (init_line, network + init_line), (return_line, update + return_line))


def test_compiled_copy_with_a_second_optimizer_trains_like_the_eager_one():
    script = add_second_network("torch.optim.AdamW(self.extra.parameters(), 0.01)")
    runs = [run_training(script, compile=value, run_dir=str(value)) for value in (False, True)]
    eager, compiled = (read_checkpoint(run)["agent"] for run in runs)
    initial = build_agent(script)[2].state_dict()
    for name in ("extra.weight", "q.head.0.weight"):
        assert_close(compiled[name], eager[name].numpy(), 1e-3)
        assert (compiled[name] - initial[name]).abs().max() > 0.02


@pytest.mark.parametrize(
    "arguments",
    [
        ["torch.optim.SGD(self.extra.parameters(), 0.1)"],
        ["torch.optim.Adam(self.extra.parameters())", "extra_loss.backward(); self.extra_optimizer.step()"],
    ],
)
def test_update_that_is_not_one_graph_stops_and_resumes_eagerly(arguments):
    script = add_second_network(*arguments)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        run_training(script, compile=True)
    assert run_cli(script, "--resume", "run", "--no-compile") is None


@pytest.mark.gpu
@gpu_scripts
def test_script_learns_on_the_gpu_and_resumes_on_either_device(script):
    directory = run_training(script, "DelayedReward", device="cuda", compile=True, **LEARNING)
    assert read_result(directory)["eval_returns"] == [1] * 20
    eager_flags = ["--no-compile"] if has_field(script, "compile") else []
    for steps, device in [("1600", "cpu"), ("1700", "cuda")]:
        assert run_cli(script, "--resume", "run", "--total-timesteps", steps, "--device", device, *eager_flags) is None
    assert read_scalar("eval/episodic_return")[-2:] == [(1600, 1), (1700, 1)]


@pytest.mark.gpu
@parametrize_scripts(lambda script: has_field(script, "compile") and not has_field(script, "memory_size"))
def test_update_never_synchronizes_with_the_gpu(script):
    inputs = record_update_inputs(script, "cuda")
    *_, agent = build_agent(script, "DelayedReward", device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(value.is_cuda for value in agent.update(*inputs).values())
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@parametrize_implementations("build_cnn")
def test_script_learns_from_pixels_on_the_gpu(script):
    directory = run_training(script, "DelayedReward", {"image": [8, 8, 1]}, device="cuda", **LEARNING)
    assert read_result(directory)["eval_returns"] == [1] * 20

"""A researcher's copy of a script can use PyTorch as it would anywhere else."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    assert_resume_loses_no_state,
    build_agent,
    is_state_equal,
    load_patched_script,
    make_flags,
    parametrize_by_name,
    parametrize_implementations,
    read_checkpoint,
    run_training,
)

families = parametrize_by_name("dqn", "td3", "ppo")


def extend_agent_init(script, code, *replacements):
    """Loads a copy with more lines at the end of `Agent.__init__`."""
    end = re.search(r"^class Agent.*?__init__.*?\n(\n    [@d].*?\()", script.SOURCE.decode(), re.M | re.S)[1]
    lines = "".join(f"        {line}\n" for line in code.splitlines())
    return load_patched_script(script, (end, lines + end), *replacements)


@parametrize_implementations("find_optimizers")
def test_any_optimizer_or_scheduler_is_saved_and_resumed(script, monkeypatch):
    code = """self.extra = nn.Linear(2, 2)
self.extra.optimizers = [torch.optim.RMSprop(self.extra.parameters(), momentum=0.9)]
self.schedulers = {"cosine": torch.optim.lr_scheduler.CosineAnnealingLR(self.extra.optimizers[0], 99)}"""
    step = """        self.extra.zero_grad()
        self.extra(torch.ones(2)).square().sum().backward()
        self.extra.optimizers[0].step()
        self.schedulers["cosine"].step()
"""
    update = re.search(r"    def update\(self, batch.*\n", script.SOURCE.decode())[0]
    copy = extend_agent_init(script, code, (update, update + step), ("optim.Adam(", "optim.AdamW("))
    assert_resume_loses_no_state(copy, monkeypatch)
    checkpoint = read_checkpoint()
    assert checkpoint["agent.schedulers.cosine"]["last_epoch"] > 3 and checkpoint["agent.extra.optimizers.0"]["state"]


@families
def test_spectral_norm_an_unused_head_and_frozen_parameters_train(script):
    last_line = re.search(r"    return nn.Sequential\(\*layers, .*input_size.*", script.SOURCE.decode())[0]
    changes = """    net[0].bias.requires_grad_(False)
    net[-1].unused_head = nn.Linear(2, 2)
    nn.utils.parametrizations.spectral_norm(net[0])
    return net"""
    copy = load_patched_script(script, (last_line, f"{last_line.replace('return', 'net =')}\n{changes}"))
    start = build_agent(copy)[2].state_dict()
    end = read_checkpoint(run_training(copy))["agent"]
    updated = {name for name in start if "_target" not in name and not is_state_equal(start[name], end[name])}
    assert any(name.endswith("0.parametrizations.weight.original") for name in updated)
    assert not any("unused_head" in name or name.endswith(".0.bias") for name in updated)


@families
def test_hooks_of_every_layer_are_called(script):
    code = """self.called = set()
for name, layer in self.named_modules():
    if isinstance(layer, nn.Linear):
        layer.register_forward_hook(lambda *_, name=name: self.called.add(name))"""
    copy = extend_agent_init(script, code)
    agents = []
    copy.train(copy.parse_args(make_flags(script)), lambda agent, _: agents.append(agent))
    assert agents[0].called == {name for name, layer in agents[0].named_modules() if isinstance(layer, torch.nn.Linear)}


@parametrize_by_name("td3")
def test_state_that_would_not_load_fails_before_training(script):
    notes = "notes=import_module('types').SimpleNamespace(state_dict=lambda: {'values': np.zeros(2)})"
    copy = load_patched_script(script, ("buffer=buffer)", f"buffer=buffer, {notes})"))
    with pytest.raises(pickle.UnpicklingError, match="numpy"):
        run_training(copy)
    assert not Path("run/checkpoint.pt").exists()


@parametrize_by_name("td3")
def test_copy_can_add_a_vector_field_and_delete_a_flag(script):
    """As docs/research.md describes."""
    source = script.SOURCE.decode()
    copy = load_patched_script(
        script,
        ("still bootstraps\n", "still bootstraps\n    goal: Tensor\n"),
        ("next_obs=obs_space)", "next_obs=obs_space, goal=Box(0, 1, (2,)))"),
        ("next_obs, terminated)\n", "next_obs, terminated, [1, 2])\n"),
        (re.search(r"    learning_starts: .*\n", source)[0], ""),
        (re.search(r"        if self.total_timesteps //.*\n.*\n", source)[0], "        pass\n"),
        ("--learning-starts 1000", ""),
        ("args.learning_starts", "0"),
    )
    assert read_checkpoint(run_training(copy))["buffer"]["columns"][-1].tolist() == [[1, 2]] * 40


@parametrize_implementations("ReplayBuffer.load_state_dict")
def test_wrapped_buffer_loads_into_a_larger_one(script):
    state = read_checkpoint(run_training(script))["buffer"]
    args, env, _ = build_agent(script, buffer_size=100)
    buffer = script.ReplayBuffer(args, env.observation_space, env.action_space)
    buffer.load_state_dict(state)
    assert len(buffer) == 40 and is_state_equal(list(buffer.gather(np.arange(40))), state["columns"])

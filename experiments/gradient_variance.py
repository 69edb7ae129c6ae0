"""A critic reduces REINFORCE's variance: three estimates of one policy's gradient, from the same CartPole episodes.

python -m experiments.gradient_variance
"""

import copy
from typing import Any

import numpy as np
import torch
import tyro

import a2c
import reinforce
from tools.plot import create_figure

from . import lab

TOTAL_TIMESTEPS = 40_000
EPISODE_COUNT = 20
ESTIMATORS = ("return", "return − mean return", "A2C's advantage")


def collect_episode(agent: a2c.Agent, env: Any, seed: int) -> a2c.Rollout:
    obs, _ = env.reset(seed=seed)
    transitions = []
    done = False
    while not done:
        action = agent.act(obs, sample=True)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
        transitions.append(([obs], [action], [reward], [next_obs], [terminated], [done]))
        obs = next_obs
    return copy.deepcopy(agent.normalizer)(a2c.stack_steps(transitions, "cpu"))  # a call updates the statistics


def compute_metrics(agent: Any, env: Any) -> list[float]:
    """Returns, per estimator, log₁₀ of the gradient's variance across episodes, summed over the actor's parameters."""
    rollouts: Any = [collect_episode(agent, env, seed) for seed in range(EPISODE_COUNT)]
    batches = [agent.make_batch(rollout) for rollout in rollouts]
    returns = [reinforce.Agent.compute_returns(agent, rollout).flatten() for rollout in rollouts]
    baseline = torch.cat(returns).mean()
    actor_parameters = list(agent.actor.parameters())
    variances = []
    for weights in (returns, [value - baseline for value in returns], [batch.advantage for batch in batches]):
        gradients = []
        for batch, weight in zip(batches, weights, strict=True):
            loss = agent.compute_losses(batch._replace(advantage=weight))["policy_loss"] * len(weight)
            gradients.append(torch.cat([gradient.ravel() for gradient in torch.autograd.grad(loss, actor_parameters)]))
        variances.append(torch.stack(gradients).var(0).sum().log10().item())
    return variances


def run_trial(variant: str, seed: int, options: lab.Options) -> np.ndarray:
    return lab.train_and_measure(
        a2c, compute_metrics, seed=seed, total_timesteps=options.scale_steps(TOTAL_TIMESTEPS), num_envs=4
    )


def main(options: lab.Options) -> None:
    runs = np.array(lab.run_trials(run_trial, ["a2c"], options)["a2c"])
    figure, (axes,) = create_figure(1)
    curves = {name: runs[:, :, index] for index, name in enumerate(ESTIMATORS)}
    steps = lab.get_evaluation_steps(options.scale_steps(TOTAL_TIMESTEPS))
    lab.plot_and_summarize(
        axes, steps, curves, xlabel="steps of A2C's training", ylabel="log₁₀ of the gradient's variance"
    )
    lab.save_experiment_figure(figure, options, "gradient_variance")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS[:10])))

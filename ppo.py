"""PPO: A2C that learns from each rollout many times.

After one gradient step the data is no longer the policy's own, and more steps on it can wreck the policy.
PPO weighs each action by how much likelier it has become, and clips that ratio, so that going far gains nothing.

Paper:  Schulman et al. (2017), Proximal policy optimization algorithms
Parent: a2c.py
Run:    python ppo.py --env-id CartPole-v1
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1"]
# ///

from __future__ import annotations

import json
import math
import multiprocessing
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import metadata, util
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, Self

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads soon sleep, so that runs can share cores
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors get large pages, which are faster to claim

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train an agent on a Gymnasium environment. Counts and periods are in environment steps."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Id for an environment of your own
    total_timesteps: Count = 150_000  # length of the run
    gamma: Fraction = 0.99  # discount factor γ
    learning_rate: Real = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0, so that the policy settles
    hidden_sizes: tuple[Count, ...] = (64, 64)  # widths of the hidden layers
    num_envs: Count = 8  # environments stepped together
    num_steps: Count = 256  # steps of each environment in a rollout
    update_epochs: Count = 10  # passes over each rollout
    num_minibatches: Count = 8  # updates in a pass
    clip_coef: Real = 0.2  # ε: how far from 1 an action's probability ratio may go and still be rewarded
    gae_lambda: Fraction = 0.95  # λ: 0 trusts the critic after one step; 1 gives the n-step return
    ent_coef: Real = 0.0  # weight of the entropy bonus
    vf_coef: Real = 0.5  # weight of the critic's loss
    max_grad_norm: Real = 0.5  # longer gradients are scaled down, so one bad batch does little harm; 0 is no limit
    start_std: Positive = 0.5  # σ of continuous actions, which span ±1, at the start
    normalize_obs: bool = True  # standardise vector observations by their running mean and variance
    normalize_rewards: bool = True  # scale rewards so that returns are near 1, whatever the task

    env_kwargs: Json = field(default_factory=dict)  # arguments for the environment
    async_envs: bool = False  # step each environment in a process of its own: for slow simulators
    seed: Natural = 1  # the same seed gives the same run on CPU
    device: str = "cpu"  # cpu, cuda or mps
    threads: Natural = 0  # CPU threads; 0 chooses by the size of the networks
    compile: bool = False  # compile the update: a slower start, then faster steps
    eval_frequency: Natural = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Count = 10  # episodes in an evaluation
    eval_max_steps: Count = 10_000  # cap on an evaluation episode, where the environment has no time limit
    checkpoint_frequency: Natural = 50_000  # steps between checkpoints; 0 saves only at the start and the end
    run_dir: str | None = None  # folder for the run; by default a new one under runs/
    resume: str | None = None  # folder of a run to continue, with its saved settings


class Rollout(NamedTuple):
    obs: Tensor  # [T, N, *obs_shape]: T steps of N environments
    action: Tensor  # [T, N, action_size]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, *obs_shape], never from a reset: an episode's true last observation
    terminated: Tensor  # [T, N], 1 where the task ended
    done: Tensor  # [T, N], 1 where the task ended or its time ran out


class Batch(NamedTuple):
    obs: Tensor  # [B, *obs_shape]
    action: Tensor  # [B, action_size]
    advantage: Tensor  # [B]
    value_target: Tensor  # [B]
    log_prob: Tensor  # [B], under the policy that acted


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """y_t = x_t + d_t y_{t+1}, from the last step back. A discount of 0 keeps the next episode out of the sum."""
    sums, following = values.cpu().numpy().copy(), 0
    for t, discount in reversed(list(enumerate(discounts.cpu().numpy()))):
        sums[t] = following = sums[t] + discount * following
    return torch.from_numpy(sums).to(values.device)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Box, action_space: Box | MultiDiscrete) -> None:
        super().__init__()
        if args.num_envs * args.num_steps < max(args.num_minibatches, 2):
            raise RunError("a rollout needs 2 steps or more, and one for each minibatch; raise --num-steps")
        self.args = args
        self.encoder = Encoder(obs_space, args.normalize_obs)
        self.policy = Gaussian(action_space, args) if isinstance(action_space, Box) else Categorical(action_space)
        self.actor = MLP(self.encoder.size, *args.hidden_sizes, self.policy.size, gain=0.01)  # no action is favoured
        self.critic = MLP(self.encoder.size, *args.hidden_sizes, 1, gain=1)
        self.reward_scaler = RewardScaler(args)
        self.optimizer = Adam(self.parameters(), args.learning_rate, eps=1e-5, max_grad_norm=args.max_grad_norm)

    @torch.inference_mode()
    def act(self, obs: np.ndarray) -> np.ndarray:
        outputs = self.actor(self.encoder(to_tensor(obs[None], self.args.device)))
        return self.policy.mode(outputs).cpu().numpy()[0]  # a = argmax_a π(a | s)

    @torch.inference_mode()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        outputs = self.actor(self.encoder(to_tensor(obs, self.args.device)))
        return self.policy.sample(outputs).cpu().numpy()  # a ~ π(· | s), for each row

    def advantages(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        # δ_t = r_t + γ V(s_{t+1}) − V(s_t). A time limit is not an ending, so only `terminated` drops V(s_{t+1}).
        delta = rollout.reward + self.args.gamma * (1 - rollout.terminated) * next_value - value
        # A_t = δ_t + γλ δ_{t+1} + (γλ)² δ_{t+2} + … within the episode, however it ends
        return discounted_sums(delta, self.args.gamma * self.args.gae_lambda * (1 - rollout.done))  # [T, N]

    @torch.no_grad()  # advantages and targets are labels: no gradient flows into them
    def make_batch(self, rollout: Rollout) -> Batch:
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        features = self.encoder(obs)
        value = self.critic(features).view_as(rollout.reward)
        next_value = self.critic(self.encoder(rollout.next_obs.flatten(0, 1))).view_as(value)
        advantage = self.advantages(rollout, value, next_value)
        log_prob, _ = self.policy.log_prob_and_entropy(self.actor(features), action)
        return Batch(obs, action, advantage.flatten(), (advantage + value).flatten(), log_prob)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.encoder(batch.obs)
        log_prob, entropy = self.policy.log_prob_and_entropy(self.actor(features), batch.action)
        # L_π = −mean min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), ρ = π(a | s) / π_old(a | s): nothing is gained by going far
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        policy_loss = -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()
        # L_V = mean (V(s) − target)²
        value_loss = F.mse_loss(self.critic(features).squeeze(1), batch.value_target)
        with torch.no_grad():  # only for the logs: how far the policy has moved
            moved = {"approx_kl": (ratio - 1 - log_ratio).mean(), "clipfrac": (ratio != clipped).float().mean()}
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **moved}

    def total_loss(self, losses: dict[str, Tensor]) -> Tensor:
        # L = L_π + c_V L_V − c_H H: the bonus for entropy keeps the policy from settling too soon
        loss = losses["policy_loss"] + self.args.vf_coef * losses["value_loss"]
        return loss - self.args.ent_coef * losses["entropy"] if self.args.ent_coef else loss

    def update(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.losses(batch)
        self.optimizer.minimize(self.total_loss(losses))
        return {name: value.detach() for name, value in losses.items()}


def train(args: Args) -> None:
    seed_everything(args.seed)
    envs = make_envs(args)
    agent = make_agent(args, envs.single_observation_space, envs.single_action_space)
    steps: list[tuple] = []

    with closing(envs), Run(args, agent) as run:
        obs, _ = envs.reset(seed=[run.env_seed(i) for i in range(args.num_envs)])
        for step in run.steps(args.num_envs):
            action = agent.explore(obs)
            next_obs, reward, terminated, truncated, info = envs.step(action)
            done = terminated | truncated
            steps.append((obs, action, reward, next_obs, terminated, done))
            obs = next_obs
            if info:  # an episode has ended
                for score, length in zip(info["return"][done], info["length"][done], strict=True):
                    run.log_episode(score, length)
                obs, _ = envs.reset(options={"reset_mask": done})

            if len(steps) == args.num_steps:
                rollout, steps = stack(steps, args.device), []
                batch = agent.make_batch(agent.reward_scaler(rollout))
                if args.anneal_lr:
                    agent.optimizer.lr.fill_(linear(args.learning_rate, 0, step / args.total_timesteps))
                run.log_losses({"explained_variance": explained_variance(batch)})
                # Standardised advantages weigh the policy against the other losses alike in every rollout.
                batch = batch._replace(advantage=standardize(batch.advantage))
                for _ in range(args.update_epochs):
                    for minibatch in shuffle_and_split(batch, args.num_minibatches):
                        run.log_losses(agent.update(minibatch))
                agent.encoder.observe(rollout.obs)  # only now: the update must see the policy that acted


# ----------------------------------------------------------------------------------------------------------------------
# Building blocks. The algorithm is whole above this line.
# ----------------------------------------------------------------------------------------------------------------------


class Gaussian(nn.Module):
    """Continuous actions. The network gives the means; the spread is learned, and the same in every state."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.size = space.shape[0]
        self.log_std = nn.Parameter(torch.full(space.shape, math.log(args.start_std)))

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def sample(self, mean: Tensor) -> Tensor:
        # Only the environment's copy is clipped to the bounds: the log-probability is that of the draw itself.
        return mean.addcmul(self.log_std.exp(), torch.randn_like(mean))

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log π(a | s) for each row, and the mean entropy."""
        log_normalizer = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * self.size
        distance = ((action - mean) / self.log_std.exp()).square().sum(-1)
        return -0.5 * distance - log_normalizer, log_normalizer + 0.5 * self.size


class Categorical(nn.Module):
    """Independent choices: one for Discrete, several for MultiDiscrete, and a Bernoulli for each bit of MultiBinary."""

    def __init__(self, space: MultiDiscrete) -> None:
        super().__init__()
        options = torch.tensor(space.nvec)[:, None]
        self.padding = nn.Buffer(-1e9 * (torch.arange(int(options.max())) >= options))  # [choices, most options]
        self.size = self.padding.numel()

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs.view(-1, *self.padding.shape) + self.padding  # [B, choices, most options]

    def mode(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).argmax(2)

    def sample(self, outputs: Tensor) -> Tensor:
        return self.mode(outputs - torch.empty_like(outputs).exponential_().log_())  # the argmax under Gumbel noise

    def log_prob_and_entropy(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log π(a | s) for each row, and the mean entropy."""
        log_probs = self.logits(outputs).log_softmax(2)
        log_prob = log_probs.gather(2, action[:, :, None]).sum((1, 2))
        return log_prob, (log_probs.exp() * log_probs).sum() / -len(action)


class RunningMoments(nn.Module):
    """The mean and variance of all the rows seen so far."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean, self.var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.std = nn.Buffer(torch.ones(shape))

    def update(self, rows: Tensor) -> None:
        share = len(rows) / self.count.add_(len(rows))
        mean = rows.mean(0)
        self.var.lerp_((rows - mean).square().mean(0) + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)
        self.std.copy_((self.var + 1e-8).sqrt())


class RewardScaler(nn.Module):
    """Divides rewards by the root mean square of each episode's running discounted sum. Logs keep the raw ones."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.running: Any = 0.0  # for each environment
        self.count, self.mean_square = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0.0))

    def forward(self, rollout: Rollout) -> Rollout:
        if not self.args.normalize_rewards:
            return rollout
        sums = rollout.reward.cpu().numpy().astype(float)
        for t, discount in enumerate(self.args.gamma * (1 - rollout.done.cpu().numpy())):
            sums[t] += self.running
            self.running = discount * sums[t]
        self.mean_square.add_((np.square(sums).mean() - self.mean_square.item()) / self.count.add_(1).item())
        return rollout._replace(reward=rollout.reward / math.sqrt(self.mean_square.item() + 1e-8))


class Encoder(nn.Module):
    """Turns an observation into `size` features: convolutions for an image, standardisation for a vector."""

    def __init__(self, obs_space: Box, normalize: bool) -> None:
        super().__init__()
        self.size, self.is_image = obs_space.shape[0], len(obs_space.shape) == 3
        self.moments = RunningMoments(self.size) if normalize and not self.is_image else None
        if self.is_image:
            channels, *sides = obs_space.shape
            self.brightest = float(obs_space.high.max())
            self.layers = nn.Sequential()
            # The DQN paper's layers need 36 pixels a side; smaller images get MinAtar's single layer.
            for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(sides) >= 36 else [(16, 3, 1)]:
                self.layers.extend([initialize(nn.Conv2d(channels, width, kernel, stride)), nn.ReLU(inplace=True)])
                channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
            self.size = 8 * channels  # 512 or 128, as in those two networks
            self.layers.extend([nn.Flatten(), initialize(nn.Linear(channels * math.prod(sides), self.size)), nn.ReLU()])

    def forward(self, obs: Tensor) -> Tensor:
        if not self.is_image:
            return ((obs - self.moments.mean) / self.moments.std).clamp(-10, 10) if self.moments else obs
        pixels = obs.to(torch.float32, memory_format=torch.channels_last)  # the layout that convolves fastest
        return self.layers(pixels.div_(self.brightest))

    def observe(self, obs: Tensor) -> None:
        if self.moments:
            self.moments.update(obs.view(-1, self.size))


class MLP(nn.ModuleList):
    def __init__(self, *sizes: int, gain: float) -> None:
        super().__init__(initialize(nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(sizes[:-1]))
        self.append(initialize(nn.Linear(sizes[-2], sizes[-1]), gain))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self
        for layer in hidden:
            x = layer.forward(x).tanh_()  # calling the layer would also look for hooks, which is slow at this size
        return last.forward(x)


def initialize(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)  # scales all directions alike, so signals neither fade nor blow up
    nn.init.zeros_(layer.bias)
    return layer


def standardize(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)  # 0, not NaN, for a single value


def stack(steps: list[tuple], device: str) -> Rollout:
    columns = [np.array(column) for column in zip(*steps, strict=True)]
    columns = [column.astype(np.float32) if column.dtype in (float, bool) else column for column in columns]
    return Rollout(*(to_tensor(column, device) for column in columns))


def shuffle_and_split(batch: Batch, parts: int) -> Iterator[Batch]:
    for index in torch.randperm(len(batch.obs), device=batch.obs.device).tensor_split(parts):
        yield Batch(*(column.index_select(0, index) for column in batch))


def explained_variance(batch: Batch) -> Tensor:
    """1 for a perfect critic, and 0 for one no better than a constant."""
    return 1 - batch.advantage.var(correction=0) / (batch.value_target.var(correction=0) + 1e-8)


class Adam(nn.Module):
    """PyTorch's Adam with its state in a module: saved and moved with the agent, and compiled whole with the loss."""

    def __init__(self, params: Iterable[Tensor], lr: float, eps: float = 1e-8, max_grad_norm: float = 0) -> None:
        super().__init__()
        self.params, self.eps, self.max_grad_norm = list(params), eps, max_grad_norm
        self.lr = nn.Buffer(torch.tensor(float(lr)))  # a tensor, so that a compiled update follows a schedule
        self.count = nn.Buffer(torch.tensor(0.0))
        for i, param in enumerate(self.params):
            self.register_buffer(f"mean_{i}", torch.zeros_like(param))
            self.register_buffer(f"square_{i}", torch.zeros_like(param))

    def minimize(self, loss: Tensor) -> None:
        """One step down the gradient of the loss, for these parameters alone."""
        self.step(torch.autograd.grad(loss, self.params))

    @torch.no_grad()
    def step(self, gradient: Sequence[Tensor]) -> None:
        grads = [grad.contiguous() for grad in gradient]  # the kernel ignores strides
        if self.max_grad_norm:
            norm = torch.linalg.vector_norm(torch.cat([grad.ravel() for grad in grads]))
            excess = (norm / self.max_grad_norm).clamp(min=1)
            grads = [grad / excess for grad in grads]
        state: Any = self._buffers.values()
        lr, count, *moments = state
        means, squares, count = moments[0::2], moments[1::2], count.add_(1)
        if not torch.compiler.is_compiling():
            options: Any = dict(beta1=0.9, beta2=0.999, eps=self.eps, weight_decay=0, amsgrad=False, maximize=False)
            return torch._fused_adam_(self.params, grads, means, squares, [], [count] * len(grads), lr=lr, **options)
        # The compiler cannot see into that kernel, and PyTorch's traceable form gives NaN at a learning rate of 0.
        # The corrections for starting at 0 are stacked so that they are worked out once, and not for every weight.
        step_size, scale = torch.stack([lr / (1 - 0.9**count), 1 / (1 - 0.999**count)])
        for param, grad, mean, square in zip(self.params, grads, means, squares, strict=True):
            mean.lerp_(grad, 1 - 0.9)
            square.lerp_(grad.square(), 1 - 0.999)
            param -= step_size * mean / ((scale * square).sqrt() + self.eps)


def linear(start: float, end: float, progress: float, duration: float = 1) -> float:
    """A schedule: from `start` to `end` as `progress` goes from 0 to `duration`, and level after that."""
    return end if progress >= duration else start + (end - start) * progress / duration


def to_tensor(array: np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=device.startswith("cuda"))


# ----------------------------------------------------------------------------------------------------------------------
# Plumbing: environments, evaluation, the run folder and the command line. Nothing below is particular to the algorithm.
# ----------------------------------------------------------------------------------------------------------------------

SCRIPT = Path(__file__)
CHECKPOINT_FORMAT = 1
LOG_FREQUENCY = 1_000
MAX_THREADS = min(torch.get_num_threads(), 4)


class RunError(Exception):
    """A problem that the user can mend, shown as a short message without a traceback."""


def adapt_observations(space: gym.Space) -> tuple[Box, Callable[[Any], np.ndarray]]:
    """What the agent sees, and a function that copies an observation into that form."""
    if axes := image_axes(space):
        brightest = int(np.max(space.high)) if isinstance(space, Box) else 1
        image = lambda obs: np.atleast_3d(obs).transpose(axes).astype(np.uint8, order="C")
        return Box(0, max(brightest, 1), image(np.zeros(space.shape or ())).shape, np.uint8), image
    if not space.is_np_flattenable:
        raise RunError(f"observations from {space} vary in size; wrap the environment to give them a fixed size")
    flatten: Any = np.asarray if isinstance(space, Box) else partial(gym.spaces.flatten, space)  # Discrete is one-hot
    return Box(-np.inf, np.inf, (gym.spaces.flatdim(space),)), lambda obs: flatten(obs).astype("f4").ravel()


def image_axes(space: gym.Space) -> tuple[int, ...] | None:
    """The order that puts an image's channels first. An image is a uint8 or bool Box, at least 8 pixels a side."""
    if not isinstance(space, Box) or space.dtype not in (np.uint8, np.bool_) or len(space.shape) not in (2, 3):
        return None
    shape = (*space.shape, 1)[:3]
    axes = (0, 1, 2) if shape[0] < shape[2] and shape[0] != shape[1] else (2, 0, 1)
    return axes if min(shape[axes[1]], shape[axes[2]]) >= 8 else None


def adapt_actions(space: gym.Space) -> tuple[Box | MultiDiscrete, Callable[[Any], Any]]:
    """What the agent chooses from, and a function that turns its choice into the environment's action."""
    if isinstance(space, Box):
        return adapt_box(space)
    if isinstance(space, Discrete):
        start = int(space.start)
        return MultiDiscrete([int(space.n)]), lambda action: start + action.item()
    if isinstance(space, MultiBinary):
        return MultiDiscrete([2] * math.prod(space.shape)), lambda action: action.reshape(space.shape).astype(np.int8)
    if isinstance(space, MultiDiscrete):
        convert = lambda action: (space.start + action.reshape(space.shape)).astype(space.dtype)
        return MultiDiscrete(space.nvec.ravel()), convert
    raise unsupported_actions(space)


def adapt_box(space: Box) -> tuple[Box, Callable[[np.ndarray], np.ndarray]]:
    """Maps ±1 onto the bounds of each dimension that has two. The result is clipped, so the space contains it."""
    low = np.where(is_bounded(space), space.low.astype(float), -1).ravel()
    high = np.where(is_bounded(space), space.high.astype(float), 1).ravel()
    middle, reach, integers = (low + high) / 2, (high - low) / 2, not np.issubdtype(space.dtype, np.floating)

    def convert(action: np.ndarray) -> np.ndarray:
        if False in np.isfinite(action).tobytes():
            raise RunError("the policy gave a non-finite action; lower --learning-rate, or scale the observations")
        action = (middle + reach * action).reshape(space.shape).clip(space.low, space.high)
        return np.asarray(action.round() if integers else action, space.dtype)

    return Box(-1, 1, low.shape), convert


def is_bounded(space: Box) -> np.ndarray:
    """For each dimension. Bounds like the largest float32 stand for infinity."""
    return space.bounded_below & space.bounded_above & (abs(np.array([space.low, space.high], float)).max(0) < 1e30)


def unsupported_actions(space: gym.Space) -> RunError:
    scripts = {Discrete: "dqn.py or ppo.py", Box: "td3.py, sac.py or ppo.py"}
    scripts |= {MultiDiscrete: "ppo.py", MultiBinary: "ppo.py"}
    remedy = scripts.get(type(space), "a wrapper that makes them Discrete or Box")
    return RunError(f"{SCRIPT.name} cannot choose actions from {space}; use {remedy}")


class Adapter(gym.Wrapper):
    """Settles the spaces so that the agent never branches on them, and keeps each episode's true score."""

    observation_space: Any
    action_space: Any

    def __init__(self, env: gym.Env, atari: bool = False) -> None:
        super().__init__(env)
        self.action_space, self.convert_action = adapt_actions(env.action_space)
        self.observation_space, self.convert_obs = adapt_observations(env.observation_space)
        self.clip_rewards, self.stack_depth = atari, 4 if atari else 1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.score, self.length = 0.0, 0
        return self.observe(self.env.reset(seed=seed, options=options or None)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, raw_reward, terminated, truncated, _ = self.env.step(self.convert_action(action))
        reward = np.asarray(raw_reward, float).item()
        if not abs(reward) < 3e38:  # float32 holds no more
            raise RunError(f"the environment gave a non-finite reward ({reward}); mend it there")
        self.score, self.length = self.score + reward, self.length + 1
        info = {"return": self.score, "length": self.length} if terminated or truncated else {}
        reward = min(max(reward, -1.0), 1.0) if self.clip_rewards else reward
        return self.observe(obs), reward, bool(terminated), bool(truncated), info

    def observe(self, raw_obs: Any) -> Any:
        obs = self.convert_obs(raw_obs)
        if False in np.isfinite(obs).tobytes():  # much faster than all() on a short array
            raise RunError("the environment gave a non-finite observation; mend it there")
        return obs


def make_env(args: Args) -> Adapter:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for --env-id module:Id
    warnings.filterwarnings("ignore", ".*is out of date")  # published results use the older versions
    with suppress(ImportError):  # left alone, MuJoCo writes its warnings to a file in the working directory
        import mujoco

        mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or warnings.warn(text, stacklevel=1))
    try:
        if re.search(r"^ale_py:|^ALE/|NoFrameskip-v", args.env_id):
            return Adapter(make_atari(args), atari=True)
        if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            require("minatar", "minatar")
            import minatar.gym

            minatar.gym.register_envs()
        return Adapter(gym.make(args.env_id, **args.env_kwargs))
    except Exception as error:  # an error that passed through the user's own code keeps its traceback
        frames = traceback.walk_tb((error.__context__ or error).__traceback__)
        modules = {frame.f_globals["__name__"] for frame, _ in frames} - {__name__}
        if isinstance(error, RunError) or not all(re.match("gymnasium|importlib|ale_py", name) for name in modules):
            raise
        raise RunError(f"cannot make {args.env_id}; check --env-id and --env-kwargs. {error}") from error


def make_envs(args: Args) -> Any:
    """With automatic resets off, every step is a real transition that ends on its true observation."""
    makers = [partial(make_worker_env, args, i, os.getpid()) for i in range(args.num_envs)]
    vectorize = gym.vector.AsyncVectorEnv if args.async_envs else gym.vector.SyncVectorEnv
    warnings.filterwarnings("ignore", r"(?s).*ERROR: (Received the following|Raising the last|.*RunError)")
    return vectorize(makers, autoreset_mode=gym.vector.AutoresetMode.DISABLED)


def make_worker_env(args: Args, index: int, trainer: int) -> Adapter:
    if os.getpid() != trainer:
        become_worker(args.seed, index)
        # With no core to spare, Linux wakes two workers on one core and leaves another idle. So each gets its own.
        if sys.platform == "linux" and args.num_envs >= len(cores := sorted(os.sched_getaffinity(0))):
            os.sched_setaffinity(0, [cores[index % len(cores)]])
    return make_env(args)


def become_worker(*key: int) -> None:
    """Leaves stopping to the parent, which saves first, and never outlives it."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    seed_everything(*key)

    def follow(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, args=[multiprocessing.parent_process()], daemon=True).start()


def make_atari(args: Args) -> gym.Env:
    """The DQN paper's view of a game: 84×84 grey frames, each action held for 4, and the last 4 stacked."""
    require("ale_py", "ale-py opencv-python-headless")
    require("cv2", "opencv-python-headless")
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    kwargs: Any = {"frameskip": 1, "obs_type": "grayscale", "max_episode_steps": 108_000} | args.env_kwargs
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(args.env_id, **kwargs)), 4)


def require(module: str, packages: str) -> None:
    if not util.find_spec(module):
        raise RunError(f"this environment needs an extra; run: pip install {packages}")


def make_agent(args: Args, obs_space: Any, action_space: Any) -> Agent:
    try:
        torch.zeros(1, device=args.device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise RunError(f"device {args.device} is not available; use --device cpu") from error
    torch.set_flush_denormal(True)  # Adam's averages decay into denormal numbers, which are very slow
    torch.set_num_threads(1)
    agent = Agent(args, obs_space, action_space).to(args.device)

    size, cpu = sum(param.numel() for param in agent.parameters() if param.requires_grad), torch.cpu.get_capabilities()
    torch.set_num_threads(args.threads or (MAX_THREADS if size > 1e6 else 1))  # threads do little for a small network
    # On processors like AMD's Zen 5, "bf16" only moves products from MKL to oneDNN, which is faster if they are large.
    # They stay in float32: it takes AMX to round them.
    large = size > 1e5 or size * args.num_envs > 1e6  # more environments give a product more rows
    onednn = large and cpu.get("avx512_bf16") and cpu.get("avx_vnni") and not cpu.get("amx_bf16")
    torch.backends.mkldnn.matmul.fp32_precision = "bf16" if onednn else "ieee"  # type: ignore[attr-defined]
    if args.compile:
        agent.update = compile_update(agent.update)  # type: ignore[method-assign]
    return agent


def compile_update(update: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """Loss, gradient and optimiser as one graph. CUDA replays it over the same memory, so the results are copied."""
    compiled = torch.compile(update, fullgraph=True, dynamic=False, mode="reduce-overhead")
    torch._dynamo.config.trace_autograd_ops = True
    torch._inductor.config.fallback_random = True  # PyTorch's own random numbers: the compiler's are slower
    warnings.filterwarnings("ignore", "TensorFloat32")  # advice to round the products, which would change the maths
    return lambda *inputs: {name: value.clone() for name, value in compiled(*inputs).items()}


def seed_everything(*key: int) -> None:
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def derive_seed(*key: int) -> int:
    """Hashes the key, so that neighbouring seeds, steps and environments share no random stream."""
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])


def get_random_state(device: str) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:])}
    state["cpu"] = torch.get_rng_state()
    if not device.startswith("cpu"):
        state[device] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: str) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device != "cpu" and device in state:
        torch.get_device_module(device).set_rng_state(state[device], device)


def evaluate(args: Args, agent: Agent, env: Adapter, stop: Callable[[], Any] = bool) -> list[float]:
    """The noise-free policy's returns, from the same starts every time. Training is left as it was."""
    limit = (env.spec and env.spec.max_episode_steps) or args.eval_max_steps
    returns, random_state = [], get_random_state(args.device)
    agent.eval()
    for episode in range(args.eval_episodes):
        obs, _ = env.reset(seed=derive_seed(args.seed, episode))
        done = False
        while not done and env.length < limit and not stop():
            obs, _, terminated, truncated, _ = env.step(agent.act(obs))
            done = terminated or truncated
        if not done and not stop():
            warnings.warn(f"an evaluation episode was cut at --eval-max-steps {limit}", stacklevel=1)
        returns.append(env.score)
    agent.train()
    set_random_state(random_state, args.device)
    return returns


class Run:
    """Everything around the training loop: the run folder, progress, logs, evaluation, checkpoints and Ctrl-C."""

    def __init__(self, args: Args, agent: Agent, buffer: Any = None) -> None:
        self.args, self.agent, self.buffer, self.eval_env = args, agent, buffer, make_env(args)
        self.step, self.started, self.stop_signal, self.stop_time = 0, time.monotonic(), 0, math.inf
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.episodes: list[tuple[int, float, int]] = []  # step, return and length, until the next report
        self.losses: dict[str, list[tuple[int, Any]]] = defaultdict(list)  # with steps, until the next report
        self.dir = Path(args.resume).expanduser() if args.resume else claim_folder(args)
        if args.resume:
            self.load()
        self.first_step, self.first_time = self.step, time.monotonic()
        self.last_report, self.last_line = (self.step, self.first_time), -math.inf

    def __enter__(self) -> Self:
        self.handlers = {stop: signal.signal(stop, self.request_stop) for stop in (signal.SIGINT, signal.SIGTERM)}
        write_file(self.dir / SCRIPT.name, lambda file: file.write(SCRIPT.read_bytes()))
        write_json(self.dir / "args.json", asdict(self.args))
        self.writer = SummaryWriter(self.dir.resolve(), purge_step=self.step and self.step + 1, max_queue=0)
        self.bar = tqdm(total=self.args.total_timesteps, initial=self.step, unit="step", smoothing=0.05, disable=None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.write_episodes()
        for resource in (self.bar, self.writer, self.eval_env):
            resource.close()
        for stop, handler in self.handlers.items():
            signal.signal(stop, handler)
        try:
            self.mean_losses()  # a non-finite loss is the cause of whatever broke after it
        except RunError as cause:
            error = cause
        if isinstance(error, RunError):
            raise RunError(f"at step {self.step}, {error}. The last good checkpoint is in {self.dir}") from error

    def env_seed(self, index: int = 0) -> int:
        return derive_seed(self.args.seed, self.step, index)

    def steps(self, stride: int = 1) -> Iterator[int]:
        """Yields the step count, this pass included. Between passes the agent is whole, so it is saved only there."""
        args = self.args
        self.save()
        if self.step < args.total_timesteps:
            (self.dir / "result.json").unlink(missing_ok=True)  # an extended run is unfinished again
        while self.step < args.total_timesteps and not self.stop_signal:
            self.step += stride
            yield self.step
            self.bar.update(stride)
            if self.step % LOG_FREQUENCY < stride:
                self.report()
            if self.step < args.total_timesteps:
                if args.eval_frequency and self.step % args.eval_frequency < stride:
                    self.evaluate()
                if args.checkpoint_frequency and self.step % args.checkpoint_frequency < stride:
                    self.save()
        self.finish()

    def finish(self) -> None:
        self.save()
        returns = self.evaluate()
        self.bar.close()
        if self.stop_signal:
            module = getattr(sys.modules["__main__"].__spec__, "name", None)
            command = shlex.join([sys.orig_argv[0], *(["-m", module] if module else sys.argv[:1]), "--resume"])
            print(f"Saved at step {self.step}. Continue with:\n{command} {shlex.quote(str(self.dir))}")
            raise SystemExit(128 + self.stop_signal)
        versions = {name: metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
        result = {"step": self.step, "eval_returns": returns, "wall_seconds": time.monotonic() - self.started}
        write_json(self.dir / "result.json", result | {"args": asdict(self.args), "versions": versions})
        print(f"Score: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} episodes\nFolder: {self.dir}")

    def request_stop(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and time.monotonic() > self.stop_time + 10:
            raise KeyboardInterrupt  # asked again and still no end to the step: the environment hangs
        self.stop_signal, self.stop_time = number, min(self.stop_time, time.monotonic())

    def log_episode(self, score: float, length: int) -> None:
        self.recent_returns.append(score)
        self.episodes.append((self.step, score, length))  # waking the writer's thread for each would slow the loop

    def write_episodes(self) -> None:
        episodes, self.episodes = self.episodes, []
        for step, score, length in episodes:
            self.writer.add_scalar("charts/episodic_return", score, step)
            self.writer.add_scalar("charts/episodic_length", length, step)

    def log_losses(self, losses: dict[str, Tensor]) -> None:
        for name, value in losses.items():
            # Reading it now would stall a GPU. On the CPU, small tensors that are kept fragment the memory.
            self.losses[name].append((self.step, value.item() if value.is_cpu else value))

    def mean_losses(self) -> dict[str, float]:
        losses, self.losses = self.losses, defaultdict(list)
        values = {name: np.array([float(value) for _, value in losses[name]]) for name in losses}
        broken = [(losses[name][i][0], name) for name in values for i in np.flatnonzero(~np.isfinite(values[name]))]
        if broken:
            self.step, name = min(broken, key=lambda found: found[0])
            raise RunError(f"{name} became non-finite; lower --learning-rate, or scale the rewards and observations")
        return {name: float(value.mean()) for name, value in values.items()}

    def report(self) -> None:
        self.write_episodes()
        for name, value in self.mean_losses().items():
            self.writer.add_scalar(f"losses/{name}", value, self.step)
        (step, then), now = self.last_report, time.monotonic()
        if self.step == step:
            return
        self.last_report = self.step, now
        self.writer.add_scalar("charts/SPS", (self.step - step) / max(now - then, 1e-6), self.step)
        self.writer.add_scalar("charts/wall_seconds", now - self.started, self.step)
        self.writer.flush()  # left to work beside the loop, its thread would fight it for the interpreter
        recent = f"return {np.mean(self.recent_returns):.1f}" if self.recent_returns else ""
        self.bar.set_postfix_str(recent, refresh=False)
        if self.bar.disable and now > self.last_line + 30:  # no terminal, so no bar
            self.last_line = now
            meter: Any = {"initial": self.first_step, "unit": "step", "postfix": recent, "ncols": 0}
            print(tqdm.format_meter(self.step, self.args.total_timesteps, now - self.first_time, **meter), flush=True)

    def evaluate(self) -> list[float]:
        returns = evaluate(self.args, self.agent, self.eval_env, lambda: self.stop_signal)
        if not self.stop_signal:
            self.writer.add_scalar("eval/episodic_return", np.mean(returns), self.step)
        return returns

    def save(self) -> None:
        self.report()
        self.writer.flush()
        weights = self.agent.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise RunError("the weights became non-finite; lower --learning-rate, or scale the rewards")
        checkpoint = {
            "format": CHECKPOINT_FORMAT,
            "script": SCRIPT.name,
            "args": asdict(self.args),
            "step": self.step,
            "wall_seconds": time.monotonic() - self.started,
            "agent": {name: tensor.cpu() for name, tensor in weights.items()},
            "buffer": None if self.buffer is None else self.buffer.state_dict(),
            "random": get_random_state(self.args.device),
        }
        write_file(self.dir / "checkpoint.pt", partial(torch.save, checkpoint))

    def load(self) -> None:
        checkpoint = load_checkpoint(self.dir)
        try:
            self.agent.load_state_dict(checkpoint["agent"])
        except RuntimeError as error:
            raise RunError(f"the networks have changed; resume with {self.dir / SCRIPT.name}. {error}") from error
        if self.buffer is not None:
            self.buffer.load_state_dict(checkpoint["buffer"])
        set_random_state(checkpoint["random"], self.args.device)
        self.step, self.started = checkpoint["step"], self.started - checkpoint["wall_seconds"]
        for leftover in self.dir.glob("*.partial"):
            leftover.unlink()


def claim_folder(args: Args) -> Path:
    env_name = re.sub(r"[^\w.-]", "_", args.env_id)[:80]
    name = f"{SCRIPT.stem}_{env_name}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{uuid.uuid4().hex[:6]}"
    folder = Path(args.run_dir or f"runs/{name}").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        (folder / "args.json").touch(exist_ok=False)  # of two runs that start together, only one passes
    except FileExistsError:
        raise RunError(f"{folder} is in use; choose another --run-dir, or continue it with --resume") from None
    except OSError as error:
        raise RunError(f"cannot create {folder} ({error.strerror}); choose another --run-dir") from error
    return folder


def write_file(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """Writes all or nothing: the old file stays until the new one is whole and on the disk."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with temporary.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        raise RunError(f"cannot write {path} ({error.__context__ or error}); check the disk's free space") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_file(path, lambda file: file.write(json.dumps(value, indent=2).encode()))


def load_checkpoint(folder: str | Path) -> dict[str, Any]:
    path = Path(folder).expanduser() / "checkpoint.pt"
    if not path.is_file():
        raise RunError(f"{path} does not exist; name a run's folder")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load checks no checksum
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, weights_only=True, mmap=True)
        version = int(checkpoint["format"])
    except Exception as error:
        raise RunError(f"{path} is damaged or not a plainrl checkpoint; restore a copy or start a new run") from error
    if version > CHECKPOINT_FORMAT:
        raise RunError(f"{path} has the newer format {version}; update plainrl, or use the script in that folder")
    if checkpoint["script"] != SCRIPT.name:
        raise RunError(f"{path} was written by {checkpoint['script']}; use that script")
    return checkpoint


def flag_type(metavar: str, wanted: str, read: Callable[[str], Any], valid: Callable[[Any], bool]) -> Any:
    def parse(words: list[str]) -> Any:
        with suppress(ValueError):
            if valid(value := read(words[0])):
                return value
        raise ValueError(f"expected {wanted}, not {words[0]}")

    return tyro.constructors.PrimitiveConstructorSpec(1, metavar, parse, lambda _: True, lambda x: [json.dumps(x)])


def whole(text: str) -> int:
    """Reads 1000000, 1_000_000 and 1e6 alike."""
    return int(float(text)) if float(text).is_integer() else int(text)


Count = Annotated[int, flag_type("INT", "a whole number from 1 to 1e15", whole, lambda x: 1 <= x <= 1e15)]
Natural = Annotated[int, flag_type("INT", "a whole number from 0 to 1e15", whole, lambda x: 0 <= x <= 1e15)]
Fraction = Annotated[float, flag_type("FLOAT", "a number from 0 to 1", float, lambda x: 0 <= x <= 1)]
Real = Annotated[float, flag_type("FLOAT", "a finite number, 0 or more", float, lambda x: 0 <= x < 3e38)]
Positive = Annotated[float, flag_type("FLOAT", "a finite number above 0", float, lambda x: 0 < x < 3e38)]
Json = Annotated[dict, flag_type("JSON", """an object like '{"g": 9.8}'""", json.loads, lambda x: type(x) is dict)]


def parse_args(argv: Sequence[str] | None = None) -> Args:
    args = tyro.cli(Args, args=argv)
    if not args.resume:
        return args
    saved = load_checkpoint(args.resume)["args"] | {"run_dir": args.resume, "resume": args.resume}
    saved = {name: value for name, value in saved.items() if hasattr(args, name)}
    args = tyro.cli(Args, args=argv, default=Args(**saved))
    free = {"device", "threads", "compile", "async_envs", "checkpoint_frequency"}
    for name, was in saved.items():
        now = getattr(args, name)
        if now != was and not (name in free or name.startswith("eval_") or (name == "total_timesteps" and now > was)):
            raise RunError(f"--{name.replace('_', '-')} {now} contradicts this run's {was}; drop it or start a new run")
    return args


def main() -> None:
    try:
        train(parse_args())
    except RunError as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory; lower the buffer, batch or network size. {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()


if __name__ == "__main__":
    main()

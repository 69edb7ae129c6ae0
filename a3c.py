"""A3C: A2C without synchronization, in which each worker updates the shared parameters by itself.

A2C waits for all its environments at every step. Here each worker process collects a rollout with a copy of the
parameters, and applies its gradient to the shared ones without a lock. Timing decides the order, so runs differ.

Paper:  Mnih et al. (2016), Asynchronous methods for deep reinforcement learning
Parent: a2c.py
Run:    python a3c.py --env-id CartPole-v1
"""

from __future__ import annotations

import copy
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

SCRIPT_PATH = Path(__file__)
SOURCE = SCRIPT_PATH.read_bytes()  # read before the slow imports, so that the saved source is the one that ran
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle OpenMP threads sleep early, so that runs can share cores
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors, which saves page faults

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

PositiveInt = Annotated[int, 1, 1e15]  # type, minimum, maximum
NonNegativeInt = Annotated[int, 0, 1e15]
PositiveFloat = Annotated[float, 1e-30, 1e38]
NonNegativeFloat = Annotated[float, 0, 1e38]
UnitFloat = Annotated[float, 0, 1]


@dataclass
class Args:
    """Train an agent on a Gymnasium environment. Counts and periods are in environment steps."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Id for a custom environment
    total_timesteps: PositiveInt = 150_000  # length of the run
    gamma: UnitFloat = 0.99  # discount factor γ
    learning_rate: NonNegativeFloat = 1e-3  # Adam's step size
    anneal_lr: bool = True  # anneal the learning rate linearly to 0
    hidden_sizes: Annotated[tuple[int, ...], 1, 16384] = (64, 64)  # widths of the hidden layers
    num_envs: Annotated[int, 1, 256] = 2  # worker processes, each with one environment
    num_steps: PositiveInt = 20  # steps per environment in a rollout
    gae_lambda: UnitFloat = 0.95  # λ: 0 bootstraps after one step; 1 gives the n-step return
    ent_coef: NonNegativeFloat = 0.0  # weight of the entropy bonus
    vf_coef: NonNegativeFloat = 0.5  # weight of the value loss
    max_grad_norm: NonNegativeFloat = 0.5  # maximum global L2 norm of the gradient; 0 disables clipping
    start_std: PositiveFloat = 0.5  # initial σ of continuous actions, which span ±1
    normalize_obs: bool = True  # standardize observations by their running mean and variance
    normalize_rewards: bool = True  # scale rewards so that returns have magnitude 1

    env_kwargs: dict = field(default_factory=dict)  # keyword arguments for the environment
    wrappers: dict = field(default_factory=dict)  # innermost first, like '{"module:Class": {"size": 4}}'
    images: bool = True  # detect image observations; off, every observation is flattened
    seed: NonNegativeInt = 1  # random seed; the order of updates depends on timing, so runs still differ
    device: str = "cpu"  # only cpu: the parameters are in shared memory
    threads: Annotated[int, 0, 256] = 0  # CPU threads; 0 chooses by the parameter count
    eval_frequency: NonNegativeInt = 10_000  # steps between evaluations; 0: only at the end, with no second instance
    eval_episodes: PositiveInt = 10  # episodes per evaluation
    eval_max_steps: PositiveInt = 10_000  # evaluation episode limit, if the environment has no time limit
    checkpoint_frequency: NonNegativeInt = 50_000  # steps between checkpoints; 0: only at the start and the end
    run_dir: str | None = None  # output directory; by default a new one under runs/
    resume: str | None = None  # directory of a run to continue, with its saved settings
    init_from: str | None = None  # run directory or .pt file whose agent initializes this one

    def __new__(cls, *values: Any, **kwargs: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["explicit_fields"] = set(kwargs)  # `resolve_args` must tell a given default from an omitted field
        return args

    def validate(self) -> None:
        if self.device != "cpu":
            raise RunError(f"A3C shares its parameters in CPU memory, got --device {self.device}; use a2c.py")


ATARI_FLAGS = """--total-timesteps 1e7 --no-normalize-obs --eval-frequency 25e4 --eval-max-steps 27000
    --hidden-sizes --learning-rate 2.5e-4 --no-normalize-rewards --ent-coef 0.01"""


class Rollout(NamedTuple):
    obs: Tensor  # [T, N, obs_size]: T steps of N environments
    action: Tensor  # [T, N, action_size]
    reward: Tensor  # [T, N]
    next_obs: Tensor  # [T, N, obs_size]: an episode's true last observation, never one from a reset
    terminated: Tensor  # [T, N], 1 in a terminal state
    done: Tensor  # [T, N], 1 on termination or truncation


class Batch(NamedTuple):
    obs: Tensor  # [B, obs_size]
    action: Tensor  # [B, action_size]
    advantage: Tensor  # [B]
    value_target: Tensor  # [B]


def build_mlp(input_size: int, output_size: int, args: Args, gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in args.hidden_sizes:
        layers.append(initialize_layer(nn.Linear(input_size, width)))
        layers.append(nn.Tanh())
        input_size = width
    return nn.Sequential(*layers, initialize_layer(nn.Linear(input_size, output_size), gain))


def initialize_layer(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)  # preserves norms, so that activations neither vanish nor explode
    nn.init.zeros_(layer.bias)
    return layer


class Gaussian(nn.Module):
    """Continuous actions. The actor outputs the mean; the standard deviation is learned and state-independent."""

    def __init__(self, space: Box, args: Args) -> None:
        super().__init__()
        self.size = space.shape[0]
        self.log_std = nn.Parameter(torch.full(space.shape, math.log(args.start_std)))

    def select_action(self, mean: Tensor, sample: bool) -> Tensor:
        # Only the environment's copy is clipped to the bounds: log_prob is that of the unclipped sample.
        return mean + self.log_std.exp() * torch.randn_like(mean) if sample else mean

    def compute_log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_normalizer = self.log_std.sum() + 0.5 * math.log(2 * math.pi) * self.size
        distance = ((action - mean) / self.log_std.exp()).square().sum(-1)
        return -0.5 * distance - log_normalizer, log_normalizer + 0.5 * self.size  # [B], and the batch's mean


class Categorical(nn.Module):
    """Independent discrete actions: one for Discrete, several for MultiDiscrete, and one per bit of MultiBinary."""

    def __init__(self, space: MultiDiscrete) -> None:
        super().__init__()
        is_padding = torch.tensor(np.arange(space.nvec.max()) >= space.nvec[:, None])  # [action_size, max_choices]
        self.padding = nn.Buffer(-1e9 * is_padding, persistent=False)
        self.size = self.padding.numel()

    def select_action(self, logits: Tensor, sample: bool) -> Tensor:
        if sample:  # the Gumbel-max trick: −log of an exponential sample is Gumbel noise
            logits = logits - torch.empty_like(logits).exponential_().log_()
        return (logits.view(-1, *self.padding.shape) + self.padding).argmax(2)

    def compute_log_prob_and_entropy(self, logits: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (logits.view(-1, *self.padding.shape) + self.padding).log_softmax(2)
        log_prob = log_probs.gather(2, action[:, :, None]).sum((1, 2))
        return log_prob, (log_probs.exp() * log_probs).sum() / -len(action)  # [B], and the batch's mean


def compute_discounted_cumsum(values: Tensor, discounts: Tensor) -> Tensor:
    # y_t = x_t + d_t y_{t+1}, from the last step backward: d_t = 0 at an episode boundary
    sums = values.cpu().numpy().copy()
    factors = discounts.cpu().numpy()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += factors[t] * sums[t + 1]
    return torch.as_tensor(sums, device=values.device)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: ObsSpace, action_space: Box | MultiDiscrete) -> None:
        super().__init__()
        self.args = args
        self.normalizer = Normalizer(args, obs_space)
        self.encoder = Encoder(args, obs_space)
        self.policy = Gaussian(action_space, args) if isinstance(action_space, Box) else Categorical(action_space)
        self.actor = build_mlp(self.encoder.size, self.policy.size, args, gain=0)  # the first policy ignores obs
        self.critic = build_mlp(self.encoder.size, 1, args, gain=1)
        self.optimizer = torch.optim.Adam(self.parameters(), args.learning_rate, eps=1e-5, fused=True)

    def encode_obs(self, obs: Tensor) -> Tensor:
        return self.encoder(self.normalizer.obs(obs))

    def select_action(self, obs: Tensor, sample: bool = False) -> Tensor:
        return self.policy.select_action(self.actor(self.encode_obs(obs)), sample)  # a ~ π(· | s), or its mode

    @torch.inference_mode()
    def act(self, obs: np.ndarray, sample: bool = False) -> Any:
        return self.select_action(torch.as_tensor(obs[None], device=self.args.device), sample).cpu().numpy()[0]

    def compute_gae(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        # δ_t = r_t + γ V(s_{t+1}) − V(s_t): bootstrap on truncation, and mask V(s_{t+1}) only on termination
        delta = rollout.reward + self.args.gamma * (1 - rollout.terminated) * next_value - value
        # A_t = δ_t + γλ δ_{t+1} + (γλ)² δ_{t+2} + … within the episode, however it ends
        return compute_discounted_cumsum(delta, self.args.gamma * self.args.gae_lambda * (1 - rollout.done))  # [T, N]

    @torch.no_grad()  # advantages and targets are constants: no gradient flows into them
    def make_batch(self, rollout: Rollout) -> Batch:
        obs = rollout.obs.flatten(0, 1)
        action = rollout.action.flatten(0, 1)
        features = self.encode_obs(obs)
        value = self.critic(features).view_as(rollout.reward)
        next_value = self.critic(self.encode_obs(rollout.next_obs.flatten(0, 1))).view_as(value)
        advantage = self.compute_gae(rollout, value, next_value)
        return Batch(obs, action, advantage.flatten(), (advantage + value).flatten())

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.encode_obs(batch.obs)
        log_prob, entropy = self.policy.compute_log_prob_and_entropy(self.actor(features), batch.action)
        # L_π = −mean A log π(a | s): an action becomes more likely if it did better than the critic expected
        policy_loss = -(batch.advantage * log_prob).mean()
        # L_V = mean (V(s) − target)²
        value_loss = F.mse_loss(self.critic(features).squeeze(1), batch.value_target)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def compute_total_loss(self, losses: dict[str, Tensor]) -> Tensor:
        # L = L_π + c_V L_V − c_H H: the entropy bonus keeps the policy from converging prematurely
        loss = losses["policy_loss"] + self.args.vf_coef * losses["value_loss"]
        return loss - self.args.ent_coef * losses["entropy"] if self.args.ent_coef else loss

    def update(self, batch: Batch, shared: Agent) -> dict[str, Tensor]:
        losses = self.compute_losses(batch)
        self.optimizer.zero_grad()
        self.compute_total_loss(losses).backward()
        if self.args.max_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters(), self.args.max_grad_norm)
        for parameter, shared_parameter in zip(self.parameters(), shared.parameters(), strict=True):
            shared_parameter.grad = parameter.grad  # the gradient at θ', applied to the current θ
        shared.optimizer.step()
        return {name: loss.detach() for name, loss in losses.items()}


class Worker(ExitStack):
    """One process's environment and copy of the agent. It reads and writes the shared agent without a lock."""

    def __init__(self, args: Args, shared: Agent) -> None:
        super().__init__()
        self.args = args
        self.shared = shared
        self.agent = copy.deepcopy(shared)
        self.env = self.enter_context(make_env(args))
        self.obs, _ = self.env.reset(seed=random.getrandbits(32))
        self.enter_context(configure_torch_runtime(replace(args, threads=args.threads or 1), shared))

    def learn(self, progress: float) -> tuple[dict[str, np.ndarray], list[tuple]]:
        self.agent.load_state_dict(self.shared.state_dict())  # θ' ← θ: fixed for the rollout, while others update θ
        steps, episodes = [], []
        for _ in range(self.args.num_steps):
            action = self.agent.act(self.obs, sample=True)
            next_obs, reward, terminated, truncated, info = self.env.step(action)
            done = terminated or truncated
            steps.append(([self.obs], [action], [reward], [next_obs], [terminated], [done]))  # N = 1
            self.obs = next_obs
            if done:
                episodes.append((self.env.score, self.env.length, select_numeric_values(info)))
                self.obs, _ = self.env.reset()

        rollout = self.shared.normalizer(stack_steps(steps, self.args.device))
        if self.args.anneal_lr:
            set_learning_rate(self.shared.optimizer, linear_schedule(self.args.learning_rate, 0, progress))
        losses = self.agent.update(self.agent.make_batch(rollout), self.shared)
        self.shared.normalizer.update_statistics(rollout.obs)
        return {name: loss.numpy() for name, loss in losses.items()}, episodes


def train(args: Args, on_evaluation: Callable[[Agent, EnvAdapter], object] | None = None) -> dict[str, Any]:
    args = resolve_args(args)
    with make_env(args) as env:  # only for its spaces
        agent = Agent(args, env.observation_space, env.action_space)
    with Run() as run:
        run.start(args, env, agent, on_evaluation)

        # Passing the agent to a spawned process moves its tensors, and its optimizer's, into shared memory.
        with WorkerPool(partial(Worker, args, agent), args.num_envs, random.getrandbits(32), "spawn") as workers:
            pending_count = 0
            for step in run.iterate_steps(args.num_steps):
                workers.submit("learn", (step - args.num_steps) / args.total_timesteps)
                pending_count += 1
                # Only an evaluation waits for every worker, because it needs constant parameters.
                is_evaluation_due = args.eval_frequency and step % args.eval_frequency < args.num_steps
                while pending_count > (0 if is_evaluation_due or step >= args.total_timesteps else 4 * args.num_envs):
                    losses, episodes = workers.get_result()
                    pending_count -= 1
                    run.log_losses({name: torch.as_tensor(loss) for name, loss in losses.items()})
                    for episode in episodes:
                        run.log_episode(*episode)
        result = run.finish()
    return result


# ---------- Building blocks. The algorithm is complete above this line. -----------------------------------------------


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:  # a tensor changes without recompilation; compiled Adam gives NaN for 0
        group["lr"] = torch.tensor(max(learning_rate, 1e-20), device=group["params"][0].device)


def linear_schedule(start: float, end: float, progress: float, duration: float = 1) -> float:
    return end if progress >= duration else start + (end - start) * progress / duration


def stack_steps(steps: Sequence[tuple], device: str) -> Rollout:
    columns = {name: np.array(column) for name, column in zip(Rollout._fields, zip(*steps, strict=True), strict=True)}
    for name, column in columns.items():
        if column.dtype in (float, bool) and not name.endswith("obs"):
            columns[name] = column.astype(np.float32)
    return Rollout(*(torch.as_tensor(column, device=device) for column in columns.values()))


class RunningMeanStd(nn.Module):
    """Standardizes observations. float64 ones are centered before the cast to float32, which could erase the signal."""

    def __init__(self, space: ObsSpace) -> None:
        super().__init__()
        self.space = space
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(space.shape, dtype=torch.double if space.dtype == float else torch.float))
        self.std = nn.Buffer(torch.ones_like(self.mean))

    def forward(self, obs: Tensor) -> Tensor:
        return (obs - self.mean).div_(self.std).clamp_(-10, 10).float()

    def update(self, obs: Tensor, recency: int = 1) -> None:  # mainly the last 1/recency of the samples count
        samples = obs.reshape(-1, len(self.mean)).to(self.mean)
        ordered = samples[:: len(samples) // 200 + 1].sort(0).values  # a subset, for speed
        rank = (len(ordered) + 10) // 20
        low, high = ordered[rank], ordered[-1 - rank]  # the central 90%; outliers are clipped at 10 times its width
        samples = samples.clamp(low - 10 * (high - low), high + 10 * (high - low)).where(low < high, samples)
        weight = min(recency * len(samples) / self.count.add_(len(samples)).item(), 1)
        variance, mean = torch.var_mean(samples, 0, correction=0)
        variance, mean = self.pool_channels(variance, mean)
        variance += (1 - weight) * (mean - self.mean).square()
        self.mean.lerp_(mean, weight)
        std = self.std.masked_fill(self.std >= 1e30, 0).square().lerp(variance, weight).sqrt()
        is_constant = std <= torch.finfo(std.dtype).eps * self.mean.abs() + 1e-15  # up to rounding error
        self.std.copy_(std.masked_fill(is_constant, 1e30))  # nothing is learned about a constant, so it is ignored

    def pool_channels(self, variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """An image's pixels share the statistics of their channel: per-pixel ones would distort the image."""
        for variances, means in zip(self.space.split(variance)[0], self.space.split(mean)[0], strict=True):
            variance_of_means, channel_mean = torch.var_mean(means, (1, 2), correction=0, keepdim=True)
            variances.copy_(variances.mean((1, 2), keepdim=True) + variance_of_means)
            means.copy_(channel_mean)
        return variance, mean


class Normalizer(nn.Module):
    """Scales each rollout's rewards, and holds the observation statistics."""

    def __init__(self, args: Args, obs_space: Any) -> None:
        super().__init__()
        self.args = args
        self.obs: Any = RunningMeanStd(obs_space) if args.normalize_obs else nn.Identity()
        self.batch_count = nn.Buffer(torch.tensor(0))
        self.reward_means = nn.Buffer(torch.zeros(2))  # of |r| and of `terminated`
        self.reward_maxima = nn.Buffer(torch.zeros(10))  # the 10 largest |r|, each from another block of 100 steps

    def forward(self, rollout: Rollout) -> Rollout:
        if self.args.normalize_obs and self.obs.count == 0:  # the first policy is the same under any statistics
            self.obs.update(rollout.obs)
        if not self.args.normalize_rewards:
            return rollout
        magnitude = abs(rollout.reward.cpu().numpy().ravel())
        block_maxima = np.maximum.reduceat(magnitude, range(0, max(len(magnitude) - 99, 1), 100))  # no short last block
        maxima = sorted(self.reward_maxima.tolist() + block_maxima.tolist())[-10:]
        self.reward_maxima.copy_(torch.tensor(maxima))
        max_reward = min(filter(None, maxima), default=0)  # the largest |r| that recurs
        means = self.reward_means.new_tensor([magnitude.clip(0, max_reward).mean(), rollout.terminated.mean().item()])
        self.reward_means.lerp_(means, 1 / self.batch_count.add_(1).item())
        self.reward_means[0].clamp_(max=max_reward)  # the first block may have had an outlier
        # |G| ≈ mean |r| / (1 − γ P(not terminated)), or a tenth of a rare reward
        mean_magnitude, termination_rate = self.reward_means.tolist()
        horizon = 1 / max(1 - self.args.gamma * (1 - termination_rate), 1e-3)
        reward = rollout.reward.clamp(-10 * max_reward, 10 * max_reward)  # an outlier, until it has recurred
        return rollout._replace(reward=reward / (max(mean_magnitude * horizon, max_reward / 10) or 1))

    def update_statistics(self, obs: Tensor) -> None:
        if self.args.normalize_obs:
            self.obs.update(obs)


class Encoder(nn.Module):
    """Maps an observation to `size` features: convolutions for each image, and the identity for the rest."""

    def __init__(self, args: Args, space: ObsSpace) -> None:
        super().__init__()
        self.space = space
        self.scales = [1 if args.normalize_obs else max_value for max_value in space.max_values]
        self.cnns = nn.ModuleList(build_cnn(args, *shape) for shape in space.image_shapes)
        self.size = self(torch.zeros(1, *space.shape)).shape[1]

    def forward(self, obs: Tensor) -> Tensor:
        if not self.space.image_shapes:
            return obs
        images, vector = self.space.split(obs)
        images = [image.to(torch.float32, memory_format=torch.channels_last) for image in images]  # the fastest layout
        features = [cnn(image / scale) for cnn, image, scale in zip(self.cnns, images, self.scales, strict=True)]
        return torch.cat([*features, vector], 1)


def build_cnn(args: Args, channels: int, *sides: int) -> nn.Sequential:
    """The DQN paper's layers, which need 36 pixels per side, or MinAtar's single layer for a smaller image."""
    layers: list[nn.Module] = []
    for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if min(sides) >= 36 else [(16, 3, 1)]:
        layers.append(initialize_layer(nn.Conv2d(channels, width, kernel, stride)))
        layers.append(nn.ReLU(inplace=True))
        channels = width
        sides = tuple((side - kernel) // stride + 1 for side in sides)
    dense = nn.Linear(channels * math.prod(sides), 8 * channels)  # 512 or 128 wide, as in those two networks
    return nn.Sequential(*layers, nn.Flatten(), initialize_layer(dense), nn.ReLU())


# ---------- Infrastructure: environment, evaluation, run directory and command line. ----------------------------------

CHECKPOINT_FORMAT = 3
CHECKPOINT_SECONDS = 300  # maximum wall time between checkpoints
LOG_FREQUENCY = 1_000
RESUME_OVERRIDES = ("device", "threads", "compile", "async_envs", "checkpoint_frequency", "eval_")


class RunError(Exception):
    """Invalid input, reported without a traceback."""


def check_finite(name: str, value: Any) -> Any:
    if not np.isfinite(value).all():
        raise FloatingPointError(f"non-finite {name}: training diverged; lower --learning-rate")
    return value


def list_leaf_spaces(space: gym.Space, name: str = "observation") -> list[Any]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        children: Any = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [leaf for key, child in children for leaf in list_leaf_spaces(child, f"{name}[{key!r}]")]
    with suppress(NotImplementedError):
        if space.is_np_flattenable:
            return [space]
    raise RunError(f"cannot flatten {name}, a {type(space).__name__}; transform it with --wrappers")


def is_image(space: gym.Space) -> bool:
    if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return False
    has_pixel_range = space.low.dtype.kind != "f" or (space.low.min() >= -1 and space.high.max() <= 255)
    return min(to_channels_first(space.low).shape[1:]) >= 8 and (len(space.shape) > 2 or has_pixel_range)


def to_channels_first(image: np.ndarray) -> np.ndarray:
    """[C, H, W], from [H, W], [H, W, C], [C, H, W] or a stack of frames."""
    image = np.atleast_3d(image)
    first, second, last = image.shape[-3:]
    if first >= last or first == second:
        image = np.moveaxis(image, -1, -3)
    return image.reshape(-1, *image.shape[-2:])


class ObsSpace(Box):
    """A flat observation: the pixels of each image, channels first, and then all other values."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        leaves = list_leaf_spaces(env.observation_space)
        is_bytes = args.images and all(is_image(leaf) and leaf.dtype in (np.uint8, bool) for leaf in leaves)
        has_float64 = any(isinstance(leaf, Box) and leaf.dtype in (float, int) for leaf in leaves)
        is_float64 = has_float64 and args.normalize_obs and args.device != "mps" and not any(map(is_image, leaves))
        dtype: Any = np.uint8 if is_bytes else np.float64 if is_float64 else np.float32
        low, high = (0, 255) if is_bytes else (-np.inf, np.inf)
        sizes = [gym.spaces.flatdim(leaf) for leaf in leaves]
        super().__init__(low, high, (sum(sizes),), dtype)
        indices = np.split(np.arange(sum(sizes)), np.cumsum(sizes))
        positions = [i for i, leaf in enumerate(leaves) if args.images and is_image(leaf)]
        images = [to_channels_first(indices[i].reshape(leaves[i].shape)) for i in positions]
        others = [index for i, index in enumerate(indices) if i not in positions]
        self.order = np.concatenate([*images, *others], axis=None)  # indices into gym.spaces.flatten(obs)
        self.image_shapes = [image.shape for image in images]
        self.max_values = [float(top) if 0 < (top := leaves[i].high.max()) < 1e30 else 1 for i in positions]
        is_stack = (args.wrappers or is_atari(args.env_id)) and env.has_wrapper_attr("stack_size")
        is_stack = is_stack and len(images) == len(leaves) == 1
        self.stack_size = math.gcd(env.get_wrapper_attr("stack_size"), len(images[0])) if is_stack else 1

    def split(self, obs: Tensor) -> tuple[list[Tensor], Tensor]:
        sizes = [math.prod(shape) for shape in self.image_shapes]
        *images, vector = obs.split([*sizes, obs.shape[-1] - sum(sizes)], -1)
        return [image.unflatten(-1, shape) for image, shape in zip(images, self.image_shapes, strict=True)], vector


class EnvAdapter(gym.Wrapper):
    """Exposes flat observations and flat Box or MultiDiscrete actions, and records each episode's unclipped score."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env)
        self.description = f"Observations: {env.observation_space}\nActions: {env.action_space}"
        self.raw_obs_space, self.raw_action_space = env.observation_space, env.action_space
        self.clips_rewards = is_atari(args.env_id)
        self.observation_space: Any = ObsSpace(env, args)
        space = env.action_space
        if isinstance(space, Box):  # ±1 maps onto the bounds of each dimension that has two finite ones
            bounds = np.array([space.low, space.high], float)
            is_bounded = space.bounded_below & space.bounded_above & (abs(bounds).max(0) < 1e30)
            self.action_offset = np.where(is_bounded, bounds, 0).mean(0)
            self.action_scale = np.where(is_bounded, bounds[1] - self.action_offset, 1)
            self.action_space: Any = Box(-1, 1, (space.low.size,))
        elif isinstance(space, MultiBinary):
            self.action_space = MultiDiscrete([2] * math.prod(space.shape))
        elif isinstance(space, Discrete | MultiDiscrete):
            self.action_space = MultiDiscrete(np.ravel(space.n if isinstance(space, Discrete) else space.nvec))
        else:
            raise RunError(f"unsupported action space {space}; use a wrapper that makes it Discrete or Box")

    def convert_obs(self, obs: Any) -> np.ndarray:
        values = obs if isinstance(self.raw_obs_space, Box) else gym.spaces.flatten(self.raw_obs_space, obs)
        values = np.array(values, self.observation_space.dtype).ravel()
        if values.shape != self.observation_space.order.shape or not np.isfinite(values).all():
            raise RunError(f"the observation {values} is non-finite or does not match {self.raw_obs_space}")
        return values.take(self.observation_space.order) if self.observation_space.image_shapes else values

    def convert_action(self, action: np.ndarray) -> Any:
        space = self.raw_action_space
        if type(space) is Discrete:
            return int(space.start) + action.item()
        if not isinstance(space, Box):
            return (getattr(space, "start", 0) + action.reshape(space.shape)).astype(space.dtype)[()]
        action = self.action_offset + self.action_scale * check_finite("action", action).reshape(space.shape)
        action = action.clip(space.low, space.high)
        return np.asarray(action if space.low.dtype.kind == "f" else action.round(), space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.score = 0.0
        self.length = 0
        obs, info = self.env.reset(seed=seed, options=options or None)
        return self.convert_obs(obs), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self.convert_action(action))
        if not math.isfinite(reward := np.asarray(reward, float).item()):
            raise RunError(f"the environment returned a non-finite reward, {reward}")
        self.score += reward
        self.length += 1
        reward = min(max(reward, -1.0), 1.0) if self.clips_rewards else reward
        return self.convert_obs(obs), reward, bool(terminated), bool(truncated), info


def is_atari(env_id: str) -> bool:
    return bool(re.search(r"^ale_py:|^ALE/|NoFrameskip-v", env_id))


def make_base_env(args: Args) -> gym.Env:
    """Atari gets the DQN paper's preprocessing: 84×84 grayscale, each action repeated 4 times, 4 frames stacked."""
    if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        import_module("minatar.gym").register_envs()
    if not is_atari(args.env_id):
        return gym.make(args.env_id, **args.env_kwargs)
    ale_py = import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    kwargs: Any = {"frameskip": 1, "obs_type": "grayscale"} | args.env_kwargs
    env = TruncateOnRepeatedFrames(gym.wrappers.AtariPreprocessing(gym.make(args.env_id, **kwargs)))
    return gym.wrappers.FrameStackObservation(env, 4)


class TruncateOnRepeatedFrames(gym.Wrapper):
    """Truncates an episode after 300 steps with no new frame and no reward, as when a policy never presses FIRE."""

    def reset(self, **kwargs: Any) -> Any:
        self.frame_hashes: set[int] = set()
        self.repeat_count = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        frame, reward, terminated, truncated, info = self.env.step(action)
        frame_hash = hash(frame.tobytes())
        self.repeat_count = self.repeat_count + 1 if frame_hash in self.frame_hashes and not reward else 0
        self.frame_hashes.add(frame_hash)
        return frame, reward, terminated, truncated or self.repeat_count >= 300, info


def make_env(args: Args) -> EnvAdapter:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for --env-id module:Id
    warnings.filterwarnings("ignore", ".*is out of date")  # published results use the older versions
    with suppress(ImportError):  # by default MuJoCo writes its warnings to a file in the working directory
        import_module("mujoco").set_mju_user_warning(lambda text: "settotalmass" in text or print(text))
    try:
        env = make_base_env(args)
        for name, kwargs in args.wrappers.items():
            module_name, _, class_name = name.replace(":", ".").rpartition(".")
            wrapper = getattr(import_module(module_name or "gymnasium.wrappers"), class_name, None)
            if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
                raise RunError(f"--wrappers: {name} is not a subclass of gymnasium.Wrapper")
            env = wrapper(env, **{key: tuple(value) if type(value) is list else value for key, value in kwargs.items()})
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "argument" not in str(error):
            raise
        raise RunError(f"cannot make {args.env_id}; check --env-id, --env-kwargs and --wrappers: {error}") from error
    return EnvAdapter(env, args)


class WorkerPool(ExitStack):
    """Runs one `make_worker()` in each of `count` processes. The next idle worker takes each submitted call."""

    def __init__(self, make_worker: Callable[[], Any], count: int, seed: int, start_method: str) -> None:
        super().__init__()
        context = multiprocessing.get_context(start_method)
        self.tasks = context.SimpleQueue()
        self.results, writer = context.Pipe(duplex=False)
        self.lock = context.Lock()
        worker_args = make_worker, seed, self.tasks, writer, self.lock
        self.workers = torch.multiprocessing.start_processes(run_worker, worker_args, count, False, True, start_method)
        self.callback(stop_workers, self.workers.processes)

    def submit(self, method_name: str, *inputs: Any) -> None:
        self.tasks.put((method_name, inputs))

    def get_result(self) -> Any:
        if multiprocessing.connection.wait([self.results, *self.workers.sentinels]) != [self.results]:
            self.workers.join(0)  # raises a worker's error, with its traceback or its signal
        if isinstance(result := self.results.recv(), Exception):
            raise result
        return result


def run_worker(index: int, make_worker: Callable[[], Any], seed: int, tasks: Any, writer: Any, lock: Any) -> None:
    configure_worker(seed, index)
    try:
        with make_worker() as worker:
            for method_name, inputs in iter(tasks.get, None):
                result = getattr(worker, method_name)(*inputs)
                with lock:
                    writer.send(result)
    except (RunError, FloatingPointError) as error:  # the trainer reports these without a traceback
        with lock:
            writer.send(error)


def select_numeric_values(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if isinstance(value, (int, float, np.generic, np.ndarray))}


def configure_worker(*seed_key: int) -> None:
    multiprocessing.current_process().daemon = False  # the environment may start processes
    torch.set_num_threads(1)  # the workers fill the cores, and OpenMP threads deadlock after a fork
    install_signal_handlers(ExitStack())
    seed_everything(*seed_key)


def stop_workers(workers: Sequence[Any]) -> None:
    for worker in workers:
        worker.terminate()  # its handler raises SystemExit, which closes its environment
    for worker in workers:
        worker.join(30)
        worker.kill()
    for number in {-worker.exitcode for worker in workers if (worker.exitcode or 0) < 0} - {
        signal.SIGTERM,
        signal.SIGINT,
    }:
        raise RunError(f"a worker process died: {signal.strsignal(number)}")


def evaluate(args: Args, agent: Agent, env: Any) -> list[float]:
    """Returns the deterministic policy's return in each episode, from the same initial states on every call."""
    returns = []
    env.final_infos = []  # the numbers in each episode's last `info`
    with configure_torch_runtime(args, agent):  # the same kernels give the same returns in training and in play.py
        for episode in range(args.eval_episodes):
            obs, _ = env.reset(seed=derive_seed(args.seed, episode))
            for _ in range((env.spec and env.spec.max_episode_steps) or args.eval_max_steps):
                obs, _, terminated, truncated, info = env.step(agent.act(obs))
                if terminated or truncated:
                    break
            else:
                warnings.warn(f"an evaluation episode was truncated at --eval-max-steps {env.length}", stacklevel=1)
            returns.append(env.score)
            env.final_infos.append(select_scalars(info))
    return returns


def select_scalars(info: dict[str, Any]) -> dict[str, float]:
    values = {k: v.item() if isinstance(v, np.ndarray | np.generic) and v.size == 1 else v for k, v in info.items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def derive_seed(*key: int) -> int:
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])  # adjacent keys share no random stream


def seed_everything(*key: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(derive_seed(*key))


@contextmanager
def configure_torch_runtime(args: Args, agent: Agent) -> Iterator[None]:
    is_large = sum(p.numel() for p in agent.parameters() if p.requires_grad) > 1e5
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    cpu = torch.cpu.get_capabilities()
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or (min(torch.get_num_threads(), 4) if is_large else 1))
        if is_large and cpu.get("avx512_bf16") and cpu.get("avx_vnni") and not cpu.get("amx_bf16"):
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "bf16"  # without AMX this stays in float32, but selects oneDNN: faster on Zen 5
        restore.callback(torch.set_flush_denormal, not torch.full([100_000], 1e-40).any())  # reads the current mode
        torch.set_flush_denormal(True)  # Adam's moments decay into denormal numbers, which are slow
        yield


def find_optimizers(agent: Agent) -> dict[str, Any]:
    items: Any = {}  # the attributes of every submodule, and the items of those that are containers
    for prefix, module in agent.named_modules(prefix="agent"):
        for name, value in vars(module).items():
            children = dict(enumerate(value)) if type(value) in (list, tuple) else value if type(value) is dict else {}
            items |= {f"{prefix}.{name}": value} | {f"{prefix}.{name}.{key}": child for key, child in children.items()}
    return {key: item for key, item in items.items() if hasattr(item, "state_dict") and not isinstance(item, nn.Module)}


def create_adam_state(optimizer: torch.optim.Adam) -> None:
    """Adam would create it in its first step, which could then be neither compiled nor safely interrupted."""
    for p in (p for group in optimizer.param_groups if not group["amsgrad"] for p in group["params"]):
        state = {"step": p.new_zeros(()), "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        optimizer.state.setdefault(p, state)


def install_signal_handlers(restore: ExitStack) -> None:
    def raise_exit(number: int, frame: object) -> None:
        if not isinstance(sys.exception(), SystemExit):  # a repeated signal must not interrupt the final checkpoint
            sys.exit(128 + number)

    for number in (number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")):
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            with suppress(ValueError):  # only the main thread has signal handlers
                restore.callback(signal.signal, number, signal.signal(number, raise_exit) or signal.SIG_DFL)


def load_checkpoint(path: str | Path, name: str = "checkpoint.pt") -> dict[str, Any]:
    path = Path(path).expanduser()
    path = path if path.is_file() else path / name
    checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
    if checkpoint["format"] != CHECKPOINT_FORMAT:
        raise RunError(f"{path} has format {checkpoint['format']}, not {CHECKPOINT_FORMAT}; run tools/upgrade.py on it")
    return checkpoint


def write_atomically(path: Path, value: Any) -> None:
    with open(f"{path}.partial", "wb") as file:
        if path.suffix == ".pt":
            torch.save(value, file)
        else:
            file.write(value if isinstance(value, bytes) else json.dumps(value, indent=2).encode())
        file.flush()
        os.fsync(file.fileno())
    if path.suffix == ".pt":
        torch.load(file.name, "cpu", weights_only=True, mmap=True)  # torch.save accepts types that do not load
    os.replace(file.name, path)


def create_run_directory(args: Args) -> Path:
    env_name = re.sub(r"[^\w.-]", "_", args.env_id)[:80]
    name = f"{SCRIPT_PATH.stem}_{env_name}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}"
    directory = Path(args.run_dir or f"runs/{name}").expanduser().resolve()
    directory.mkdir(parents=True, exist_ok=True)
    if not args.resume and any(directory.iterdir()):
        raise RunError(f"{directory} is not empty; choose another --run-dir, or continue it with --resume")
    return directory


class Run(ExitStack):
    """Logs, evaluates and checkpoints between steps, and saves a checkpoint however the training loop exits."""

    def start(self, args: Args, env: Any, agent: Agent, on_evaluation: Any, **stateful_objects: Any) -> None:
        self.args, self.agent, self.on_evaluation = args, agent, on_evaluation
        self.step = 0  # the last completed step
        self.best_score = -math.inf
        self.start_time = time.monotonic()
        self.losses: dict[str, list[Any]] = defaultdict(list)
        self.stateful_objects = {"agent": agent} | find_optimizers(agent) | stateful_objects
        self.eval_env = self.enter_context(make_env(args)) if args.eval_frequency else None
        self.action_space = env.description.rpartition("Actions: ")[2]
        if args.init_from and not args.resume:
            self.load_pretrained_agent(load_checkpoint(args.init_from))
        self.directory = create_run_directory(args)
        self.enter_context(FileLock(self.directory / "run.lock", timeout=0))
        if args.resume:
            self.restore_checkpoint()

        for optimizer in (item for item in self.stateful_objects.values() if isinstance(item, torch.optim.Adam)):
            create_adam_state(optimizer)
        self.enter_context(configure_torch_runtime(args, agent))

        print(f"{env.description}\nHidden layers: {list(args.hidden_sizes)}\nRun directory: {self.directory}")
        self.writer = self.enter_context(SummaryWriter(self.directory, purge_step=self.step and self.step + 1))
        self.progress_bar = self.enter_context(tqdm(total=args.total_timesteps, initial=self.step, disable=None))
        self.log_step, self.log_time = self.step, time.monotonic()
        write_atomically(self.directory / SCRIPT_PATH.name, SOURCE)
        write_atomically(self.directory / "args.json", asdict(args))
        install_signal_handlers(self)
        self.push(self.save_on_exception)
        self.save_checkpoint()

    def load_pretrained_agent(self, checkpoint: dict[str, Any]) -> None:
        """The reward statistics start anew, because this task's rewards may have other units."""
        state = checkpoint["agent"] | dict(self.agent.normalizer.named_buffers("normalizer", recurse=False))
        was_normalized = bool(state.get("normalizer.obs.is_enabled", "normalizer.obs.std" in state))
        if self.args.normalize_obs not in (None, was_normalized):
            raise RunError(f"--init-from was trained with normalize_obs={was_normalized}; use the same setting")
        if checkpoint["action_space"].startswith("Box") and checkpoint["action_space"] != self.action_space:
            raise RunError(f"--init-from was trained with {checkpoint['action_space']}, not {self.action_space}")
        try:
            missing_names, unused_names = self.agent.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise RunError(f"--init-from does not match this agent: {error}") from error
        if not state.keys() & dict(self.agent.named_parameters()):
            raise RunError(f"--init-from has no parameter of this agent: {checkpoint['script']} wrote it")
        if missing_names or unused_names:
            print(f"Not loaded from --init-from: {', '.join(missing_names + unused_names)}")

    def iterate_steps(self, stride: int = 1) -> Iterator[int]:
        args = self.args
        while self.step < args.total_timesteps:
            yield self.step + stride
            self.step += stride
            self.progress_bar.update(stride)
            if args.eval_frequency and self.step % args.eval_frequency < stride and self.step < args.total_timesteps:
                self.evaluate_agent(self.eval_env)
            if self.step % LOG_FREQUENCY < stride or self.step >= args.total_timesteps:
                self.write_metrics()
            is_overdue = time.monotonic() > self.checkpoint_time + CHECKPOINT_SECONDS
            if args.checkpoint_frequency and (self.step % args.checkpoint_frequency < stride or is_overdue):
                self.save_checkpoint()

    def log_episode(self, score: float, length: int, info: dict[str, Any]) -> None:
        self.writer.add_scalar("charts/episodic_return", score, self.step + 1)
        self.writer.add_scalar("charts/episodic_length", length, self.step + 1)
        for name, value in select_scalars(info).items():
            self.writer.add_scalar(f"info/{name}", value, self.step + 1)

    def log_losses(self, losses: dict[str, Tensor]) -> None:
        for name, loss in losses.items():
            self.losses[name].append(loss.item() if loss.is_cpu else loss.clone())  # item() would stall a GPU

    def write_metrics(self) -> None:
        for name, values in self.losses.items():
            self.writer.add_scalar(f"losses/{name}", check_finite(name, float(sum(values)) / len(values)), self.step)
        self.losses.clear()
        now = time.monotonic()
        self.writer.add_scalar("charts/SPS", (self.step - self.log_step) / (now - self.log_time), self.step)
        self.writer.add_scalar("charts/wall_seconds", now - self.start_time, self.step)
        self.log_step, self.log_time = self.step, now

    def evaluate_agent(self, env: Any) -> list[float]:
        returns = evaluate(self.args, self.agent.eval(), env)
        infos = getattr(env, "final_infos", [])  # a copy's own `evaluate` need not record them
        for name in set().union(*infos) - {"episodic_return"}:
            values = [info[name] for info in infos if name in info]
            self.writer.add_scalar(f"eval/{name}", np.mean(values), self.step)
        if self.on_evaluation:
            self.on_evaluation(self.agent, env)
        self.agent.train()
        score = sum(returns) / len(returns)
        self.writer.add_scalar("eval/episodic_return", score, self.step)
        tqdm.write(f"step {self.step}: evaluation {score:.5g}")
        if score >= self.best_score:
            self.best_score = score
            self.save_state("best.pt", {"agent": self.agent.state_dict(), "score": score})
        return returns

    def finish(self, env: EnvAdapter | None = None) -> dict[str, Any]:
        self.save_checkpoint()
        returns = self.evaluate_agent(self.eval_env or env or self.enter_context(make_env(self.args)))
        packages = sys.modules.keys() & {"torch", "gymnasium", "numpy", "mujoco", "ale_py", "Box2D"}
        versions = {name: str(sys.modules[name].__version__) for name in sorted(packages)}
        result = self.get_metadata() | {"eval_returns": returns, "versions": versions}
        write_atomically(self.directory / "result.json", result)
        tqdm.write(f"Score: {np.mean(returns):.5g} ± {np.std(returns):.4g} over {len(returns)} episodes")
        return json.loads(json.dumps(result))

    def get_metadata(self) -> dict[str, Any]:
        metadata = {"format": CHECKPOINT_FORMAT, "script": SCRIPT_PATH.name, "args": asdict(self.args)}
        metadata["action_space"] = self.action_space
        return metadata | {"step": self.step, "wall_seconds": time.monotonic() - self.start_time}

    def save_state(self, name: str, state: dict[str, Any]) -> None:
        check_finite("parameter", [parameter.sum().item() for parameter in self.agent.parameters()])
        self.writer.flush()
        write_atomically(self.directory / name, self.get_metadata() | state)

    def save_checkpoint(self) -> None:
        state = {name: item.state_dict() for name, item in self.stateful_objects.items()}
        state = copy.deepcopy(state)  # the workers must not change a tensor while it is written
        self.save_state("checkpoint.pt", state | {"paths": sys.path})
        self.checkpoint_time = time.monotonic()

    def restore_checkpoint(self) -> None:
        checkpoint = load_checkpoint(self.directory)
        for name, item in self.stateful_objects.items():  # an optimizer gets a copy, or it would keep the file mapped
            item.load_state_dict(copy.deepcopy(checkpoint[name]) if name.startswith("agent.") else checkpoint[name])
        self.step = checkpoint["step"]
        self.start_time -= checkpoint["wall_seconds"]
        seed_everything(self.args.seed, self.step, 0)
        if self.step < self.args.total_timesteps:
            (self.directory / "result.json").unlink(missing_ok=True)
        if (self.directory / "best.pt").exists():
            is_finished = (self.directory / "result.json").exists()  # then the final agent has been evaluated already
            self.best_score = math.inf if is_finished else load_checkpoint(self.directory, "best.pt")["score"]

    def save_on_exception(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error:
            error.add_note(f"(at step {self.step + 1})")
        if error and not isinstance(error, FloatingPointError):  # after divergence, the previous checkpoint is kept
            self.save_checkpoint()
            command = shlex.join([sys.executable, str(SCRIPT_PATH), "--resume", str(self.directory)])
            tqdm.write(f"Saved at step {self.step}. Continue with:\n{command}")


def get_default_args(args: Args) -> Args:
    if not args.resume:
        return parse_flags(ATARI_FLAGS.split(), Args()) if is_atari(args.env_id) else Args()
    checkpoint = load_checkpoint(args.resume)
    saved_script = Path(args.resume, checkpoint["script"]).expanduser()
    if saved_script.name != SCRIPT_PATH.name or saved_script.read_bytes() != SOURCE:
        raise RunError(f"cannot resume: {SCRIPT_PATH} differs from {saved_script}; run that script, or use --init-from")
    saved_args: Any = {name: value for name, value in checkpoint["args"].items() if hasattr(args, name)}
    return Args(**saved_args | dict.fromkeys(["run_dir", "resume"], str(Path(args.resume))))


def resolve_args(provided_args: Args) -> Args:
    """Fills in the omitted fields, validates the result and seeds the random number generators."""
    args = get_default_args(provided_args)
    for name, hint in get_type_hints(Args, include_extras=True).items():
        flag, value, default = f"--{name.replace('_', '-')}", getattr(provided_args, name), getattr(args, name)
        if name not in vars(provided_args)["explicit_fields"] and value == getattr(Args(), name):
            continue
        if len(bounds := getattr(hint, "__metadata__", [])) == 2:
            number_type = float if hint.__origin__ is float else int
            if not all(bounds[0] <= x <= bounds[1] and number_type(x) == x for x in np.ravel(value).tolist()):
                raise RunError(f"{flag} must be {number_type.__name__} from {bounds[0]} to {bounds[1]:g}, got {value}")
            value = hint.__origin__(np.array(value, number_type).tolist())
        elif name in ("run_dir", "resume", "init_from"):
            value = str(Path(value)) if value else default
        is_override = name.startswith(RESUME_OVERRIDES) or (name == "total_timesteps" and value > default)
        if args.resume and value != default and not is_override:
            raise RunError(f"{flag} {value} differs from the resumed run's value, {default}")
        setattr(args, name, value)
    try:
        torch.zeros(1, device=args.device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise RunError(f"--device {args.device} is not available; use --device cpu") from error
    if not args.resume:
        args.validate()
    seed_everything(args.seed)
    return args


def parse_flags(argv: Sequence[str] | None, default_args: Args) -> Args:
    parse_int = lambda tokens: int(value) if (value := float(*tokens)).is_integer() else value  # accepts 1e6
    parse_dict = lambda tokens: dict(**json.loads(*tokens))
    make_spec = lambda name, parse: PrimitiveConstructorSpec(1, name, parse, lambda _: True, lambda x: [json.dumps(x)])
    specs: Any = {int: make_spec("INT", parse_int), dict: make_spec("JSON", parse_dict)}
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda info: specs.get(info.type))
    return tyro.cli(Args, args=argv, default=default_args, registry=registry)


def parse_args(argv: Sequence[str] | None = None) -> Args:
    return parse_flags(argv, get_default_args(parse_flags(argv, Args())))


def main() -> None:
    try:
        train(parse_args())
    except (RunError, FloatingPointError, MemoryError, OSError) as error:
        sys.exit(" ".join(["error:", str(error), *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)  # type: ignore  # a Windows pipe cannot encode γ
    torch.set_flush_denormal(True)  # before PyTorch starts its threads, which inherit the mode
    main()

# /// script
# requires-python = ">=3.14"
# dependencies = ["filelock", "gymnasium[mujoco]>=1.4", "mujoco<4.3", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1"]
# ///

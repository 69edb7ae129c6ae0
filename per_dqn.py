"""DQN with prioritized replay: transitions with a large TD error are replayed more often.

Uniform replay spends most updates on what the network already predicts, and seldom samples a rare reward.
Here a transition is sampled in proportion to its last TD error, and importance weights correct the resulting bias.

Paper:  Schaul et al. (2016), Prioritized experience replay
Parent: dqn.py
Run:    python per_dqn.py --env-id CartPole-v1
"""

from __future__ import annotations

import copy
import json
import math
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
from dataclasses import asdict, dataclass, field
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
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.optim.adam import adam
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
    total_timesteps: PositiveInt = 160_000  # length of the run
    gamma: UnitFloat = 0.99  # discount factor γ
    learning_rate: NonNegativeFloat = 2e-3  # Adam's step size
    anneal_lr: bool = True  # anneal the learning rate linearly to 0
    hidden_sizes: Annotated[tuple[int, ...], 1, 16384] = (64, 64)  # widths of the hidden layers
    layer_norm: bool = True  # LayerNorm in the hidden layers, which keeps the values from diverging
    buffer_size: PositiveInt = 30_000  # capacity of the replay buffer
    batch_size: Annotated[int, 1, 1e6] = 128  # transitions per update
    learning_starts: NonNegativeInt = 1_000  # steps before the first update
    train_frequency: PositiveInt = 8  # steps between updates
    target_network_frequency: PositiveInt = 128  # steps between copies to the target network
    alpha: UnitFloat = 0.6  # α: priority exponent; 0 samples uniformly
    start_beta: UnitFloat = 0.4  # initial β, the importance-sampling exponent, which is annealed to 1
    huber_delta: PositiveFloat = 1.0  # the TD error is clipped to ±this in the gradient
    start_e: UnitFloat = 1.0  # initial ε, the probability of a random action
    end_e: UnitFloat = 0.01  # final ε
    exploration_fraction: UnitFloat = 0.2  # fraction of the run over which ε decays
    normalize_obs: bool = True  # standardize observations by their running mean and variance
    normalize_rewards: bool = True  # scale rewards so that returns have magnitude return_size
    return_size: PositiveFloat = 1.0  # magnitude of the scaled returns

    env_kwargs: dict = field(default_factory=dict)  # keyword arguments for the environment
    wrappers: dict = field(default_factory=dict)  # innermost first, like '{"module:Class": {"size": 4}}'
    images: bool = True  # detect image observations; off, every observation is flattened
    pool_images: bool = True  # average a small image's features over a 5×5 grid, so replay cannot memorize its noise
    seed: NonNegativeInt = 1  # the same seed gives the same run on CPU
    device: str = "cpu"  # cpu, cuda or mps
    threads: Annotated[int, 0, 256] = 0  # CPU threads; 0 chooses by the parameter count
    compile: bool = False  # compile the update: a slower start, then faster steps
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
        if self.total_timesteps // self.train_frequency <= self.learning_starts // self.train_frequency:
            raise RunError(f"--total-timesteps leaves no update after --learning-starts {self.learning_starts}")


INIT_FLAGS = "--learning-starts 1000 --start-e 0.05"  # the defaults with --init-from
ATARI_FLAGS = """--total-timesteps 1e7 --no-normalize-obs --eval-frequency 25e4 --eval-max-steps 27000
    --no-normalize-rewards --hidden-sizes 512 --no-layer-norm --learning-rate 1e-4 --no-anneal-lr --buffer-size 1e5
    --batch-size 32 --learning-starts 2e4 --train-frequency 4 --target-network-frequency 1000"""


class Batch(NamedTuple):
    obs: Tensor  # [B, obs_size]
    action: Tensor  # [B]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, obs_size]
    terminated: Tensor  # [B], 1 in a terminal state; 0 on truncation, where the target still bootstraps


def build_mlp(input_size: int, output_size: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in args.hidden_sizes:
        layers.append(nn.Linear(input_size, width))
        if args.layer_norm:
            layers.append(nn.LayerNorm(width))
        layers.append(nn.ReLU())
        input_size = width
    return nn.Sequential(*layers, nn.Linear(input_size, output_size))


class QNetwork(nn.Module):
    def __init__(self, args: Args, obs_space: ObsSpace, num_actions: int) -> None:
        super().__init__()
        self.encoder = Encoder(args, obs_space)
        self.head = build_mlp(self.encoder.size, num_actions, args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.encoder(obs))  # Q(s, ·): [B, actions]


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: ObsSpace, action_space: Discrete) -> None:
        super().__init__()
        self.args = args
        self.num_actions = int(action_space.n)
        self.epsilon = args.end_e
        self.normalizer = Normalizer(args, obs_space)
        self.q = QNetwork(args, obs_space, self.num_actions)
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.q.parameters(), args.learning_rate, fused=True)

    def select_action(self, obs: Tensor, sample: bool = False) -> Tensor:
        if sample and random.random() < self.epsilon:  # ε-greedy, with one draw per call: pqn.py has one per row
            return torch.randint(self.num_actions, [len(obs)], device=obs.device)
        return self.q(self.normalizer.obs(obs)).argmax(1)  # a = argmax_a Q(s, a): [B]

    @torch.inference_mode()
    def act(self, obs: np.ndarray, sample: bool = False) -> Any:
        return self.select_action(torch.as_tensor(obs[None], device=self.args.device), sample).cpu().numpy()[0]

    @torch.no_grad()  # the target is a constant: no gradient flows into it
    def compute_td_target(self, batch: Batch) -> Tensor:
        # y = r + γ max_a Q⁻(s', a)
        next_value = self.q_target(batch.next_obs).amax(1)  # [B]
        return batch.reward + self.args.gamma * (1 - batch.terminated) * next_value

    def compute_td_loss(self, batch: Batch, weight: Tensor) -> tuple[Tensor, Tensor]:
        # L = mean w huber(Q(s, a) − y): quadratic near 0 and linear beyond δ, which clips the TD error in the gradient
        value = self.q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)  # [B]
        target = self.compute_td_target(batch)
        priority = (value - target).detach().abs()  # p = |Q(s, a) − y|, without the importance weight
        return (weight * F.huber_loss(value, target, reduction="none", delta=self.args.huber_delta)).mean(), priority

    def update(self, batch: Batch, weight: Tensor) -> dict[str, Tensor]:
        loss, priority = self.compute_td_loss(batch, weight)
        take_gradient_step(self.optimizer, loss)
        return {"td_loss": loss.detach(), "priority": priority}

    def update_target(self) -> None:
        self.q_target.load_state_dict(self.q.state_dict())  # Q⁻ ← Q


class PrioritizedSampler:
    """Samples row i of the buffer with probability P(i) = p_i^α / Σ_k p_k^α."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.tree = SumTree(args.buffer_size)  # of p^α
        self.max_priority = 1.0
        self.count = 0  # transitions that have been given a priority
        self.reward_scale = 0.0  # the unit of the priorities; 0 until the first batch

    def sample_indices(self, buffer: ReplayBuffer, beta: float) -> tuple[np.ndarray, Tensor]:
        new_rows = np.arange(self.count, buffer.count) % len(buffer)
        self.tree.set(new_rows, self.max_priority**self.args.alpha)  # so that each new row is replayed soon
        self.count = buffer.count
        segments = np.arange(self.args.batch_size)  # stratified sampling: one row from each equal segment
        index = self.tree.find_prefix_sum_index((segments + np.random.random(len(segments))) / len(segments))
        weight = self.tree.levels[0].take(index) ** -beta  # importance weight w ∝ P(i)^−β, scaled to at most 1
        return index, torch.as_tensor(weight / weight.max(), dtype=torch.float32, device=self.args.device)

    def update(self, index: np.ndarray, error: Tensor) -> None:
        priority = check_finite("priority", error.cpu().numpy()) + 1e-6  # a row with 0 would never be sampled again
        self.max_priority = max(self.max_priority, float(priority.max()))
        self.tree.set(index, priority**self.args.alpha)

    def rescale(self, reward_scale: float) -> None:
        if self.reward_scale not in (0, reward_scale):  # TD errors are proportional to the reward scale
            self.max_priority *= reward_scale / self.reward_scale
            for level in self.tree.levels:
                level *= (reward_scale / self.reward_scale) ** self.args.alpha
        self.reward_scale = reward_scale

    def state_dict(self) -> dict[str, Any]:
        leaves = torch.from_numpy(self.tree.levels[0].ravel()[: self.count])
        return {"leaves": leaves, "max_priority": self.max_priority, "count": self.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tree.set(np.arange(len(state["leaves"])), state["leaves"].numpy())
        self.max_priority = state["max_priority"]
        self.count = state["count"]


class SumTree:
    """Each node holds the sum of its children, so that a leaf is set or found in O(log n)."""

    WIDTH = 16  # children per node: a wide tree needs few NumPy calls

    def __init__(self, size: int) -> None:
        depth = max(math.ceil(math.log2(size) / math.log2(self.WIDTH)), 1)  # level 0 holds the leaves
        self.levels = [np.zeros((math.ceil(size / self.WIDTH**i), self.WIDTH)) for i in range(1, depth + 1)]

    def set(self, index: np.ndarray, value: np.ndarray | float) -> None:
        for level in self.levels:
            level.put(index, value)
            index = index // self.WIDTH
            value = level.take(index, axis=0).sum(1)  # recomputed: adding differences would accumulate rounding error

    def find_prefix_sum_index(self, fraction: np.ndarray) -> np.ndarray:
        index = np.zeros(len(fraction), int)
        remaining_mass = fraction * self.levels[-1].sum()
        prefix_sums = np.zeros((len(fraction), 1 + self.WIDTH))
        for level in reversed(self.levels):
            level.take(index, axis=0).cumsum(1, out=prefix_sums[:, 1:])
            remaining_mass = np.minimum(remaining_mass, prefix_sums[:, -1] * (1 - 1e-12))  # never an empty leaf
            child = (prefix_sums > remaining_mass[:, None]).argmax(1) - 1
            index = index * self.WIDTH + child
            remaining_mass -= prefix_sums[np.arange(len(fraction)), child]
        return index


def train(args: Args, on_evaluation: Callable[[Agent, EnvAdapter], object] | None = None) -> dict[str, Any]:
    args = resolve_args(args)
    with make_env(args) as env, Run() as run:
        agent = Agent(args, env.observation_space, env.action_space).to(args.device)
        buffer_class = FrameBuffer if env.observation_space.image_shapes else ReplayBuffer
        buffer = buffer_class(args, env.observation_space, env.action_space)
        sampler = PrioritizedSampler(args)
        run.start(args, env, agent, on_evaluation, buffer=buffer, priorities=sampler)

        obs, _ = env.reset(seed=random.getrandbits(32))
        for step in run.iterate_steps():
            progress = (step - 1) / args.total_timesteps
            agent.epsilon = linear_schedule(args.start_e, args.end_e, progress, args.exploration_fraction)
            action = agent.act(obs, sample=True)
            next_obs, reward, terminated, truncated, info = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated)
            obs = next_obs
            if terminated or truncated:
                run.log_episode(env.score, env.length, info)
                obs, _ = env.reset()

            if step > args.learning_starts and step % args.train_frequency == 0:
                if args.anneal_lr:
                    set_learning_rate(agent.optimizer, linear_schedule(args.learning_rate, 0, progress))
                index, weight = sampler.sample_indices(buffer, beta=linear_schedule(args.start_beta, 1, progress))
                batch = agent.normalizer(buffer.gather(index), buffer)
                sampler.rescale(agent.normalizer.reward_scale.item())
                losses = agent.update(batch, weight)
                sampler.update(index, losses.pop("priority"))
                run.log_losses(losses)
            if step % args.target_network_frequency == 0:
                agent.update_target()
        result = run.finish(env)
    return result


# ---------- Building blocks. The algorithm is complete above this line. -----------------------------------------------


def take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = 0) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    if max_grad_norm:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    if not torch.compiler.is_compiling() or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        optimizer.step()
        return
    for group in optimizer.param_groups:  # the same step in functional form: step() would split the compiled graph
        params = [p for p in group["params"] if p.grad is not None]
        means, squares, steps = ([optimizer.state[p][k] for p in params] for k in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "maximize")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": group["amsgrad"]}
        with torch.no_grad():
            adam(params, [p.grad for p in params], means, squares, [], steps, foreach=False, capturable=True, **options)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:  # a tensor changes without recompilation; compiled Adam gives NaN for 0
        group["lr"] = torch.tensor(max(learning_rate, 1e-20), device=group["params"][0].device)


def linear_schedule(start: float, end: float, progress: float, duration: float = 1) -> float:
    return end if progress >= duration else start + (end - start) * progress / duration


class ReplayBuffer:
    def __init__(self, args: Args, obs_space: Box, action_space: Any) -> None:
        self.args = args
        self.count = 0  # transitions added since the start of the run
        spaces = defaultdict(lambda: Box(0, 1, ()), obs=obs_space, action=action_space, next_obs=obs_space)
        columns = [np.zeros((args.buffer_size, *spaces[name].shape), spaces[name].dtype) for name in Batch._fields]
        self.columns: Any = Batch._make(columns)  # ring buffers; a field that `spaces` lacks is a float

    def __len__(self) -> int:
        return min(self.count, self.args.buffer_size)

    def add(self, *transition: Any) -> None:
        for column, value in zip(self.columns, transition, strict=True):
            column[self.count % self.args.buffer_size] = value
        self.count += 1

    def gather(self, index: np.ndarray) -> Batch:
        return Batch(*(torch.as_tensor(column.take(index, 0), device=self.args.device) for column in self.columns))

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "columns": [torch.from_numpy(column[: self.count]) for column in self.columns]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        size = len(state["columns"][0])
        self.count = state["count"] if size == self.args.buffer_size else size
        for column, saved_column in zip(self.columns, state["columns"], strict=True):
            column[:size] = saved_column.numpy()


class FrameBuffer(ReplayBuffer):
    """A replay buffer for images. A row stores only its newest frame, because the preceding rows have the others."""

    def __init__(self, args: Args, obs_space: ObsSpace, action_space: Discrete) -> None:
        super().__init__(args, Box(0, 1, (0,)), action_space)  # the observation columns stay empty
        self.stack_size = obs_space.stack_size
        self.frames = np.zeros((args.buffer_size, obs_space.shape[0] // self.stack_size), obs_space.dtype)
        self.full_pairs: dict[int, np.ndarray] = {}  # rows that `frames` cannot reconstruct, as at an episode's start

    def get_pairs(self, index: Any) -> np.ndarray:
        offsets = [range(-self.stack_size, 0), range(1 - self.stack_size, 1)]
        pairs = self.frames.take(np.add.outer(index, offsets), 0, mode="wrap").reshape(len(index), 2, -1)
        for i, row in enumerate(index):
            if row in self.full_pairs:
                pairs[i] = self.full_pairs[row]
        return pairs  # obs and next_obs: [B, 2, obs_size]

    def add(self, *transition: Any) -> None:
        obs, action, reward, next_obs, *other_fields = transition
        row = self.count % self.args.buffer_size
        for oldest in (row + np.arange(1, self.stack_size + 1)) % self.args.buffer_size:
            if oldest < self.count and oldest not in self.full_pairs:  # it needs the frame that is overwritten below
                self.full_pairs[int(oldest)] = self.get_pairs([oldest])[0]
        self.frames[row] = next_obs.reshape(self.stack_size, -1)[-1]
        self.full_pairs.pop(row, None)
        if self.count < self.stack_size or not np.array_equal(self.get_pairs([row])[0], [obs, next_obs]):
            self.full_pairs[row] = np.stack([obs, next_obs])
        super().add([], action, reward, [], *other_fields)

    def gather(self, index: np.ndarray) -> Batch:
        pairs = torch.as_tensor(self.get_pairs(index), device=self.args.device)
        return super().gather(index)._replace(obs=pairs[:, 0], next_obs=pairs[:, 1])

    def state_dict(self) -> dict[str, Any]:
        full_pairs = {row: torch.from_numpy(pair) for row, pair in self.full_pairs.items()}
        return super().state_dict() | {"frames": torch.from_numpy(self.frames[: self.count]), "full_pairs": full_pairs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.frames[: state["count"]] = state["frames"].numpy()
        self.full_pairs = {row: pair.numpy().copy() for row, pair in state["full_pairs"].items()}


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
    """Normalizes sampled batches, by statistics of the data that is trained on. The buffer keeps the original units."""

    def __init__(self, args: Args, obs_space: Any) -> None:
        super().__init__()
        self.args = args
        self.obs: Any = RunningMeanStd(obs_space) if args.normalize_obs else nn.Identity()
        self.batch_count = nn.Buffer(torch.tensor(0))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        self.reward_limit = nn.Buffer(torch.tensor(1e38))

    def forward(self, batch: Batch, buffer: ReplayBuffer) -> Batch:
        if self.batch_count.add_(1).item() % 50 == 1:
            self.update_statistics(batch.obs, buffer)
        reward = batch.reward.clamp(-self.reward_limit, self.reward_limit) * self.reward_scale
        return batch._replace(obs=self.obs(batch.obs), reward=reward, next_obs=self.obs(batch.next_obs))

    def update_statistics(self, obs: Tensor, buffer: ReplayBuffer) -> None:
        if self.args.normalize_obs:
            self.obs.update(obs, recency=4)
        if self.args.normalize_rewards:
            max_reward, return_magnitude = measure_rewards(buffer)
            self.reward_scale.fill_(self.args.return_size / return_magnitude)
            self.reward_limit.fill_(10 * (max_reward or 1))  # an outlier is clipped until it has recurred


def measure_rewards(buffer: ReplayBuffer) -> tuple[float, float]:
    """Returns the largest |r| that recurs, in 10 blocks of 100 steps, and the magnitude of the returns."""
    magnitude = abs(buffer.columns.reward[: len(buffer)])
    block_maxima = np.maximum.reduceat(magnitude, range(0, max(len(buffer) - 99, 1), 100))  # no short last block
    max_reward = float(min(filter(None, np.sort(block_maxima)[-10:]), default=0))
    # |G| ≈ mean |r| / (1 − γ P(not terminated)), or a tenth of a rare reward
    horizon = 1 / max(1 - buffer.args.gamma * (1 - buffer.columns.terminated[: len(buffer)].mean()), 1e-3)
    return max_reward, float(max(magnitude.clip(0, max_reward).mean() * horizon, max_reward / 10)) or 1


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
        layers.append(nn.Conv2d(channels, width, kernel, stride))
        layers.append(nn.ReLU(inplace=True))
        channels = width
    if args.pool_images and 16 <= min(sides) < 36:
        layers.append(nn.AvgPool2d(math.ceil((min(sides) - 2) / 5), ceil_mode=True))
    return nn.Sequential(*layers, nn.Flatten())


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
    """Exposes flat observations and action indices from 0, and records each episode's unclipped score and length."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env)
        self.description = f"Observations: {env.observation_space}\nActions: {env.action_space}"
        self.raw_obs_space, self.raw_action_space = env.observation_space, env.action_space
        self.clips_rewards = is_atari(args.env_id)
        self.observation_space: Any = ObsSpace(env, args)
        if not isinstance(env.action_space, Discrete):
            raise RunError(f"actions must be Discrete, got {env.action_space}; wrap the environment, or use ppo.py")
        self.action_space: Any = Discrete(env.action_space.n)

    def convert_obs(self, obs: Any) -> np.ndarray:
        values = obs if isinstance(self.raw_obs_space, Box) else gym.spaces.flatten(self.raw_obs_space, obs)
        values = np.array(values, self.observation_space.dtype).ravel()
        if values.shape != self.observation_space.order.shape or not np.isfinite(values).all():
            raise RunError(f"the observation {values} is non-finite or does not match {self.raw_obs_space}")
        return values.take(self.observation_space.order) if self.observation_space.image_shapes else values

    def convert_action(self, action: Any) -> int:
        return int(self.raw_action_space.start) + int(action)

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
        if args.compile:
            self.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
            self.callback(torch.compiler.reset)
            options: Any = {"triton.cudagraphs": True, "fallback_random": True, "loop_ordering_after_fusion": False}
            agent.update = torch.compile(agent.update, fullgraph=True, dynamic=False, options=options)  # type: ignore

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
        flags = f"{ATARI_FLAGS if is_atari(args.env_id) else ''} {INIT_FLAGS if args.init_from else ''}"
        return parse_flags(flags.split(), Args())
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
# dependencies = ["filelock", "gymnasium>=1.4", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1"]
# ///

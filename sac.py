"""SAC: an actor-critic that maximizes entropy as well as reward.

TD3's policy is deterministic, with a fixed exploration noise. SAC's actor is a distribution, and its entropy is part
of the objective. The entropy's weight, the temperature α, is learned so that the entropy stays at a target.

Paper:  Haarnoja et al. (2018), Soft actor-critic algorithms and applications
Parent: td3.py
Run:    python sac.py --env-id HalfCheetah-v4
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

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium.spaces import Box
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
AutoBool = tyro.conf.DisallowNone[bool | None]  # --flag or --no-flag; with neither it is None, and the script chooses


@dataclass
class Args:
    """Train an agent on a Gymnasium environment. Counts and periods are in environment steps."""

    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, or module:Id for a custom environment
    total_timesteps: PositiveInt = 1_000_000  # length of the run
    gamma: UnitFloat = 0.99  # discount factor γ
    learning_rate: NonNegativeFloat = 3e-4  # Adam's step size
    hidden_sizes: Annotated[tuple[int, ...], 1, 16384] = (256, 256)  # widths of the hidden layers
    buffer_size: PositiveInt = 1_000_000  # capacity of the replay buffer
    batch_size: Annotated[int, 1, 1e6] = 256  # transitions per update
    learning_starts: NonNegativeInt = 5_000  # steps of random actions before the first update
    train_frequency: PositiveInt = 1  # steps between updates
    tau: UnitFloat = 0.005  # τ: interpolation factor of the target network update
    start_alpha: PositiveFloat = 0.03  # initial temperature α: the scaled reward per nat of entropy
    entropy_scale: NonNegativeFloat = 1.0  # the target entropy is minus this per action dimension
    normalize_obs: AutoBool = None  # standardize observations; by default only if they are badly scaled
    normalize_rewards: AutoBool = None  # scale returns to return_size; by default only if rewards are badly scaled
    return_size: PositiveFloat = 10.0  # magnitude of the scaled returns

    env_kwargs: dict = field(default_factory=dict)  # keyword arguments for the environment
    wrappers: dict = field(default_factory=dict)  # innermost first, like '{"module:Class": {"size": 4}}'
    images: bool = True  # detect image observations; off, every observation is flattened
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


INIT_FLAGS = "--learning-starts 1000"  # the defaults with --init-from


class Batch(NamedTuple):
    obs: Tensor  # [B, obs_size]
    action: Tensor  # [B, action_size]
    reward: Tensor  # [B]
    next_obs: Tensor  # [B, obs_size]
    terminated: Tensor  # [B], 1 in a terminal state; 0 on truncation, where the target still bootstraps


def build_mlp(input_size: int, output_size: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in args.hidden_sizes:
        layers.append(nn.Linear(input_size, width))
        layers.append(nn.ReLU())
        input_size = width
    return nn.Sequential(*layers, nn.Linear(input_size, output_size))


class Actor(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = build_mlp(obs_size, 2 * action_size, args)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(obs).chunk(2, dim=1)  # μ(s) and log σ(s): [B, action_size]
        return mean, log_std.clamp(-20, 2)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        # a = tanh(u), u = μ + σ ε: reparameterized, so that gradients pass through the action
        mean, log_std = self(obs)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        # log π(a | s) = Σ log N(u; μ, σ) − log(1 − tanh² u), with the second term in a numerically stable form
        log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        log_jacobian = 2 * (math.log(2) - u - F.softplus(-2 * u))
        return u.tanh(), (log_normal - log_jacobian).sum(1)  # [B, action_size] and [B]


class Critic(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = build_mlp(obs_size + action_size, 1, args)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], 1)).squeeze(1)  # Q(s, a): [B]


class TwinCritic(nn.Module):
    def __init__(self, *sizes: Any) -> None:
        super().__init__()
        self.q1 = Critic(*sizes)
        self.q2 = Critic(*sizes)  # initialized independently, so the two errors differ

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.q1(*inputs), self.q2(*inputs)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_space: Box, action_space: Box) -> None:
        super().__init__()
        self.args = args
        sizes = args, obs_space.shape[0], action_space.shape[0]
        self.normalizer = Normalizer(args, obs_space)
        self.actor = Actor(*sizes)
        self.critic = TwinCritic(*sizes)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.start_alpha)))  # as a logarithm, α stays positive
        self.actor_optimizer.add_param_group({"params": [self.log_alpha]})
        self.target_entropy = -args.entropy_scale * action_space.shape[0]

    def select_action(self, obs: Tensor, sample: bool = False) -> Tensor:
        mean, log_std = self.actor(self.normalizer.obs(obs))
        return (mean + log_std.exp() * torch.randn_like(mean) if sample else mean).tanh()  # a ~ π(· | s), or tanh μ(s)

    @torch.inference_mode()
    def act(self, obs: np.ndarray, sample: bool = False) -> Any:
        return self.select_action(torch.as_tensor(obs[None], device=self.args.device), sample).cpu().numpy()[0]

    @torch.no_grad()  # the target is a constant: no gradient flows into it
    def compute_td_target(self, batch: Batch) -> Tensor:
        # y = r + γ (min_i Q_i⁻(s', a') − α log π(a' | s')) with a' ~ π(· | s'): entropy counts as reward
        next_action, log_prob = self.actor.sample(batch.next_obs)
        next_value = torch.minimum(*self.critic_target(batch.next_obs, next_action)) - self.log_alpha.exp() * log_prob
        return batch.reward + self.args.gamma * (1 - batch.terminated) * next_value

    def compute_critic_loss(self, batch: Batch) -> Tensor:
        target = self.compute_td_target(batch)
        # L = Σ_i mean (Q_i(s, a) − y)²
        q1, q2 = self.critic(batch.obs, batch.action)
        return F.mse_loss(q1, target) + F.mse_loss(q2, target)

    def compute_actor_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # L = mean (α log π(a | s) − min_i Q_i(s, a)) with a ~ π(· | s); α is detached, because it has its own loss
        action, log_prob = self.actor.sample(batch.obs)
        value = torch.minimum(*self.critic(batch.obs, action))  # [B]
        entropy = -log_prob.detach().mean()  # an input of α's loss, which must not update the actor
        return (self.log_alpha.detach().exp() * log_prob - value).mean(), entropy

    def update(self, batch: Batch) -> dict[str, Tensor]:
        critic_loss = self.compute_critic_loss(batch)
        take_gradient_step(self.critic_optimizer, critic_loss)

        actor_loss, entropy = self.compute_actor_loss(batch)
        # L_α = log α (H − H̄): α decreases while the entropy is above its target, and increases while it is below
        take_gradient_step(self.actor_optimizer, actor_loss + self.log_alpha * (entropy - self.target_entropy))
        soft_update(self.critic_target, self.critic, self.args.tau)
        diagnostics = {"entropy": entropy, "alpha": self.log_alpha.detach().exp()}
        return {"qf_loss": critic_loss.detach(), "actor_loss": actor_loss.detach(), **diagnostics}


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    for target_param, param in zip(target.parameters(), source.parameters(), strict=True):
        target_param.lerp_(param, tau)  # θ⁻ ← (1 − τ) θ⁻ + τ θ


def train(args: Args, on_evaluation: Callable[[Agent, EnvAdapter], object] | None = None) -> dict[str, Any]:
    args = resolve_args(args)
    with make_env(args) as env, Run() as run:
        agent = Agent(args, env.observation_space, env.action_space).to(args.device)
        buffer = ReplayBuffer(args, env.observation_space, env.action_space)
        run.start(args, env, agent, on_evaluation, buffer=buffer)

        obs, _ = env.reset(seed=random.getrandbits(32))
        for step in run.iterate_steps():
            is_warmup = step <= args.learning_starts and not args.init_from
            action = np.random.uniform(-1, 1, env.action_space.shape) if is_warmup else agent.act(obs, sample=True)
            next_obs, reward, terminated, truncated, info = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated)
            obs = next_obs
            if terminated or truncated:
                run.log_episode(env.score, env.length, info)
                obs, _ = env.reset()

            if step > args.learning_starts and step % args.train_frequency == 0:
                index = np.random.randint(len(buffer), size=args.batch_size)  # uniform replay
                batch = agent.normalizer(buffer.gather(index), buffer)
                run.log_losses(agent.update(batch))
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


class RunningMeanStd(nn.Module):
    """Standardizes observations. float64 ones are centered before the cast to float32, which could erase the signal."""

    def __init__(self, space: Box, is_enabled: bool) -> None:
        super().__init__()
        self.is_enabled = nn.Buffer(torch.tensor(is_enabled))
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(space.shape, dtype=torch.double if space.dtype == float else torch.float))
        self.std = nn.Buffer(torch.ones_like(self.mean))

    def forward(self, obs: Tensor) -> Tensor:
        return torch.where(self.is_enabled, (obs - self.mean).div_(self.std).clamp_(-10, 10), obs).float()

    def update(self, obs: Tensor, recency: int = 1) -> None:  # mainly the last 1/recency of the samples count
        samples = obs.reshape(-1, len(self.mean)).to(self.mean)
        ordered = samples[:: len(samples) // 200 + 1].sort(0).values  # a subset, for speed
        rank = (len(ordered) + 10) // 20
        low, high = ordered[rank], ordered[-1 - rank]  # the central 90%; outliers are clipped at 10 times its width
        samples = samples.clamp(low - 10 * (high - low), high + 10 * (high - low)).where(low < high, samples)
        weight = min(recency * len(samples) / self.count.add_(len(samples)).item(), 1)
        variance, mean = torch.var_mean(samples, 0, correction=0)
        variance += (1 - weight) * (mean - self.mean).square()
        self.mean.lerp_(mean, weight)
        std = self.std.masked_fill(self.std >= 1e30, 0).square().lerp(variance, weight).sqrt()
        is_constant = std <= torch.finfo(std.dtype).eps * self.mean.abs() + 1e-15  # up to rounding error
        self.std.copy_(std.masked_fill(is_constant, 1e30))  # nothing is learned about a constant, so it is ignored


class Normalizer(nn.Module):
    """Normalizes sampled batches, by statistics of the data that is trained on. The buffer keeps the original units."""

    def __init__(self, args: Args, obs_space: Any) -> None:
        super().__init__()
        self.args = args
        self.obs = RunningMeanStd(obs_space, is_enabled=bool(args.normalize_obs))
        self.scales_rewards = nn.Buffer(torch.tensor(False))
        self.decision = ""
        self.batch_count = nn.Buffer(torch.tensor(0))
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        self.reward_limit = nn.Buffer(torch.tensor(1e38))

    def forward(self, batch: Batch, buffer: ReplayBuffer) -> Batch:
        if self.args.normalize_obs is None:  # on every batch, because one huge input would disrupt Adam's moments
            self.obs.is_enabled.logical_or_(torch.cat([batch.obs, batch.next_obs]).abs().max() > 300)
        if self.batch_count.add_(1).item() % 50 == 1:
            self.update_statistics(batch.obs, buffer)
        reward = batch.reward.clamp(-self.reward_limit, self.reward_limit) * self.reward_scale
        return batch._replace(obs=self.obs(batch.obs), reward=reward, next_obs=self.obs(batch.next_obs))

    def update_statistics(self, obs: Tensor, buffer: ReplayBuffer) -> None:
        """With neither flag, data stays raw, as in the paper, until it is badly scaled. Then it stays normalized."""
        self.obs.update(obs, recency=4)
        if self.args.normalize_obs is None:
            is_dense = obs.quantile(0.25, 0) < obs.quantile(0.75, 0)  # a rare event has a small std in any units
            is_tiny = is_dense & (self.obs.std < 0.002 * self.obs.mean.abs().clamp(min=1))
            self.obs.is_enabled.logical_or_((is_tiny | (obs.abs().mean(0) > 50)).any())
        if self.args.normalize_rewards is not False:
            max_reward, return_magnitude = measure_rewards(buffer)
            is_badly_scaled = 0 < max_reward < 0.05 or max_reward > 1000 or return_magnitude > 5000
            self.scales_rewards.fill_(self.args.normalize_rewards or is_badly_scaled or bool(self.scales_rewards))
            self.reward_scale.fill_(self.args.return_size / return_magnitude if self.scales_rewards else 1)
            self.reward_limit.fill_(10 * (max_reward or 1))  # an outlier is clipped until it has recurred
        decision = f"Normalize observations: {bool(self.obs.is_enabled)}, rewards: {bool(self.scales_rewards)}"
        if decision != self.decision:
            tqdm.write(decision)
        self.decision = decision


def measure_rewards(buffer: ReplayBuffer) -> tuple[float, float]:
    """Returns the largest |r| that recurs, in 10 blocks of 100 steps, and the magnitude of the returns."""
    magnitude = abs(buffer.columns.reward[: len(buffer)])
    block_maxima = np.maximum.reduceat(magnitude, range(0, max(len(buffer) - 99, 1), 100))  # no short last block
    max_reward = float(min(filter(None, np.sort(block_maxima)[-10:]), default=0))
    # |G| ≈ mean |r| / (1 − γ P(not terminated)), or a tenth of a rare reward
    horizon = 1 / max(1 - buffer.args.gamma * (1 - buffer.columns.terminated[: len(buffer)].mean()), 1e-3)
    return max_reward, float(max(magnitude.clip(0, max_reward).mean() * horizon, max_reward / 10)) or 1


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
    return sorted(space.shape)[-2] >= 8 and (len(space.shape) > 2 or has_pixel_range)


class EnvAdapter(gym.Wrapper):
    """Exposes flat observations and actions within ±1, and records each episode's score and length."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env)
        self.description = f"Observations: {env.observation_space}\nActions: {env.action_space}"
        self.raw_obs_space, self.raw_action_space = env.observation_space, env.action_space
        leaves = list_leaf_spaces(env.observation_space)
        if args.images and any(map(is_image, leaves)):
            raise RunError(f"{env.observation_space} has an image; use ppo.py, or --no-images to flatten it")
        space = env.action_space
        if not isinstance(space, Box) or np.abs([space.low, space.high], dtype=float).max() > 1e30:
            raise RunError(f"actions must be a Box with finite bounds, got {space}; wrap it, or use ppo.py")
        has_float64 = any(isinstance(leaf, Box) and leaf.dtype in (float, int) for leaf in leaves)
        dtype = np.float64 if has_float64 and args.normalize_obs is not False and args.device != "mps" else np.float32
        self.observation_space: Any = Box(-np.inf, np.inf, (gym.spaces.flatdim(env.observation_space),), dtype)
        self.action_space: Any = Box(-1, 1, (space.low.size,))

    def convert_obs(self, obs: Any) -> np.ndarray:
        values = obs if isinstance(self.raw_obs_space, Box) else gym.spaces.flatten(self.raw_obs_space, obs)
        values = np.array(values, self.observation_space.dtype).ravel()
        if values.shape != self.observation_space.shape or not np.isfinite(values).all():
            raise RunError(f"the observation {values} is non-finite or does not match {self.raw_obs_space}")
        return values

    def convert_action(self, action: np.ndarray) -> np.ndarray:
        space = self.raw_action_space
        low, high = space.low.astype(float), space.high.astype(float)
        action = (low + high) / 2 + (high - low) / 2 * check_finite("action", action).reshape(space.shape)
        return np.asarray((action if space.dtype.kind == "f" else action.round()).clip(low, high), space.dtype)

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
        return self.convert_obs(obs), reward, bool(terminated), bool(truncated), info


def make_env(args: Args) -> EnvAdapter:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for --env-id module:Id
    warnings.filterwarnings("ignore", ".*is out of date")  # published results use the older versions
    with suppress(ImportError):  # by default MuJoCo writes its warnings to a file in the working directory
        import_module("mujoco").set_mju_user_warning(lambda text: "settotalmass" in text or print(text))
    try:
        env = gym.make(args.env_id, **args.env_kwargs)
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
        return parse_flags(INIT_FLAGS.split(), Args()) if args.init_from else Args()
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

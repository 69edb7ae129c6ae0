"""Q-learning: a table of the expected return of each action in each state.

After every step, one entry moves toward the reward plus the value of the best action in the next state.
The target assumes the best action whatever is done next, so the table learns the optimal policy while it explores.

Paper:  Watkins and Dayan (1992), Q-learning
Parent: none
Run:    python q_learning.py --env-id CliffWalking-v1
"""

from __future__ import annotations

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
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, get_type_hints

SCRIPT_PATH = Path(__file__)
SOURCE = SCRIPT_PATH.read_bytes()  # read before the slow imports, so that the saved source is the one that ran

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

PositiveInt = Annotated[int, 1, 1e15]  # type, minimum, maximum
NonNegativeInt = Annotated[int, 0, 1e15]
UnitFloat = Annotated[float, 0, 1]


@dataclass
class Args:
    """Train an agent on a Gymnasium environment. Counts and periods are in environment steps."""

    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or module:Id for a custom environment
    total_timesteps: PositiveInt = 100_000  # length of the run
    gamma: UnitFloat = 0.99  # discount factor γ
    learning_rate: UnitFloat = 0.1  # α: the fraction of the TD error that an update removes
    start_e: UnitFloat = 1.0  # initial ε, the probability of a random action
    end_e: UnitFloat = 0.05  # final ε
    exploration_fraction: UnitFloat = 0.5  # fraction of the run over which ε decays

    env_kwargs: dict = field(default_factory=dict)  # keyword arguments for the environment
    wrappers: dict = field(default_factory=dict)  # innermost first, like '{"module:Class": {"size": 4}}'
    seed: NonNegativeInt = 1  # the same seed gives the same run on CPU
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


INIT_FLAGS = "--start-e 0.05"  # the defaults with --init-from


class Agent(nn.Module):  # a module only so that the table has a state_dict
    def __init__(self, args: Args, obs_space: Discrete, action_space: Discrete) -> None:
        super().__init__()
        self.args = args
        self.epsilon = args.end_e
        self.q = np.zeros((obs_space.n, action_space.n))  # Q(s, a)
        self.table = nn.Buffer(torch.from_numpy(self.q))  # shares its memory

    def select_action(self, obs: Tensor, sample: bool = False) -> Tensor:
        return torch.tensor([self.act(state, sample) for state in obs.tolist()])

    def act(self, obs: int, sample: bool = False) -> int:
        if not sample:
            return int(self.q[obs].argmax())  # a = argmax_a Q(s, a)
        if random.random() < self.epsilon:
            return random.randrange(self.q.shape[1])
        return int(random.choice(np.flatnonzero(self.q[obs] == self.q[obs].max())))  # ties are broken at random

    def update(self, obs: int, action: int, reward: float, next_obs: int, terminated: bool) -> dict[str, float]:
        # y = r + γ max_a Q(s', a): bootstrap on truncation, and mask the second term only on termination
        target = reward + self.args.gamma * (1 - terminated) * self.q[next_obs].max()
        td_error = target - self.q[obs, action]
        self.q[obs, action] += self.args.learning_rate * td_error  # Q(s, a) ← Q(s, a) + α (y − Q(s, a))
        return {"td_loss": td_error**2 / 2}


def train(args: Args, on_evaluation: Callable[[Agent, EnvAdapter], object] | None = None) -> dict[str, Any]:
    args = resolve_args(args)
    with make_env(args) as env, Run() as run:
        agent = Agent(args, env.observation_space, env.action_space)
        run.start(args, env, agent, on_evaluation)

        obs, _ = env.reset(seed=random.getrandbits(32))
        for step in run.iterate_steps():
            progress = (step - 1) / args.total_timesteps
            agent.epsilon = linear_schedule(args.start_e, args.end_e, progress, args.exploration_fraction)
            action = agent.act(obs, sample=True)
            next_obs, reward, terminated, truncated, info = env.step(action)
            run.log_losses(agent.update(obs, action, reward, next_obs, terminated))
            obs = next_obs
            if terminated or truncated:
                run.log_episode(env.score, env.length, info)
                obs, _ = env.reset()
        result = run.finish(env)
    return result


# ---------- Building blocks. The algorithm is complete above this line. -----------------------------------------------


def linear_schedule(start: float, end: float, progress: float, duration: float = 1) -> float:
    return end if progress >= duration else start + (end - start) * progress / duration


# ---------- Infrastructure: environment, evaluation, run directory and command line. ----------------------------------

CHECKPOINT_FORMAT = 3
CHECKPOINT_SECONDS = 300  # maximum wall time between checkpoints
LOG_FREQUENCY = 1_000
RESUME_OVERRIDES = ("checkpoint_frequency", "eval_")


class RunError(Exception):
    """Invalid input, reported without a traceback."""


class EnvAdapter(gym.Wrapper):
    """Exposes states and actions as indices from 0, and records each episode's score and length."""

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__(env)
        self.description = f"Observations: {env.observation_space}\nActions: {env.action_space}"
        self.is_tuple = isinstance(env.observation_space, gym.spaces.Tuple)
        self.parts = list(env.observation_space) if self.is_tuple else [env.observation_space]
        if not isinstance(env.action_space, Discrete):
            raise RunError(f"actions must be Discrete, got {env.action_space}; wrap the environment, or use ppo.py")
        state_count = math.prod(int(part.n) if isinstance(part, Discrete) else 0 for part in self.parts)
        if not 0 < state_count <= 1e7:
            raise RunError(f"a table needs at most 1e7 Discrete states, got {env.observation_space}; use dqn.py")
        self.observation_space: Any = Discrete(state_count)
        self.action_space: Any = Discrete(env.action_space.n)

    def convert_obs(self, obs: Any) -> int:
        index = 0
        for value, part in zip(obs if self.is_tuple else [obs], self.parts, strict=True):
            if np.size(value) != 1 or not 0 <= value - part.start < part.n:
                raise RunError(f"invalid observation {obs}; expected a value in {self.env.observation_space}")
            index = index * int(part.n) + int(value) - int(part.start)
        return index

    def convert_action(self, action: Any) -> int:
        return int(self.env.action_space.start) + int(action)  # type: ignore[attr-defined]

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
        self.stateful_objects = {"agent": agent} | stateful_objects
        self.eval_env = self.enter_context(make_env(args)) if args.eval_frequency else None
        if args.init_from and not args.resume:
            try:
                agent.load_state_dict(load_checkpoint(args.init_from)["agent"])
            except RuntimeError as error:
                raise RunError(f"--init-from {args.init_from} does not match this agent: {error}") from error
        self.directory = create_run_directory(args)
        self.enter_context(FileLock(self.directory / "run.lock", timeout=0))
        if args.resume:
            self.restore_checkpoint()

        print(f"{env.description}\nTable: {agent.q.shape}\nRun directory: {self.directory}")
        self.writer = self.enter_context(SummaryWriter(self.directory, purge_step=self.step and self.step + 1))
        self.progress_bar = self.enter_context(tqdm(total=args.total_timesteps, initial=self.step, disable=None))
        self.log_step, self.log_time = self.step, time.monotonic()
        write_atomically(self.directory / SCRIPT_PATH.name, SOURCE)
        write_atomically(self.directory / "args.json", asdict(args))
        install_signal_handlers(self)
        self.push(self.save_on_exception)
        self.save_checkpoint()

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

    def log_losses(self, losses: dict[str, float]) -> None:
        for name, loss in losses.items():
            self.losses[name].append(loss)

    def write_metrics(self) -> None:
        for name, values in self.losses.items():
            self.writer.add_scalar(f"losses/{name}", sum(values) / len(values), self.step)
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
        return metadata | {"step": self.step, "wall_seconds": time.monotonic() - self.start_time}

    def save_state(self, name: str, state: dict[str, Any]) -> None:
        self.writer.flush()
        write_atomically(self.directory / name, self.get_metadata() | state)

    def save_checkpoint(self) -> None:
        state = {name: item.state_dict() for name, item in self.stateful_objects.items()}
        self.save_state("checkpoint.pt", state | {"paths": sys.path})
        self.checkpoint_time = time.monotonic()

    def restore_checkpoint(self) -> None:
        checkpoint = load_checkpoint(self.directory)
        for name, item in self.stateful_objects.items():
            item.load_state_dict(checkpoint[name])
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
    except (RunError, MemoryError, OSError) as error:
        sys.exit(" ".join(["error:", str(error), *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace", line_buffering=True)  # type: ignore  # a Windows pipe cannot encode γ
    main()

# /// script
# requires-python = ">=3.14"
# dependencies = ["filelock", "gymnasium>=1.4", "tensorboard", "torch>=2.11", "tqdm", "tyro>=1"]
# ///

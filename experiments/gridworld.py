"""Deep Q-learning on the grid world of Shiyu Zhao, Mathematical Foundations of Reinforcement Learning, section 8.4.

python -m experiments.gridworld
python q_learning.py --env-id experiments.gridworld:GridWorld-v0 --gamma 0.9
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import dqn
import q_learning
from tools.plot import create_figure

from . import lab

CELLS = "".join(["S....", ".##..", "..#..", ".#T#.", ".#..."])  # start, forbidden, target
MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1), (0, 0)]  # up, right, down, left, stay
COLORS = {"#": (240, 180, 50), "T": (80, 190, 240), ".": (255, 255, 255), "S": (255, 255, 255)}
GAMMA = 0.9
UPDATE_COUNT = 40_000
TARGET_UPDATE_PERIOD = 250
TABULAR_MAX_STEPS = 200_000


class GridWorldEnv(gym.Env):
    """The reward is `penalty` for a wall or a forbidden cell, and 1 for the target. Episodes never terminate."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, penalty: float = -10, render_mode: str | None = None) -> None:
        self.penalty = penalty
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Discrete(25)
        self.action_space = gym.spaces.Discrete(5)

    def compute_transition(self, cell: int, action: int) -> tuple[int, float]:
        row = cell // 5 + MOVES[action][0]
        column = cell % 5 + MOVES[action][1]
        if not (0 <= row < 5 and 0 <= column < 5):
            return cell, float(self.penalty)
        return 5 * row + column, float({"#": self.penalty, "T": 1}.get(CELLS[5 * row + column], 0))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cell = CELLS.index("S")
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.cell, reward = self.compute_transition(self.cell, action)
        return self.cell, reward, False, False, {}

    def render(self) -> Any:
        pixels = render_background().repeat(32, 0).repeat(32, 1)
        row, column = (32 * index for index in divmod(self.cell, 5))
        pixels[row + 8 : row + 24, column + 8 : column + 24] = 30, 120, 60
        return pixels


gym.register("GridWorld-v0", f"{__name__}:GridWorldEnv", max_episode_steps=100)


def render_background() -> np.ndarray:
    return np.array([COLORS[cell] for cell in CELLS], np.uint8).reshape(5, 5, 3)


def compute_optimal_q(penalty: float = -10) -> np.ndarray:
    """Returns the optimal action values, of shape [25, 5], by value iteration."""
    env = GridWorldEnv(penalty)
    transitions = np.array([[env.compute_transition(cell, action) for action in range(5)] for cell in range(25)])
    q = np.zeros((25, 5))
    for _ in range(300):
        q = transitions[..., 1] + GAMMA * q.max(1)[transitions[..., 0].astype(int)]
    return q


OPTIMAL_Q = compute_optimal_q()


def compute_value_rmse(q: np.ndarray) -> float:
    return float(np.sqrt(np.mean((q.max(1) - OPTIMAL_Q.max(1)) ** 2)))


def collect_random_episode(steps: int, seed: int) -> list[tuple[int, int, int, float]]:
    """Returns (cell, action, next cell, reward) transitions under a uniform random policy."""
    env = GridWorldEnv()
    episode = []
    cell, _ = env.reset()
    for action in np.random.default_rng(seed).integers(5, size=steps).tolist():
        episode.append((cell, action, *env.step(action)[:2]))
        cell = env.cell
    return episode


def train_q_network(variant: tuple[int, int], seed: int, options: lab.Options) -> dict[str, Any]:
    """Off-policy, from one episode. 3 inputs are (row, column, action); 2 are (row, column), with 5 outputs."""
    steps, input_size = variant
    update_count = options.scale_steps(UPDATE_COUNT)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    episode = collect_random_episode(steps, seed)
    cell, action, next_cell, reward = (torch.tensor(column) for column in zip(*episode, strict=True))
    all_inputs = torch.cartesian_prod(*[torch.linspace(0, 1, 5)] * input_size)  # all possible inputs, scaled to [0, 1]
    q_network = dqn.build_mlp(input_size, 125 // len(all_inputs), dqn.Args(hidden_sizes=(100,), layer_norm=False))
    first_layer: Any = q_network[0]
    with torch.no_grad():  # each ReLU's boundary crosses the input range, so that no unit is dead initially
        first_layer.weight.normal_(0, 2)
        first_layer.bias.copy_(-(first_layer.weight * torch.rand_like(first_layer.weight)).sum(1))
    optimizer = torch.optim.Adam(q_network.parameters(), fused=True)
    target_network = copy.deepcopy(q_network)
    losses = []
    errors = []
    for update in range(update_count):
        if update % TARGET_UPDATE_PERIOD == 0:
            target_network.load_state_dict(q_network.state_dict())
            next_value = target_network(all_inputs).detach().view(25, 5).amax(1)  # cached until the next target update
            # No sample constrains the value of an untried action, so clamp it to the maximum possible return.
            next_value = next_value.clamp(max=1 / (1 - GAMMA))
        batch = torch.randint(steps, (100 if steps > 100 else 50,))  # uniform replay with the book's batch sizes
        q = q_network(all_inputs).view(25, 5)
        td_target = reward[batch] + GAMMA * next_value[next_cell[batch]]
        loss = (td_target - q[cell[batch], action[batch]]).square().mean()
        dqn.set_learning_rate(optimizer, dqn.linear_schedule(0.02, 0, update / update_count))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        errors.append(compute_value_rmse(q.detach().numpy()))
    policy = q.argmax(1).numpy()
    optimal_cell_count = np.isclose(OPTIMAL_Q[range(25), policy], OPTIMAL_Q.max(1)).sum()
    return {"episode": episode, "policy": policy, "optimal": optimal_cell_count, "loss": losses, "error": errors}


def count_tabular_steps(seed: int, options: lab.Options) -> int | None:
    """Returns the number of steps until the value error of q_learning.py's table is below 0.1."""
    env: Any = GridWorldEnv()
    agent = q_learning.Agent(q_learning.Args(gamma=GAMMA), env.observation_space, env.action_space)
    episode = collect_random_episode(options.scale_steps(TABULAR_MAX_STEPS), seed)
    for step, (cell, action, next_cell, reward) in enumerate(episode, 1):
        agent.update(cell, action, reward, next_cell, False)
        if step % 100 == 0 and compute_value_rmse(agent.q) < 0.1:
            return step
    return None


def draw_grid(axes: Any, title: str, arrows: list[tuple[int, int]], length: float = 0.3) -> None:
    axes.imshow(render_background())
    axes.set(title=title, xticks=np.arange(6) - 0.5, yticks=np.arange(6) - 0.5, xticklabels=[], yticklabels=[])
    axes.grid()
    for cell, action in arrows:
        row, column = divmod(cell, 5)
        down, right = MOVES[action]
        if down or right:
            axes.arrow(column, row, length * right, length * down, head_width=0.08, color="darkgreen")
        else:
            axes.plot(column, row, "o", color="darkgreen", fillstyle="none")


def main(options: lab.Options) -> None:
    results = lab.run_trials(
        train_q_network, [(steps, input_size) for steps in (1000, 100) for input_size in (3, 2)], options
    )
    print("| Steps | Inputs | Seed | Pairs covered | Loss | Value error | Optimal cells | Updates to error 0.1 |")
    print("|---" * 8 + "|")
    for (steps, input_size), runs in results.items():
        for seed, run in zip(options.seeds, runs, strict=True):
            covered_pair_count = len({row[:2] for row in run["episode"]})
            unconverged_updates = np.flatnonzero(np.array(run["error"]) >= 0.1)
            updates_to_converge = unconverged_updates[-1] + 1 if run["error"][-1] < 0.1 else "never"
            metrics = (
                f"{np.mean(run['loss'][-20:]):.0e} | {run['error'][-1]:.3f} | {run['optimal']} | {updates_to_converge}"
            )
            print(f"| {steps} | {input_size} | {seed} | {covered_pair_count} | {metrics} |")
    print("Steps for the table to reach error 0.1:", [count_tabular_steps(seed, options) for seed in options.seeds])

    figure, panels = create_figure(5)
    example_run = results[1000, 3][0]
    draw_grid(panels[0], "behavior policy", [(cell, action) for cell in range(25) for action in range(5)], 0.2)
    draw_grid(panels[1], f"one episode of 1,000 steps (seed {options.seeds[0]})", [])
    jitter = np.random.default_rng(0).normal(0, 0.06, (1000, 2))
    path = np.array([divmod(row[0], 5) for row in example_run["episode"]]) + jitter
    panels[1].plot(path[:, 1], path[:, 0], color="darkgreen", linewidth=0.3)
    draw_grid(panels[2], "policy learned from it", list(enumerate(example_run["policy"])))
    for axes, key, name in [
        (panels[3], "loss", "log₁₀ of the loss"),
        (panels[4], "error", "log₁₀ of the value error (RMSE)"),
    ]:
        curves = {
            f"{steps} steps, {input_size} inputs": [np.log10(run[key]) for run in runs]
            for (steps, input_size), runs in results.items()
        }
        lab.plot_and_summarize(
            axes, np.arange(options.scale_steps(UPDATE_COUNT)), curves, xlabel="updates", ylabel=name
        )
    lab.save_experiment_figure(figure, options, "gridworld")


if __name__ == "__main__":
    main(tyro.cli(lab.Options, default=lab.Options(seeds=lab.HELD_OUT_SEEDS[5:10])))

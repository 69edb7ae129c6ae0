"""Renders the docs' tables, inline numbers and diffs. Each of `BLOCK_RENDERERS` takes its argument from the page."""

import re
import statistics
from collections.abc import Callable

from tools.diff import compute_diff
from tools.runs import RECIPES, ROOT_DIRECTORY
from tools.source import parse_parent_name

from . import defaults as suite
from .records import PEER_LABELS, compute_speedup, read_results
from .tasks import TASKS


def format_table(header: str, rows: list[list[str]]) -> str:
    lines = [header, " | ".join("---" for _ in header.split("|")), *map(" | ".join, rows)]
    return "\n".join(f"| {line} |" for line in lines)


def format_number(value: float) -> str:
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2
    return f"{value:.{digits}f}".replace("-", "−")


def read_median_return(name: str) -> float:
    return statistics.median(run["score"] for run in read_results("scores")[name]["seeds"].values())


def render_scores_table(_: str) -> str:
    rows = []
    for name, recipe in RECIPES.items():
        if not (result := read_results("scores").get(name)):
            continue
        median = read_median_return(name)
        per_seed = ", ".join(format_number(run["score"]) for run in result["seeds"].values())
        target = ""
        if "target" in recipe:
            target = format_number(recipe["target"]) + " (missed)" * (median < recipe["target"])
        cells = [recipe["env"].split(":")[-1], f"{result['steps'] / 1000:.0f}k"]
        cells += [f"**{format_number(median)}**", per_seed, target, recipe.get("published", ""), result["hardware"]]
        rows.append([f"`{name}`", *cells])
    content = format_table("Recipe | Environment | Steps | Median | Each seed | Target | Published | On", rows)
    missing = ", ".join(f"`{name}`" for name in RECIPES if name not in read_results("scores"))
    return content + (f"\n\nRecipes with no recorded score: {missing}." if missing else "")


def render_speed_table(pattern: str) -> str:
    rows = []
    for name, result in read_results("speed").items():
        if not re.search(pattern, name):
            continue
        peers = [peer for peer in PEER_LABELS if peer in result]
        cells = [f"`{name}`", str(len(result["plainrl"]["runs"]))]
        for runner in ("plainrl", "compiled"):
            speedup = f" (**{compute_speedup(result, runner):.2f}×**)" if peers and runner in result else ""
            cells.append(f"{result[runner]['sps']:.0f}{speedup}" if runner in result else "")
        cells.append(
            ", ".join(f"{PEER_LABELS[peer]} {result[peer]['sps']:.0f} ({result[peer]['threads']})" for peer in peers)
        )
        for key, digits in [("start_s", 1), ("memory_mb", 0)]:
            cells.append(" / ".join(f"{result[runner][key]:.{digits}f}" for runner in ("plainrl", *peers)))
        rows.append(cells)
    return format_table("Workload | Runs | plainrl | `--compile` | Peers (threads) | Start, s | Peak MB", rows)


def render_family_table(_: str) -> str:
    speeds = {
        name.removeprefix("family-"): row["plainrl"]["sps"]
        for name, row in read_results("speed").items()
        if name.startswith("family-")
    }
    rows = [[f"`{name}.py`", f"{sps:.0f}", f"{speeds['dqn'] / sps:.2f}×"] for name, sps in speeds.items()]
    return format_table("Script | Steps a second | Time a step over `dqn.py`'s", rows)


def render_concurrency_table(_: str) -> str:
    rows = [
        [f"`{name}`", f"{row['pair']['sps'] / row['plainrl']['sps']:.2f}×"]
        for name, row in read_results("speed").items()
        if "pair" in row
    ]
    return format_table("Workload | Two runs together over one alone", rows)


def format_suite_cell(runner: str, env: str) -> str:
    per_seed = suite.read_returns(runner, env)
    return (
        f"**{format_number(statistics.median(per_seed))}** ({', '.join(map(format_number, per_seed))})"
        if per_seed
        else ""
    )


def render_defaults_table(script: str) -> str:
    rows = []
    for name, task in TASKS.items():
        if suite.read_returns(script, name):
            env_ids = (name, f"Rescaled{name}")
            cells = [format_suite_cell(runner, env) for runner in (script, f"sb3-{script}") for env in env_ids]
            cost = f"{suite.compute_rescaling_cost(script, name):.2f}".replace("-0.00", "0.00").replace("-", "−")
            baselines = [format_number(suite.read_returns("random", name)[0]), format_number(task.solved_return)]
            rows.append([name, *baselines, *cells[:2], cost, *cells[2:]])
    return format_table(f"Task | Random | Solved | `{script}.py` | rescaled | Cost | SB3 | rescaled", rows)


def render_other_defaults_table(_: str) -> str:
    rows = [
        [
            f"`{script}.py`",
            env,
            format_number(TASKS[env.removeprefix("Rescaled")].solved_return),
            format_suite_cell(script, env) or "not run",
        ]
        for script, env in suite.OTHER_SCRIPT_TASKS
    ]
    return format_table("Script | Task | Solved | Score", rows)


def render_scaling_table(_: str) -> str:
    return format_table("Measure | Figure", [[name, f"{value:g}"] for name, value in read_results("scaling").items()])


def render_race_table(pattern: str) -> str:
    rows = []
    for key, result in sorted(read_results("race").items()):
        if not re.search(pattern, key):
            continue
        name, runner, seed = key.split()
        target = RECIPES[name]["target"]
        seconds_to_target = next(
            (f"{seconds}" for seconds, _, mean_return in result["points"] if mean_return >= target), "never"
        )
        seconds, _, final_return = result["points"][-1]
        runner_label = PEER_LABELS.get(runner) or f"`{RECIPES[name]['script']}`"
        time_budget = f" ({result['allowed']})" if "allowed" in result else ""
        cells = [f"**{seconds_to_target}**{time_budget}", f"{seconds}", f"**{format_number(final_return)}**"]
        rows.append([RECIPES[name]["env"], format_number(target), runner_label, seed, result["hardware"], *cells])
    return format_table("Task | Target | Runner | Seed | On | Reached, s | Ended, s | Final score", rows)


def render_median_return(name: str) -> str:
    return format_number(read_median_return(name))


def render_speedup(name: str) -> str:
    """The speedup over the fastest Python peer, which excludes RLtools."""
    result = {runner: row for runner, row in read_results("speed")[name].items() if runner != "rltools"}
    return f"{compute_speedup(result):.1f}×"


def render_script_diff(name: str) -> str:
    """The diff from the parent down to the first divider, which excludes the building blocks and infrastructure."""
    source = (ROOT_DIRECTORY / f"{name}.py").read_text("utf-8")
    parent = (ROOT_DIRECTORY / str(parse_parent_name(source))).read_text("utf-8")
    old, new = (content[content.index("@dataclass") : content.index("# -----")] for content in (parent, source))
    return "\n".join(["```diff", *compute_diff(old, new, context=1), "```"])


BLOCK_RENDERERS: dict[str, Callable[[str], str]] = {
    "scores": render_scores_table,
    "speed": render_speed_table,
    "family": render_family_table,
    "pairs": render_concurrency_table,
    "defaults": render_defaults_table,
    "other_defaults": render_other_defaults_table,
    "scaling": render_scaling_table,
    "race": render_race_table,
    "script_diff": render_script_diff,
    "score": render_median_return,
    "ratio": render_speedup,
}

"""Plots learning curves and tabulates final evaluation returns, for runs or whole sweeps.

python tools/plot.py runs/sweep --out curves.png --csv scores.csv

Runs that differ only in their seed form one curve: their interquartile mean, with its 95% bootstrap interval.
"""

import csv
import math
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

if not __package__:  # executed as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .runs import find_saved_script, read_json, read_scalars, run_tool

# Prefixes of the flags that do not distinguish methods. They include the flags that may change on resume.
IGNORED_FLAG_PREFIXES = (
    "env_id",
    "seed",
    "run_dir",
    "resume",
    "device",
    "threads",
    "compile",
    "async_envs",
    "checkpoint_frequency",
    "eval_",
)
LINE_STYLES = ("solid", "dashed", "dotted", "dashdot", (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)))  # one per 10 colors


@dataclass
class Curve:
    x: np.ndarray
    y: np.ndarray
    final_return: float | None = None  # mean of the final evaluation; None if the run is unfinished
    seed: int | None = None
    run_directory: Path | None = None


CurveGroups = dict[str, dict[str, list[Curve]]]  # keyed by environment id, then by label; one curve per seed


def find_runs(paths: tuple[Path, ...]) -> list[Path]:
    run_directories = set()
    for path in paths:
        is_run = (path / "args.json").is_file()
        matches = [path] if is_run else [args_path.parent for args_path in path.rglob("args.json")]
        if not matches and not path.is_file():  # a shell glob also matches log files
            sys.exit(f"error: there is no run in {path}")
        run_directories |= {match.resolve() for match in matches if (match / "args.json").stat().st_size}
    return sorted(run_directories)


def read_curve(run_directory: Path, tag: str, by_time: bool = False) -> Curve:
    scalars = read_scalars(run_directory)
    x, y = np.array(scalars[tag]).reshape(-1, 2).T
    if by_time:  # charts/wall_seconds excludes the time between an interruption and a resume
        x = np.interp(x, *np.array([(0, 0), *scalars["charts/wall_seconds"]]).T)
    result_path = run_directory / "result.json"
    final_return = float(np.mean(read_json(result_path)["eval_returns"])) if result_path.is_file() else None
    return Curve(x, y, final_return, read_json(run_directory / "args.json").get("seed"), run_directory)


def group_curves(run_directories: list[Path], tag: str, by_time: bool) -> CurveGroups:
    """A label names the script and the flags that differ among its runs on one environment."""
    runs_by_env_and_script: dict[tuple[str, str], list[tuple[Path, dict[str, Any]]]] = defaultdict(list)
    sources_by_script: dict[str, list[bytes]] = defaultdict(list)
    for run_directory in run_directories:
        args = read_json(run_directory / "args.json")
        script = find_saved_script(run_directory)
        source = script.read_bytes()
        if source not in sources_by_script[script.stem]:
            sources_by_script[script.stem].append(source)
        args["version"] = sources_by_script[script.stem].index(source) + 1  # an edited script is a separate method
        runs_by_env_and_script[args["env_id"], script.stem].append((run_directory, args))
    groups: CurveGroups = defaultdict(lambda: defaultdict(list))
    for (env_id, name), runs in sorted(runs_by_env_and_script.items()):
        flags = sorted({flag for _, args in runs for flag in args if not flag.startswith(IGNORED_FLAG_PREFIXES)})
        varied_flags = [flag for flag in flags if len({str(args.get(flag)) for _, args in runs}) > 1]
        for run_directory, args in runs:
            label = " ".join([name, *(f"{flag}={args.get(flag)}" for flag in varied_flags)])
            groups[env_id][label].append(read_curve(run_directory, tag, by_time))
    return {
        env_id: {label: deduplicate_seeds(curves) for label, curves in curves_by_label.items()}
        for env_id, curves_by_label in groups.items()
    }


def deduplicate_seeds(curves: list[Curve]) -> list[Curve]:
    """Runs with the same seed are not independent samples. Keeps a finished one, or else the longest."""
    curve_by_seed: dict[int | None, Curve] = {}
    for curve in sorted(curves, key=lambda curve: (curve.final_return is None, -len(curve.x))):
        if (kept_curve := curve_by_seed.setdefault(curve.seed, curve)) is not curve:
            print(f"Skipped {curve.run_directory}: it duplicates seed {curve.seed} of {kept_curve.run_directory}")
    return sorted(curve_by_seed.values(), key=lambda curve: curve.seed or 0)


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """Returns the interquartile mean over axis 0."""
    trim_count = len(values) // 4
    return np.sort(values, 0)[trim_count : len(values) - trim_count].mean(0)


def compute_bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """Returns the 95% percentile bootstrap interval of the IQM, which lies within the range of `values`."""
    resample_indices = np.random.default_rng(0).integers(len(values), size=(len(values), 2000))
    return np.percentile(compute_iqm(values[resample_indices]), [2.5, 97.5], axis=0)


def format_iqm(values: np.ndarray, format_spec: str = ".5g") -> str:
    low, high = compute_bootstrap_interval(values)
    interval = f" [{low:{format_spec}}, {high:{format_spec}}]" if len(values) > 1 else ""
    return f"{compute_iqm(values):{format_spec}}{interval}"


def downsample_curve(curve: Curve, max_points: int) -> Curve:
    """Averages consecutive points into at most `max_points` bins."""
    bins = np.array_split(np.stack([curve.x, curve.y]), min(max_points, len(curve.x)), axis=1)
    x, y = np.array([points.mean(1) for points in bins]).T
    return Curve(x, y, curve.final_return)


def draw_panel(axes: Any, curves_by_label: dict[str, list[Curve]]) -> None:
    for index, (label, curves) in enumerate(curves_by_label.items()):
        if not (curves := [downsample_curve(curve, 100) for curve in curves if len(curve.x)]):
            continue
        # Restrict x to the range that every seed covers, so that each point averages the same seeds.
        x = np.unique(np.concatenate([curve.x for curve in curves]))
        final_x = min(curve.x[-1] for curve in curves)
        x = x[(x >= min(final_x, max(curve.x[0] for curve in curves))) & (x <= final_x)]
        x = x if len(x) <= 100 else np.linspace(x[0], x[-1], 100)
        y = np.array([np.interp(x, curve.x, curve.y) for curve in curves])
        legend_label = f"{label} ({len(curves)} seed{'s' * (len(curves) > 1)})".replace("$", r"\$")
        style = {"color": f"C{index % 10}", "linestyle": LINE_STYLES[index // 10 % len(LINE_STYLES)]}
        axes.plot(x, compute_iqm(y), label=legend_label, marker="o" if len(x) < 3 else None, **style)
        axes.fill_between(x, *compute_bootstrap_interval(y), color=style["color"], alpha=0.2, lw=0)
    axes.grid(alpha=0.3)
    if axes.lines:
        add_legend(axes)


def add_legend(axes: Any) -> None:
    """Places the legend below the axes, so that it covers no data."""
    handles, labels = axes.get_legend_handles_labels()
    labels = [textwrap.fill(label, 70) for label in labels]
    column_count = 2 if max(map(len, labels)) < 32 else 1
    placement = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2)}
    axes.legend(handles, labels, fontsize="small", ncols=column_count, frameon=False, **placement)


def create_figure(panel_count: int, max_columns: int = 3) -> tuple[Any, list[Any]]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: plotting requires matplotlib; run: pip install matplotlib")
    column_count = min(panel_count, max_columns)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((5.2 * column_count - 1, 3.4 * row_count))
    figure.subplots_adjust(left=0, right=1, wspace=0.25)
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def save_figure(figure: Any, path: Path, dpi: int = 120) -> None:
    legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    row_count = figure.axes[0].get_gridspec().nrows
    gap = 0.9 + max((legend.get_window_extent().height for legend in legends), default=0) / figure.dpi  # in inches
    figure.set_figheight(row_count * 2.7 + (row_count - 1) * gap)
    figure.subplots_adjust(bottom=0, top=1, hspace=gap / 2.7)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=dpi, bbox_inches="tight")
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {path}. {error}")


def draw_figure(groups: CurveGroups, x_label: str, y_label: str) -> Any:
    figure, panels = create_figure(len(groups))
    for axes, (env_id, curves_by_label) in zip(panels, groups.items(), strict=True):
        draw_panel(axes, curves_by_label)
        axes.set(title=env_id.replace("$", r"\$"), xlabel=x_label, ylabel=y_label)
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
    return figure


def format_table(groups: CurveGroups) -> str:
    rows = ["| Environment | Script | Seeds finished | IQM [95% interval] | Each seed |", "|---" * 5 + "|"]
    for env_id, curves_by_label in groups.items():
        for label, curves in curves_by_label.items():
            final_returns = np.array([curve.final_return for curve in curves if curve.final_return is not None])
            per_seed = ", ".join(f"{final_return:.5g}" for final_return in final_returns)
            summary = format_iqm(final_returns) if len(final_returns) else ""
            cells = [env_id, label, f"{len(final_returns)} of {len(curves)}", summary, per_seed]
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def write_csv(groups: CurveGroups, path: Path, x_name: str, tag: str) -> None:
    """Writes a row per logged point of each run, and one with the metric `score` for its final evaluation."""
    # A spreadsheet evaluates a cell that starts with one of these characters as a formula.
    escape_formula = lambda name: f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name
    rows: list[list[Any]] = [["environment", "method", "seed", "metric", x_name, "value"]]
    for env_id, curves_by_label in groups.items():
        for label, curves in curves_by_label.items():
            for curve in curves:
                names = [escape_formula(env_id), escape_formula(label), curve.seed]
                for x, y in zip(curve.x, curve.y, strict=True):
                    rows.append([*names, escape_formula(tag), f"{x:.15g}", f"{y:.7g}"])
                if curve.run_directory and curve.final_return is not None:
                    result = read_json(curve.run_directory / "result.json")
                    final_x = result["step" if x_name == "step" else "wall_seconds"]
                    rows.append([*names, "score", final_x, curve.final_return])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
    except OSError as error:
        sys.exit(f"error: cannot write {path}. {error}")


def main(
    runs: tuple[Path, ...],
    /,
    out: Path = Path("curves.png"),
    x: Literal["steps", "time"] = "steps",
    tag: str = "eval/episodic_return",
    csv: Path | None = None,
) -> None:
    """Draws learning curves, and prints a table of final evaluation returns.

    Args:
        runs: run directories, or directories that contain them.
        out: the image file: .png, .pdf or .svg.
        x: the x-axis: environment steps, or seconds of wall time.
        tag: the metric to plot; charts/episodic_return is the return during training.
        csv: also write the final returns and the full curves to this file, as a tidy table.
    """
    groups = group_curves(find_runs(runs), tag, x == "time")
    if not any(len(curve.x) for panel in groups.values() for curves in panel.values() for curve in curves):
        sys.exit(f"error: no run has logged {tag}; pass run directories, or another --tag")
    if csv:
        write_csv(groups, csv, "step" if x == "steps" else "seconds", tag)
    save_figure(draw_figure(groups, "environment steps" if x == "steps" else "seconds", tag), out)
    print(f"{format_table(groups)}\n\nWrote {out}" + (f" and {csv}" if csv else ""))


if __name__ == "__main__":
    run_tool(main)

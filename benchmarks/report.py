"""Generates the docs' tables and curves from the data in benchmarks/results/.

python -m benchmarks.report                                        # rewrite the docs from the data
python -m benchmarks.report --collect runs/sweep --hardware '...'  # first import a sweep of recipes

A table is inserted between `<!-- NAME ARGUMENT -->` and `<!-- end -->`, and a test checks that each is up to date.
"""

import re
from pathlib import Path

import tyro

from tools.runs import ROOT_DIRECTORY

from .curves import draw_cheetah_comparison, draw_curves
from .scores import collect_sweep
from .tables import BLOCK_RENDERERS


def render_page(page: str) -> str:
    def render_block(match: re.Match) -> str:
        content = BLOCK_RENDERERS[match[2]](match[3].strip())
        return match[1] + (f"\n{content}\n" if "\n" in content else content) + "<!-- end -->"

    return re.sub(
        rf"(<!-- ({'|'.join(BLOCK_RENDERERS)})\b(.*?)-->).*?<!-- end -->", render_block, page, flags=re.DOTALL
    )


def list_pages() -> list[Path]:
    return [ROOT_DIRECTORY / "README.md", *sorted(ROOT_DIRECTORY.glob("docs/**/*.md"))]


def main(collect: Path | None = None, hardware: str = "CPU") -> None:
    """Rewrites the docs' tables and curves.

    Args:
        collect: a finished sweep of recipes, whose returns and curves replace the stored ones.
        hardware: a short name for the hardware that ran the sweep.
    """
    if collect:
        collect_sweep(collect, hardware)
    for path in list_pages():
        path.write_text(render_page(path.read_text("utf-8")), "utf-8")
    draw_curves()
    draw_cheetah_comparison()


if __name__ == "__main__":
    tyro.cli(main)

"""Shows the differences between two scripts.

python tools/diff.py double_dqn.py      # against its parent
python tools/diff.py td3.py mine.py     # between any two
"""

import difflib
import sys
from pathlib import Path

if not __package__:  # executed as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .runs import find_script, run_tool
from .source import parse_line_ranges, parse_parent_name, strip_docstring

ANSI_COLORS = {"-": "\033[31m", "+": "\033[32m", "@": "\033[36m"}


def map_lines_to_names(source: str) -> dict[int, str]:
    return {index: name for name, line_range in parse_line_ranges(source).items() for index in line_range}


def compute_diff(old_source: str, new_source: str, context: int = 2) -> list[str]:
    """Returns the diff's lines, ignoring module docstrings. A hunk's header names its first changed definition."""
    old_source = strip_docstring(old_source)
    new_source = strip_docstring(new_source)
    old_lines = old_source.splitlines()
    new_lines = new_source.splitlines()
    old_names = map_lines_to_names(old_source)
    new_names = map_lines_to_names(new_source)
    lines = []
    for hunk in difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_grouped_opcodes(context):
        changes = [opcode for opcode in hunk if opcode[0] != "equal"]
        names = [new_names.get(index) for *_, start, stop in changes for index in range(start, stop)]
        names += [old_names.get(index) for _, start, stop, *_ in changes for index in range(start, stop)]
        lines.append(f"@@ {next(filter(None, names), 'module')} @@")
        for tag, old_start, old_stop, new_start, new_stop in hunk:
            lines += [("-" if tag != "equal" else " ") + line for line in old_lines[old_start:old_stop]]
            lines += ["+" + line for line in new_lines[new_start:new_stop] if tag != "equal"]
    return [line.rstrip() for line in lines]


def find_parent_script(script: Path) -> Path:
    """Prefers a parent in the script's directory to plainrl's."""
    if not (name := parse_parent_name(script.read_text("utf-8-sig"))):
        sys.exit(f"error: {script.name} has no parent; pass two scripts")
    return find_script(script.with_name(name) if script.with_name(name).is_file() else name)


def main(scripts: tuple[str, ...], /, context: int = 2) -> None:
    """Shows how a script differs from its parent, or from another script.

    Args:
        scripts: one script, or an old and a new one.
        context: number of unchanged lines around each change.
    """
    if len(scripts) not in (1, 2):
        sys.exit(f"error: expected 1 or 2 scripts, got {len(scripts)}")
    new_script = find_script(scripts[-1])
    old_script = find_script(scripts[0]) if len(scripts) == 2 else find_parent_script(new_script)
    print(f"--- {old_script.name}\n+++ {new_script.name}")
    for line in compute_diff(old_script.read_text("utf-8-sig"), new_script.read_text("utf-8-sig"), max(context, 0)):
        print(f"{ANSI_COLORS[line[0]]}{line}\033[0m" if sys.stdout.isatty() and line[:1] in ANSI_COLORS else line)


if __name__ == "__main__":
    run_tool(main)

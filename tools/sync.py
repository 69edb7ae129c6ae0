"""Copies edited definitions from one script to their duplicates.

python tools/sync.py td3.py Run.save    # one definition; a class name includes all its methods
python tools/sync.py td3.py             # every definition that differs from HEAD

A duplicate is a definition with the same name and source at HEAD, in a script in the same directory.
"""

import subprocess
import sys
from pathlib import Path

import tyro

if not __package__:  # executed as a file
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

from .source import parse_definitions, parse_line_ranges


def read_committed_definitions(script: Path) -> dict[str, str]:
    process = subprocess.run(["git", "show", f"HEAD:./{script.name}"], cwd=script.parent, capture_output=True)
    return parse_definitions(process.stdout.decode("utf-8-sig").replace("\r\n", "\n"))


def main(script: Path, names: tuple[str, ...] = (), /) -> None:
    """Copies edited definitions to their duplicates in the other scripts.

    Args:
        script: the script with the edited source.
        names: the definitions to copy; defaults to all that differ from HEAD.
    """
    if not script.is_file() or not (old := read_committed_definitions(script)):
        sys.exit(f"error: {script} is not a committed script; duplicates are identified by their source at HEAD")
    new = parse_definitions(script.read_text("utf-8-sig"))
    if unknown := [name for name in names if name not in new or name not in old]:
        sys.exit(f"error: {script} must define {', '.join(unknown)} now and at HEAD; copy new definitions manually")
    selected_names = [name for name in old if name in new and (not names or {name, name.split(".")[0]} & {*names})]
    edited_names = [name for name in selected_names if new[name] != old[name]]

    updated_sources = {}
    for target in sorted(script.parent.glob("*.py")):
        source = target.read_text("utf-8-sig")
        committed = read_committed_definitions(target)
        for name in edited_names:
            current = parse_definitions(source).get(name)
            if committed.get(name) != old[name] or current in (None, new[name]):
                continue
            if current != old[name]:
                sys.exit(f"error: {name} has conflicting edits in {target}; commit or revert them. No file was changed")
            lines = source.splitlines(keepends=True)
            line_range = parse_line_ranges(source)[name]
            source = "".join([*lines[: line_range.start], new[name], *lines[line_range.stop :]])
            updated_sources[target] = source
    for target, source in updated_sources.items():
        target.write_text(source, "utf-8")
    print(f"Updated {', '.join(target.name for target in updated_sources) or 'nothing'}")


if __name__ == "__main__":
    tyro.cli(main)

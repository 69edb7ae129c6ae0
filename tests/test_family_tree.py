"""The copies stay identical, and each diff holds its idea."""

import tomllib

from harness import ROOT, SCRIPTS, get_definitions

from tools.diff import compute_diff
from tools.source import parse_definitions, parse_parent_name

CHANGES = tomllib.loads((ROOT / "tests/changes.toml").read_text())
SOURCES = {name: script.SOURCE.decode() for name, script in SCRIPTS.items()}
DEFINITIONS = {name: get_definitions(script) for name, script in SCRIPTS.items()}
ORDER = [*CHANGES, *(name for name in SCRIPTS if name not in CHANGES)]


def test_definitions_differ_only_where_changes_toml_says():
    for index, script in enumerate(ORDER):
        entry = CHANGES.get(script, {})
        parent = entry.get("base") or (parse_parent_name(SOURCES[script]) or "").removesuffix(".py")
        origins = {name: other for other, names in entry.get("takes", {}).items() for name in names.split()}
        changed = set()
        for name, source in DEFINITIONS[script].items():
            origin = next((other for other in [parent, *ORDER[:index]] if name in DEFINITIONS.get(other, {})), None)
            if origin and DEFINITIONS[origin][name] != source:
                changed.add(name)
        assert changed == {*entry.get("own", "").split(), *origins}, (
            f"{script}: run tools/sync.py, or edit changes.toml"
        )
        for name, other in origins.items():
            assert DEFINITIONS[script][name] == DEFINITIONS[other][name], (script, name)


def test_top_level_statements_are_compared():
    source = "import os\nos.environ.setdefault('A', '1')\nsize: int = 1\nif __name__:\n    print(1)\n"
    before, after = parse_definitions(source), parse_definitions(source.replace("1", "2"))
    assert len(before) == 3 and all(before[name] != after[name] for name in before)


def get_changed_lines(old, new):
    return [line for line in compute_diff(SOURCES[old], SOURCES[new]) if line.startswith(("+", "-"))]


def test_d3qn_is_exactly_the_double_and_dueling_diffs():
    assert get_changed_lines("double_dqn", "d3qn") == get_changed_lines("dqn", "dueling_dqn") != []
    assert get_changed_lines("dueling_dqn", "d3qn") == get_changed_lines("dqn", "double_dqn") != []

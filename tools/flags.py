"""Parses the flags that a tool forwards to a script."""

import re
import shlex
import sys

Flags = dict[str, list[str]]  # each flag's tokens, keyed by its normalized name


def parse_assignments(tokens: tuple[str, ...]) -> list[list[str]]:
    if malformed := [token for token in tokens if "=" not in token]:
        sys.exit(f"error: expected name=value, got {malformed[0]}")
    return [token.split("=", 1) for token in tokens]


def normalize_flag_name(flag: str) -> str:
    """Maps both `--no-anneal_lr` and `anneal-lr=true` to `anneal-lr`."""
    return flag.lstrip("-").split("=")[0].replace("_", "-").removeprefix("no-")


def parse_flags(command_line: str) -> Flags:
    """The last occurrence of a repeated flag takes precedence, as on a script's command line."""
    try:
        tokens = shlex.split(command_line)
    except ValueError as error:
        sys.exit(f"error: cannot parse the flags {command_line}: {str(error).lower()}")
    flags: Flags = {}
    name = None
    for token in tokens:
        if token.startswith("--"):
            name = normalize_flag_name(token)
            flags[name] = []
        if name is None:
            sys.exit(f"error: expected a flag like --gamma, got {token}")
        flags[name].append(token)
    return flags


def parse_grid(assignments: tuple[str, ...]) -> dict[str, list[str]]:
    """Parses each `name=a,b` to `{name: [a, b]}`."""
    grid: dict[str, list[str]] = {}
    for flag, value_list in parse_assignments(assignments):
        name = flag.lstrip("-").replace("_", "-")
        if normalize_flag_name(name) in map(normalize_flag_name, grid):
            sys.exit(f"error: {name} is varied twice; list all its values in one argument")
        grid[name] = split_values(value_list)
    return grid


def split_values(value_list: str) -> list[str]:
    """Splits at the commas that are outside JSON strings, objects and arrays."""
    values = [""]
    depth = 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', value_list, re.DOTALL):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth:
        sys.exit(f"error: unbalanced brackets in {value_list}")
    return [value.strip() for value in values]


def format_flag(flag: str, value: str) -> list[str]:
    """Returns the command-line tokens that set `flag` to `value`."""
    negated_flag = flag.removeprefix("no-") if flag.startswith("no-") else f"no-{flag}"
    boolean_tokens = {"true": [f"--{flag}"], "false": [f"--{negated_flag}"]}
    return boolean_tokens.get(value.lower(), [f"--{flag}", *([value] if value.startswith("{") else value.split())])

"""Parses a script's source: its parent, its flags and its definitions."""

import ast
import re
from collections.abc import Iterator


def parse_parent_name(source: str) -> str | None:
    """Returns the file name on the docstring's `Parent:` line."""
    match = re.search(r"^Parent: (\S+\.py)", source, re.MULTILINE)
    return match[1] if match else None


def strip_docstring(source: str) -> str:
    module = ast.parse(source)
    end_line = module.body[0].end_lineno if ast.get_docstring(module) else 0
    return "".join(source.splitlines(keepends=True)[end_line:])


def parse_flag_types(source: str) -> dict[str, str]:
    """Maps the command-line name of each field of `Args` to its base type, such as `int`."""
    aliases: dict[str, ast.expr] = {}
    fields = []
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.TypeAlias(ast.Name(name), value=value):
                aliases[name] = value
            case ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                aliases[name] = value
            case ast.ClassDef(name) if "Args" in name:
                fields += [child for child in node.body if isinstance(child, ast.AnnAssign)]
    return {
        ast.unparse(field.target).replace("_", "-"): resolve_base_type(field.annotation, aliases) for field in fields
    }


def resolve_base_type(annotation: ast.expr, aliases: dict[str, ast.expr]) -> str:
    """Follows module-level aliases, and unwraps `Annotated[T, ...]`, `tuple[T, ...]` and `T | None` to `T`."""
    match annotation:
        case ast.Name(name) if name in aliases:
            other_aliases = {key: value for key, value in aliases.items() if key != name}  # prevents a cycle
            return resolve_base_type(aliases[name], other_aliases)
        case ast.Subscript(generic, ast.Tuple([inner, *_])) if ast.unparse(generic).endswith(("Annotated", "tuple")):
            return resolve_base_type(inner, aliases)
        case ast.Subscript(generic, inner) if ast.unparse(generic).endswith("DisallowNone"):
            return resolve_base_type(inner, aliases)
        case ast.BinOp(inner, ast.BitOr(), ast.Constant(None)):
            return resolve_base_type(inner, aliases)
    return ast.unparse(annotation)


def get_statement_name(node: ast.stmt) -> str | None:
    """Returns an assignment's target, a call with its first argument, or the first line of any other statement."""
    match node:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
            return None
        case ast.Assign([target, *_]) | ast.AnnAssign(target):
            return ast.unparse(target)
        case ast.Expr(ast.Call(function, [first_argument, *_])):
            return f"{ast.unparse(function)}({ast.unparse(first_argument)})".replace(" ", "_")
    return ast.unparse(node).splitlines()[0].replace(" ", "_")


def parse_line_ranges(source: str) -> dict[str, range]:
    """Maps each top-level statement, except imports and docstrings, to its line indices.

    A class is split into the lines before its first method, `Class`, and its methods, `Class.method`.
    """

    def visit_nodes(nodes: list[ast.stmt], prefix: str) -> Iterator[tuple[str, range]]:
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                methods = dict(visit_nodes(node.body, f"{node.name}.")) if isinstance(node, ast.ClassDef) else {}
                start = min(child.lineno for child in [node, *node.decorator_list]) - 1
                stop = min([node.end_lineno or 0, *(line_range.start for line_range in methods.values())])
                yield prefix + node.name, range(start, stop)
                yield from methods.items()
            elif not prefix and (name := get_statement_name(node)):
                yield name, range(node.lineno - 1, node.end_lineno or 0)

    return dict(visit_nodes(ast.parse(source).body, ""))


def parse_definitions(source: str) -> dict[str, str]:
    """Maps each name from `parse_line_ranges` to its source."""
    lines = source.splitlines(keepends=True)
    return {name: "".join(lines[span.start : span.stop]) for name, span in parse_line_ranges(source).items()}

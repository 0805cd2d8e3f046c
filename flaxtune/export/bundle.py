"""Bundling flaxtune functions, with the definitions that they use, into one standalone source file."""

import ast
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

_PACKAGE = "flaxtune"


def bundle_source(*roots: Any) -> str:
    """Return source code that defines the functions or classes `roots` without importing flaxtune.

    The bundled code must import flaxtune's definitions as `from module import name`, and their names must
    be unique, because they share one namespace.
    """
    imports: set[str] = set()
    definitions: list[str] = []
    modules_by_name: dict[str, str] = {}

    def add_name(module: str, name: str) -> None:
        lines, statements = _parse_module(module)
        statement = statements.get(name)
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").split(".")[0] == _PACKAGE:
            add_name(str(statement.module), name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            imports.add(ast.unparse(statement))
        elif statement and name in modules_by_name:
            assert modules_by_name[name] == module, f"{module} and {modules_by_name[name]} define {name}."
        elif statement:
            modules_by_name[name] = module
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    add_name(module, node.id)
            first_line = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
            definitions.append("\n".join(lines[first_line - 1 : statement.end_lineno]))

    for root in roots:
        add_name(root.__module__, root.__name__)
    return "\n\n\n".join(["\n".join(sorted(imports)), *definitions]) + "\n"


@functools.cache
def _parse_module(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    """Return the module's source lines, and the top-level statement that binds each name."""
    source = inspect.getsource(importlib.import_module(module))
    bindings = (binding for statement in ast.parse(source).body for binding in _list_bindings(statement))
    return source.split("\n"), dict(bindings)


def _list_bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each name that `statement` binds, with a statement that binds only that name."""
    match statement:
        case ast.Import(names):
            yield from ((alias.asname or alias.name.split(".")[0], ast.Import([alias])) for alias in names)
        case ast.ImportFrom(module, names):
            yield from ((alias.asname or alias.name, ast.ImportFrom(module, [alias], 0)) for alias in names)
        case (
            ast.FunctionDef(name)
            | ast.ClassDef(name)
            | ast.Assign([ast.Name(name)])
            | ast.AnnAssign(ast.Name(name))
            | ast.TypeAlias(ast.Name(name))
        ):
            yield name, statement

"""Parsers for YAML, JSON and Python configs. Each rejects a duplicate key, whose first value would be lost."""

import ast
import json
import re
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import yaml

from grounding_zoo.errors import ZooError

BASE_KEY = "_base_"


class _ConfigLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        _check_unique_keys([(key.value, key.start_mark.line + 1) for key in keys])
        return node


# PyYAML implements YAML 1.1, in which 1e-4 and 1.0e4 are strings. YAML 1.2 and Python read them as floats.
_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class ConfigSource:
    """One parsed config file.

    Args:
        text: The file's content, with templates expanded.
        path: The file's path. Its suffix selects the format.
    """

    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self._statements: list[ast.stmt] = []
        self._values: dict[str, Any] = {}
        if path.suffix == ".py":
            self._parse_python(text)
        else:
            self._values = _parse_mapping(text, path.suffix)
        self.base_names = parse_file_names(BASE_KEY, self._values.pop(BASE_KEY, []))

    def evaluate(self, base: dict[str, Any]) -> dict[str, Any]:
        """Return the file's top-level values. A Python config can read and modify ``base`` as ``_base_``."""
        namespace = {**self._values, BASE_KEY: base}
        exec(compile(ast.Module(self._statements), str(self.path), "exec"), namespace)
        return {
            key: value
            for key, value in namespace.items()
            if key != BASE_KEY and not key.startswith("__") and not isinstance(value, FunctionType | ModuleType)
        }

    def _parse_python(self, text: str) -> None:
        module = ast.parse(text, str(self.path))
        _check_python_keys(module)
        for statement in module.body:
            if _get_assigned_name(statement) == BASE_KEY:
                namespace: dict[str, Any] = {}
                exec(compile(ast.Module([statement]), str(self.path), "exec"), namespace)
                self._values[BASE_KEY] = namespace[BASE_KEY]
            else:
                self._statements.append(statement)


def parse_file_names(key: str, value: Any) -> list[str]:
    """Return the value of ``extends`` or ``_base_`` as a list."""
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ZooError(f"{key} must be a string or a list of strings, but is {value!r}.")
    return names


def _parse_mapping(text: str, suffix: str) -> dict[str, Any]:
    try:
        if suffix == ".json":
            values = json.loads(text, object_pairs_hook=_build_json_object)
        else:
            values = yaml.load(text, _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        location = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ZooError(f"invalid YAML{location}: {error.problem}.") from None
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise ZooError(f"the top level must be a mapping with string keys, but is {values!r:.60}.")
    return values


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ZooError(f"the key '{key}' is set twice in one object. Merge the two values.")
        values[key] = value
    return values


def _check_python_keys(module: ast.Module) -> None:
    for node in ast.walk(module):
        if isinstance(node, ast.Dict):
            _check_unique_keys([(key.value, key.lineno) for key in node.keys if isinstance(key, ast.Constant)])
    # Reassigning a name is valid once its value has been read, as in `train = dict(train, epochs=8)`.
    unread_lines: dict[str, int] = {}
    for statement in module.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                unread_lines.pop(node.id, None)
        name = _get_assigned_name(statement)
        if name is not None and (name == BASE_KEY or not name.startswith("_")):
            if name in unread_lines:
                raise _make_duplicate_error(name, unread_lines[name], statement.lineno)
            unread_lines[name] = statement.lineno


def _get_assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _check_unique_keys(keys_with_lines: list[tuple[Any, int]]) -> None:
    first_lines: dict[Any, int] = {}
    for key, line in keys_with_lines:
        if key in first_lines:
            raise _make_duplicate_error(key, first_lines[key], line)
        first_lines[key] = line


def _make_duplicate_error(key: object, first_line: int, second_line: int) -> ZooError:
    return ZooError(f"the key '{key}' is set twice, on lines {first_line} and {second_line}. Merge the two values.")

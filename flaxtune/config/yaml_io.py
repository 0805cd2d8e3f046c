"""Reading and writing YAML as plain data, with size limits and the number syntax of YAML 1.2."""

import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from flaxtune.errors import InputError

MAX_BYTES = 200_000
MAX_DEPTH = 20
MAX_NODES = 20_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            duplicate = next(key for key in keys if keys.count(key) > 1)
            raise yaml.MarkedYAMLError(
                problem=f"the key {duplicate!r} is given twice", problem_mark=node.start_mark
            )
        for key, _ in node.value:  # a key such as 007 or no stays a string
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1 reads 1e-3 as text, 010 as 8, 1:30 as 90 and 2024-05-01 as a date. These are YAML 1.2's numbers.
_NUMBERS = {"int": r"[-+]?[0-9][0-9_]*$", "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, regex) for tag, regex in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in _NUMBERS.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), list("-+.0123456789")
        )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _check_size(text: str | bytes, source: str) -> None:
    """Count nodes from the stream of events, before anything is built."""
    count = 0
    anchor_node_counts: dict[str | None, int] = {}  # the node count of each anchor
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
            anchor_node_counts[event.anchor] = MAX_NODES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_node_counts[anchor] = count - start_count
        count += anchor_node_counts.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH or count > MAX_NODES:
            raise InputError(
                f"{source} is too large for a config: the limits are {MAX_DEPTH} levels, "
                f"and {MAX_NODES:,} nodes with aliases expanded."
            )


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse one YAML document. `source` names it in error messages."""
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        location = f"{source}, line {mark.line + 1}" if mark else source
        raise InputError(f"{location}: {problem}. A config is plain YAML, saved as UTF-8.") from None


def read_yaml(file: str | Path) -> dict[str, Any]:
    """Read a config file, which must hold a mapping."""
    try:
        with open(file, "rb") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        run_config = Path(file, "config.yaml")
        advice = (
            f"To resume that run, give {run_config}" if os.path.isfile(run_config) else "For data, use --data"
        )
        raise InputError(f"Cannot read the config {file}: {error.strerror}. {advice}.") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{file} is too large for a config: the limit is {MAX_BYTES:,} bytes.")
    content = parse_yaml(text, str(file))
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold lines of `key: value`, such as `data: photos/`.")
    return content


def format_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

"""Reads `--config FILE.yaml`, whose keys are flags without their dashes."""

import json
from pathlib import Path

import yaml
from typer import BadParameter


def read_config(path: str) -> list[tuple[str, list[str]]]:
    """Each flag in the file with its values, which stay text: an API key of 0123 is no number."""
    try:
        with Path(path).expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
        return [] if root is None else _flags(root)
    except OSError as error:
        problem = f"{error.strerror}."
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = " ".join(str(error).split())
    raise BadParameter(f"{path}: {problem}", param_hint="--config")


def _flags(root: yaml.Node) -> list[tuple[str, list[str]]]:
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must hold lines like `port: 8000`.")
    flags: dict[str, list[str]] = {}
    for key, node in root.value:
        flag = "--" + _text(key).removeprefix("--").replace("_", "-")
        if flag in flags:
            raise ValueError(f"line {key.start_mark.line + 1} sets {flag} again.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        flags[flag] = [_text(item) for item in items if not item.tag.endswith(":null")]
    return [(flag, values) for flag, values in flags.items() if values]


def _text(node: yaml.Node) -> str:
    """A value as it would be typed on a command line: a scalar as written, all else as JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(yaml.constructor.SafeConstructor().construct_document(node))

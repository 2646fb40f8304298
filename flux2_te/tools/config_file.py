"""A config file to plain data, within limits that no real config comes near.

The parsers' time can grow far faster than a file's size, so the limits are checked first.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import webencodings

from flux2_te.errors import Flux2TEError

ENDINGS = (".toml", ".yaml", ".yml", ".json", ".jsonc")
_MAX_JSON_BYTES = 2**24
_MAX_OTHER_BYTES = 2**20
_MAX_DEPTH = 64  # of a TOML key's parts, and of YAML's nesting
_MAX_YAML_VALUES = 100_000  # with each alias counted as all that it stands for
_MAX_YAML_SCALAR = 2**14
_MAX_VARIABLE_NAME = 255
_KEY_PART = r"""\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_DEEP_KEY = re.compile(f"(?:{_KEY_PART}){{{_MAX_DEPTH}}}")
_VARIABLE = re.compile(rf"\$\{{([^}}]{{1,{_MAX_VARIABLE_NAME}}})(\}}?)")


def _with_variables(text: str) -> str:
    """Fills in each ${NAME} from the environment, as ai-toolkit does before it parses a file."""
    added = 0

    def value(found: re.Match[str]) -> str:
        nonlocal added
        if not found[2]:
            raise ValueError(f"a ${{ must be closed within {_MAX_VARIABLE_NAME} characters")
        if found[1] not in os.environ:
            raise ValueError(f"it uses the environment variable {found[1]}, which is not set")
        added += len(os.environ[found[1]])
        if added > _MAX_OTHER_BYTES:
            raise ValueError(f"its variables may add at most {_MAX_OTHER_BYTES:,} characters")
        return os.environ[found[1]]

    return _VARIABLE.sub(value, text)


def _parse_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if _DEEP_KEY.search(text):
        raise ValueError(f"a key may have at most {_MAX_DEPTH} parts")
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    document = json.loads(text)
    is_ai_toolkits = isinstance(document, dict) and "config" in document
    return json.loads(_with_variables(text)) if is_ai_toolkits else document


def _check_yaml_size(text: str) -> None:
    import yaml

    total = 0
    sizes = dict[str | None, int]()
    open_nodes = list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
            if len(event.value) > _MAX_YAML_SCALAR:
                raise ValueError(f"a value may have at most {_MAX_YAML_SCALAR:,} characters")
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            sizes[event.anchor] = _MAX_YAML_VALUES  # for an alias within what it names
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = total - before
        if len(open_nodes) > _MAX_DEPTH:
            raise ValueError(f"it may be nested at most {_MAX_DEPTH} deep")
        if total > _MAX_YAML_VALUES:
            raise ValueError(f"it may have at most {_MAX_YAML_VALUES:,} values, aliases included")


def _parse_yaml(text: str) -> Any:
    import yaml

    text = _with_variables(text)
    try:
        _check_yaml_size(text)
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    except (LookupError, AttributeError, TypeError, OverflowError) as error:  # as for `!!bool x`
        raise ValueError(f"a value does not fit its tag ({error!r})") from None


def parse_config_file(path: Path) -> Any:
    ending = path.suffix.lower()
    is_json = ending in (".json", ".jsonc")
    most = _MAX_JSON_BYTES if is_json else _MAX_OTHER_BYTES
    with path.open("rb") as file:
        raw = file.read(most + 1)
        if len(raw) > most:
            raise Flux2TEError(f"{path}: a {ending} config may have at most {most:,} bytes")
    parse = _parse_json if is_json else _parse_toml if ending == ".toml" else _parse_yaml
    try:
        return parse(webencodings.decode(raw, webencodings.UTF8, "strict")[0])
    except UnicodeError:
        raise Flux2TEError(
            f"{path} is not UTF-8, which the trainer needs; save it as that"
        ) from None
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"cannot read {path}: {str(error)[:500]}") from None

"""Reads the JSON files that come with a model."""

import json
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError, refuse_lfs_pointer


def read_json_object(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Flux2TEError(f"{path} must hold a JSON object")
    return value

"""What a file from `flux2-te quantize` keeps in its header of the files around its source."""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.version import VERSION

FORMAT_VERSION = 2
_VERSION_KEY = "flux2_te_weights_version"
_SETTINGS_KEY = "flux2_te_settings"


@dataclass(frozen=True)
class Provenance:
    image_model: str | None = None  # the pipeline that the source was part of
    pipeline: dict[str, Any] | None = None  # the keys of that one's index that name taps
    config: dict[str, Any] = field(default_factory=dict)  # those that no shape tells
    tokenizer: str | None = None  # the source's tokenizer.json
    tokenizer_settings: dict[str, Any] | None = None  # None if the source had no tokenizer

    def metadata(self) -> dict[str, str]:
        """Returns the header's entries. A tokenizer.json is a quarter of its size when packed."""
        packed = zlib.compress(json.dumps(asdict(self)).encode())
        return {
            "producer": f"flux2-te {VERSION}",
            _VERSION_KEY: str(FORMAT_VERSION),
            _SETTINGS_KEY: base64.b64encode(packed).decode(),
        }


def is_ours(metadata: Mapping[str, str]) -> bool:
    return str(metadata.get("producer")).startswith("flux2-te ")


def read_provenance(metadata: Mapping[str, str], name: str) -> Provenance:
    """Reads a header of ours. Version 1 has no version number, and names only the image model."""
    version = metadata.get(_VERSION_KEY)
    if version is None:
        return Provenance(image_model=metadata.get("image_model"))
    if version != str(FORMAT_VERSION):
        raise Flux2TEError(f"{name} has format version {version}, so it needs a later flux2-te")
    try:
        return Provenance(**json.loads(zlib.decompress(base64.b64decode(metadata[_SETTINGS_KEY]))))
    except (KeyError, ValueError, TypeError, zlib.error) as error:
        raise Flux2TEError(f"{name}: the settings in its header are damaged ({error})") from None

"""Files that hold no text to encode, named with what to do about them."""

import re

from flux2_te.errors import Flux2TEError

IMAGES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
IMAGES |= {".avif", ".jxl", ".heic"}
_HEAD_BYTES = 8192

CONFIG = "a config. If it is a trainer's, pass it with --trainer-config"
_WORKBOOK = "a workbook. Save its sheet as CSV (UTF-8)"
_DOCUMENT = "a document. Save it as plain text, with one prompt a line"
_IMAGE = "an image. Pass the folder that holds it and its caption file"
_ARCHIVE = "an archive. Unpack it; only .tar shards and text under .gz are read as they are"
_ARRAYS = "a file of tensors. Weights go to --model, and --file takes captions"
_DATABASE = "a database. Export its captions as CSV, JSON Lines or Parquet"
_BY_ENDING = {
    ending: kind
    for kind, endings in {
        CONFIG: ".toml .yaml .yml .ini .cfg .conf .jsonc .json5 .env",
        _WORKBOOK: ".xlsx .xlsm .xlsb .xls .ods .numbers",
        _DOCUMENT: ".docx .doc .odt .pages .pdf .rtf .html .htm .xml",
        _IMAGE: " ".join(IMAGES) + " .svg",
        _ARCHIVE: ".zip .7z .rar .tgz .bz2 .xz .zst",
        _ARRAYS: ".safetensors .gguf .npy .npz .pt .pth .ckpt .pkl",
        _DATABASE: ".db .sqlite .arrow .feather",
    }.items()
    for ending in endings.split()
}
_DOCUMENT_STARTS = (b"%PDF-", b"{\\rtf")  # these begin as text
_BY_START = {
    b"PK\3\4": "a workbook or a ZIP archive. Save its sheet as CSV (UTF-8), or unpack it",
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"\x89PNG": _IMAGE,
    b"\xff\xd8\xff": _IMAGE,
    b"\x1f\x8b": "compressed with gzip. End its name in .gz, as in captions.csv.gz",
    b"PAR1": "Parquet. Pass it uncompressed, under a name that ends in .parquet",
    b"SQLite": _DATABASE,
    b"": "binary, not text. Captions are read from text, CSV, TSV, JSON, Parquet and tar files",
}
_CONFIG_KEYS = {"dataset_type", "instance_data_dir", "data_backend_config", "model_family"}
_CONFIG_KEYS |= {"model_type", "_class_name"}
_CONTROL = re.compile("[\0-\x08\x0e-\x19]")


def holds_no_captions(ending: str) -> bool:
    return ending in _BY_ENDING


def refuse_by_ending(name: str, ending: str) -> None:
    if ending in _BY_ENDING:
        raise Flux2TEError(f"{name} is {_BY_ENDING[ending]}")


def refuse_config(name: str, document: object) -> None:
    """Refuses parsed JSON that has the keys of a trainer's or a model's config."""
    first = document[0] if isinstance(document, list) and document else document
    keys = {key.removeprefix("--") for key in first} if isinstance(first, dict) else set()
    if keys & _CONFIG_KEYS or {"job", "config"} <= keys:
        raise Flux2TEError(f"{name} is {CONFIG}")


def _is_binary(head: bytes, encoding: str) -> bool:
    """Whether a file's start is binary. Text in another encoding is not, and gets other advice."""

    def fails_as(name: str) -> bool:
        text = head.decode(name, "replace")[:-1]  # the last character may be cut
        return "\ufffd" in text or "\0" in text

    if not (_CONTROL.search(head.decode("latin-1")) and fails_as(encoding)):
        return False
    return all(
        fails_as(wide) or _CONTROL.search(head.decode(wide, "replace"))
        for wide in ("utf-16-le", "utf-16-be")
    )


def refuse_by_start(name: str, head: bytes, encoding: str) -> None:
    if head.startswith(_DOCUMENT_STARTS):
        raise Flux2TEError(f"{name} is {_DOCUMENT}")
    if _is_binary(head[:_HEAD_BYTES], encoding):
        kind = next(kind for start, kind in _BY_START.items() if head.startswith(start))
        raise Flux2TEError(f"{name} is {kind}")

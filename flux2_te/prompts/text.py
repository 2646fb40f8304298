"""A text file: a prompt a line, stripped, with blank lines skipped."""

import re
from pathlib import Path

import webencodings

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.prompt import Prompt

_LINE_END = re.compile(r"\r\n|\r|\n")  # str.splitlines would also cut at U+2028 and others


def read_prompts(path: Path) -> list[Prompt]:
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except OSError as error:
        raise Flux2TEError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(error.encoding)))
        raise Flux2TEError(f"{path}, line {line}: this is not {error.encoding} text") from None
    lines = enumerate(map(str.strip, _LINE_END.split(text)), 1)
    prompts = [Prompt(line, f"{path}, line {number}") for number, line in lines if line]
    if not prompts:
        raise Flux2TEError(f"{path} holds no prompts")
    return prompts

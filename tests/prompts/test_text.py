import pytest

from flux2_te import Flux2TEError
from flux2_te.prompts.text import read_prompts

PROMPTS = ['"a" café', "one\u2028line", "狐"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\t\n"])
def test_files_as_people_save_them(tmp_path, encoding, end):
    (tmp_path / "p").write_bytes((end.join(PROMPTS) + end).encode(encoding))
    assert [prompt.text for prompt in read_prompts(tmp_path / "p")] == PROMPTS


@pytest.mark.parametrize(
    ("raw", "message"), [(b"a\r\n\x93b", "p, line 2"), (b"\n \n", "no prompts")]
)
def test_bad_files(tmp_path, raw, message):
    (tmp_path / "p").write_bytes(raw)
    with pytest.raises(Flux2TEError, match=message):
        read_prompts(tmp_path / "p")

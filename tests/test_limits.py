"""Small inputs that unpack to a great deal, each in a process with 3 GB and 15 s of CPU."""

import gzip
import random
import sys
import tarfile
from pathlib import Path

import pytest

from tests import references as ref

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's resource limits")

LIMITED = """
import resource, flux2_te.cli
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
flux2_te.cli.run()
"""


def refusal(flag, name):
    command = ("-c", LIMITED, "encode", flag, name, "--model", "tiny", "-o", "out/")
    run = ref.run_python(*command, OPENBLAS_NUM_THREADS="1")
    assert run.returncode == 1 and "Traceback" not in run.stderr, run.stderr[-2000:]
    assert name in run.stderr and "--max-length" not in run.stderr, run.stderr[-2000:]
    return run.stderr


def varied_lines():
    """They unpack to less than 200 times their size."""
    rng = random.Random(0)
    return b"".join(b"a\n" * rng.randrange(200) + b"b\n" for _ in range(150_000))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt.gz", lambda: b"a\n" * 150_000_000),
        ("p.txt.gz", lambda: b"\n" * 100_000_000),
        ("p.txt.gz", varied_lines),
        ("p.txt.gz", lambda: b"".join(b"%d" % n + b" a" * 400_000 + b"\n" for n in range(75))),
        ("p.json.gz", lambda: b"[" + b'"a",' * 10_000_000 + b'"a"]'),
    ],
    ids=["short", "blank", "varied", "long", "json"],
)
def test_gzip(folder, name, text):
    Path(name).write_bytes(gzip.compress(text(), 6))
    assert "the limit" in refusal("--file", name)


@pytest.mark.parametrize(
    ("size", "rows"), [(400_000_000, 1), (50_000_000, 2000), (1_000_000, 100_000), (1, 30_000_000)]
)
def test_parquet(folder, size, rows):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    places = pyarrow.repeat(pyarrow.scalar(0, pyarrow.int32()), rows)
    table = pyarrow.table({"text": pyarrow.DictionaryArray.from_arrays(places, ["a" * size])})
    parquet.write_table(
        table,
        "p.parquet",
        compression="zstd",
        store_schema=False,
        write_statistics=False,
        dictionary_pagesize_limit=2**30,
    )
    assert Path("p.parquet").stat().st_size < 300_000
    assert "the limit" in refusal("--file", "p.parquet")


@pytest.mark.parametrize("size", [2**20, 2**32])
def test_a_tar_with_a_huge_header(folder, size):
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, size
    Path("s.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + b"1" * 2**20)
    assert "at most 32,768 bytes" in refusal("--file", "s.tar")


def aliases():
    dataset = "d: &d {folder_path: ., default_caption: a}\n"
    process = f"p: &p {{model: {{arch: flux2}}, datasets: [{', '.join(['*d'] * 600)}]}}\n"
    return dataset + process + f"config: {{name: x, process: [{', '.join(['*p'] * 600)}]}}"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", ".".join("a" * 40_000) + " = 1", "at most 64 parts"),
        ("c.toml", "[" + " . ".join(['"a"'] * 40_000) + "]", "at most 64 parts"),
        ("c.yaml", aliases(), "at most 100,000 values"),
        ("c.yaml", "a: " + "${" * 400_000, "within 255 characters"),
        ("c.yaml", "a: " + "1:" * 400_000 + "1", "at most 16,384 characters"),
        ("c.yaml", "a: !!bool x", "does not fit its tag"),
        ("c.yaml", "a: !!timestamp x", "does not fit its tag"),
    ],
    ids=range(7),
)
def test_configs(folder, name, text, message):
    Path("a.png").touch()
    Path(name).write_text(text)
    assert message in refusal("--trainer-config", name)

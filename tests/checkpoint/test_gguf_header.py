"""Our reader of GGUF headers against the `gguf` package's."""

import random

import numpy as np
import pytest

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.gguf_header import read_header

gguf = pytest.importorskip("gguf")


def write(path, rng):
    writer = gguf.GGUFWriter(path, "qwen3")
    if rng.random() < 0.5:
        writer.add_custom_alignment(rng.choice([8, 256]))
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "bool"):
        getattr(writer, f"add_{name}")(name, -rng.randint(0, 99) if name[0] == "i" else 1)
    writer.add_float32("float32", rng.random())
    writer.add_float64("float64", rng.random())
    writer.add_array("numbers", [rng.randint(-9, 9) for _ in range(rng.randint(1, 9))])
    writer.add_array(
        "texts", ["".join(rng.choices("a 狐\0", k=n)) for n in range(rng.randint(1, 9))]
    )
    for number in range(rng.randint(1, 4)):
        shape = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))] + [32 * rng.randint(1, 3)]
        kind = gguf.GGMLQuantizationType[rng.choice(["F32", "F16", "Q8_0", "Q4_1"])]
        values = np.random.default_rng(number).random(shape, np.float32)
        writer.add_tensor(f"t{number}", gguf.quantize(values, kind), raw_dtype=kind)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()
    return path


def test_it_reads_what_the_package_reads(tmp_path):
    for seed in range(30):
        path = write(tmp_path / f"{seed}.gguf", random.Random(seed))
        (fields, entries), theirs = read_header(path), gguf.GGUFReader(path)
        assert fields == {k: v.contents() for k, v in theirs.fields.items() if k[:5] != "GGUF."}
        assert {name: (*entry[:2], entry.raw.raw()) for name, entry in entries.items()} == {
            t.name: (t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
        }


def test_damage_is_a_clear_error_or_harmless(tmp_path):
    rng, path = random.Random(0), tmp_path / "m.gguf"
    whole = write(path, rng).read_bytes()
    last = max(entry.raw.start + entry.raw.size for entry in read_header(path)[1].values())
    for end in range(0, last, 7):
        path.write_bytes(whole[:end])
        with pytest.raises(Flux2TEError, match="cut short"):
            read_header(path)
    for _ in range(600):
        at = rng.randrange(600)
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            entries = read_header(path)[1].values()
        except Flux2TEError:
            continue
        assert all(entry.raw.start + entry.raw.size <= len(whole) for entry in entries)

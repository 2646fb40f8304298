"""Our header reader against the safetensors library, on seeded files."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError
from flux2_te.checkpoint.containers.safetensors_header import read_shard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write_shard(path, seed):
    rng, tensors = random.Random(seed), {}
    torch.manual_seed(seed)
    for number in range(rng.randint(1, 6)):
        shape = [rng.randint(1, 70) for _ in range(rng.randint(1, 2))]
        dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
        tensors[f"té{number}"] = torch.randn(shape).to(dtype)
    save_file(tensors, path, {"note": "x" * rng.randint(0, 20)})
    return tensors


@pytest.mark.parametrize("seed", range(10))
def test_tensors_read_as_written(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("flux2_te.checkpoint.tensors.CHUNK_BYTES", 1000)
    written = write_shard(tmp_path / "s", seed)
    found = read_shard(tmp_path / "s")
    assert found.keys() == written.keys()
    for name, tensor in written.items():
        torch.testing.assert_close(found[name].read(), tensor, rtol=0, atol=0)
        wide = torch.empty(tensor.shape, device=DEVICE)
        found[name].read_into(wide)
        assert torch.equal(wide.cpu(), tensor.float())


def test_data_at_an_odd_offset(tmp_path):
    written, path = write_shard(tmp_path / "s", 0), tmp_path / "s"
    raw = path.read_bytes()
    size = int.from_bytes(raw[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + raw[8 : 8 + size] + b" " + raw[8 + size :])
    assert all(torch.equal(t.read(), written[name]) for name, t in read_shard(path).items())


def test_every_cut_is_refused(tmp_path):
    write_shard(tmp_path / "s", 1)
    raw = (tmp_path / "s").read_bytes()
    for size in [0, 1, 8, 9, 30, len(raw) - 1, *random.Random(0).sample(range(len(raw)), 50)]:
        (tmp_path / "cut").write_bytes(raw[:size])
        with pytest.raises(Flux2TEError, match="cut is cut short"):
            read_shard(tmp_path / "cut")


def test_a_damaged_header_is_refused_or_read_as_the_library_reads_it(tmp_path):
    rng, path, refusals = random.Random(0), tmp_path / "s", 0
    write_shard(path, 5)
    raw = path.read_bytes()
    for _ in range(400):
        damaged = bytearray(raw)
        damaged[rng.randrange(8 + int.from_bytes(raw[:8], "little"))] = rng.choice(
            b'019-"[]{},.x\xff'
        )
        path.unlink()
        path.write_bytes(damaged)
        try:
            found = read_shard(path)
            for name, tensor in found.items():
                tensor.check(name, tensor.shape)
        except Flux2TEError:
            refusals += 1
        else:
            assert all(torch.equal(found[name].read(), t) for name, t in load_file(path).items())
    assert refusals > 200

from dataclasses import asdict
from inspect import signature

import pytest

from flux2_te import Encoder, Flux2TEError
from flux2_te.config.options import Options

GIVEN = Options("m", "t", "dev", (3, 1), 77, 5, "cuda:1", "torch", "fp8", "fp16", 2**30, "right")


@pytest.fixture
def received(monkeypatch):
    def stop(options, *_, **__):
        got.append(options)
        raise SystemExit(0)

    got = []
    for place in ("encoder", "jobs.stacked"):
        monkeypatch.setattr(f"flux2_te.{place}.resolve", stop)
    return got


def test_every_option_is_a_keyword_of_load_and_arrives(received):
    parameters = signature(Encoder.load).parameters
    assert {name: each.default for name, each in parameters.items()} == asdict(Options())
    with pytest.raises(SystemExit):
        Encoder.load(**asdict(GIVEN))
    assert received == [GIVEN]


def test_every_option_is_a_flag_and_arrives(received, cli):
    typed = asdict(GIVEN) | {"layers": "3,1", "max_memory": "1GiB"}
    cli("encode", "a", *(f"--{name.replace('_', '-')}={value}" for name, value in typed.items()))
    assert received == [GIVEN]


@pytest.mark.parametrize("size", ["0.75", "4", 4, 0.75, "0.0001kB"])
def test_a_size_with_no_unit_is_not_taken_for_a_few_bytes(size):
    with pytest.raises(Flux2TEError, match="with its unit"):
        Options.parse(max_memory=size)


def test_sizes():
    sizes = ["0.75GiB", "1.5GB", 6 * 2**30]
    assert [Options.parse(max_memory=s).max_memory for s in sizes] == [
        3 * 2**28,
        15 * 10**8,
        sizes[2],
    ]

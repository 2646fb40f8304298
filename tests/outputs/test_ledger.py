"""Dataset folders and tools' caches tell untouched, copied and changed files apart by one rule."""

import json
import os
from pathlib import Path

import pytest

from flux2_te.outputs.checksums import checksum
from flux2_te.outputs.ledger import Ledger, State, write_noted
from flux2_te.outputs.ledger_formats import Note
from flux2_te.outputs.tool_caches import survey

both_kinds = pytest.mark.parametrize("tool", [None, "musubi"])


def write(root, tool, **contents):
    Ledger(root, tool).save([])
    for name, data in contents.items():
        write_noted(root, tool, name, [data], "key")


def examine(ledger, **how):
    files = [(name, (ledger.root / name).stat()) for name in ledger.notes]
    return {file.name: file for file in ledger.examine(files, **how)}


def states(ledger, **how):
    return {name: file.state for name, file in examine(ledger, **how).items()}


def rewrite(path, data, modified):
    path.write_bytes(data)
    os.utime(path, ns=(modified, modified))


@both_kinds
def test_only_a_file_with_a_new_time_and_its_old_size_is_read(tmp_path, monkeypatch, tool):
    write(tmp_path, tool, untouched=b"fox", copied=b"fox", flipped=b"fox", cut=b"fox")
    rewrite(tmp_path / "copied", b"fox", 10**18)
    rewrite(tmp_path / "flipped", b"box", 10**18)
    rewrite(tmp_path / "cut", b"fo", (tmp_path / "cut").stat().st_mtime_ns)
    read = []

    def checksum_of(path):
        read.append(path.name)
        return checksum([path.read_bytes()])

    monkeypatch.setattr("flux2_te.outputs.ledger.checksum_of", checksum_of)
    assert states(Ledger(tmp_path, tool)) == {
        "untouched": State.UNTOUCHED,
        "copied": State.COPIED,
        "flipped": State.CHANGED,
        "cut": State.CHANGED,
    }
    assert sorted(read) == ["copied", "flipped"]


@both_kinds
def test_damage_that_keeps_the_time_is_found_where_times_are_not_trusted(tmp_path, tool):
    write(tmp_path, tool, a=b"fox")
    rewrite(tmp_path / "a", b"box", (tmp_path / "a").stat().st_mtime_ns)
    assert states(Ledger(tmp_path, tool)) == {"a": State.UNTOUCHED}
    assert states(Ledger(tmp_path, tool), trust_times=False) == {"a": State.CHANGED}


def test_every_one_of_many_files_is_read(tmp_path):
    names = [f"file{number}" for number in range(100)]
    write(tmp_path, None, **dict.fromkeys(names, b"fox"))
    assert states(Ledger(tmp_path), trust_times=False) == dict.fromkeys(names, State.COPIED)


@both_kinds
def test_a_note_whose_file_never_got_its_name_hides_no_earlier_one(tmp_path, tool):
    write(tmp_path, tool, a=b"fox")
    ledger = Ledger(tmp_path, tool)
    (first,) = ledger.notes["a"]
    ledger.save([first, first._replace(checksum=checksum([b"owl"]), modified=0)])
    ledger = Ledger(tmp_path, tool)
    assert states(ledger) == {"a": State.UNTOUCHED}
    os.utime(tmp_path / "a", (1e9, 1e9))
    assert examine(ledger)["a"].note == first


@both_kinds
def test_a_file_is_synced_before_its_time_is_noted(tmp_path, monkeypatch, tool):
    """A network disk sets the time when the data reaches the server."""
    Ledger(tmp_path, tool).save([])

    def fsync(_):
        (partial,) = tmp_path.glob("*.partial")
        os.utime(partial, (1e9, 1e9))

    monkeypatch.setattr(os, "fsync", fsync)
    write_noted(tmp_path, tool, "a", [b"fox"])
    assert states(Ledger(tmp_path, tool)) == {"a": State.UNTOUCHED}


@pytest.mark.parametrize(
    ("tool", "file", "lines"),
    [
        (None, ".flux2-te-sums.jsonl", [{"format_version": 2}, ["a", "sum", 3, 7]]),
        (
            "musubi",
            ".flux2-te-musubi.jsonl",
            [{"format_version": 3, "weights": {}}, ["a", "key", 3, 7, "sum", ["./in"]]],
        ),
    ],
)
def test_each_kind_keeps_its_released_rows(tmp_path, tool, file, lines):
    inputs = frozenset([str(tmp_path.resolve() / "in")])
    Ledger(tmp_path, tool).save([Note("a", "sum", 3, 7, "key", inputs)])
    assert list(map(json.loads, (tmp_path / file).read_text().split("\n"))) == lines


def test_a_note_of_a_file_outside_the_cache_is_ignored(tmp_path):
    root = tmp_path / "cache"
    root.mkdir()
    outside = {"../a": b"fox", str(Path(tmp_path, "b")): b"owl"}
    write(root, "musubi", **outside)
    assert survey(Ledger(root, "musubi")) == ({}, {})

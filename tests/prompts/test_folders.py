"""Folders of caption files, of Hugging Face's metadata, and of shards."""

import io
import json
import logging
import tarfile

import pytest

from flux2_te import Flux2TEError, Flux2TEWarning

BOTH = {"a.png": "", "a.txt": "tags", "a.caption": " a fox\n", "a.npz": ""}


def parquet(**columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(raw := content.encode())
            shard.addfile(member, io.BytesIO(raw))
    return file.getvalue()


SHARD = tar({"./d/1.jpg": "no image", "./d/1.txt": "a\n", "./d/1.json": '{"caption": "j"}'})


def test_another_ending_is_read_when_asked_for_and_otherwise_named(read, caplog):
    caplog.set_level(logging.INFO)
    assert read("in", BOTH) == [("a.txt", "tags")]
    assert "would read those in .caption (1))" in caplog.text
    for ending in ("caption", ".CAPTION"):
        assert read("in", BOTH, caption_ext=ending) == [("a.caption", "a fox")]
    with pytest.raises(Flux2TEError, match=r"ends in \.cap\. .*\.caption \(1\)"):
        read("in", BOTH, caption_ext="cap")


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        (
            {
                "README.txt": "about",
                "test/metadata.csv": "file_name,text\na.png,a",
                "train/metadata.jsonl": '{"file_name": "a.png", "text": "b"}',
                "val/metadata.parquet": parquet(file_name=["a.png"], text=["c"]),
            },
            {},
            [("test/a.png", "a"), ("train/a.png", "b"), ("val/a.png", "c")],
        ),
        (
            {
                "LICENSE.txt": "x",
                "d/0.parquet": parquet(text=["a"]),
                "d/1.parquet": parquet(text=["b"]),
            },
            {},
            [("0", "a"), ("1", "b")],
        ),
        (
            {"0.tar": SHARD, "1.tar": tar({"2.TXT": "b", "._2.txt": "\0"})},
            {},
            [("d/1", "a"), ("2", "b")],
        ),
        ({"0.tar": SHARD, "1.tar": SHARD}, {"id_column": ""}, [("0", "a"), ("1", "a")]),
        ({"0.tar": SHARD, "0_stats.json": "{}"}, {"caption_ext": "json"}, [("d/1", "j")]),
        (
            {"a.png": "", "a.json": '{"alt": "a"}'},
            {"caption_ext": "json", "column": "alt"},
            [("a.json", "a")],
        ),
    ],
    ids=range(6),
)
def test_what_a_folder_holds(read, files, options, expected):
    assert read("in", files, **options) == expected


@pytest.mark.parametrize(
    ("files", "kinds"),
    [
        ({**BOTH, "metadata.csv": "text\nm"}, {"captions": "tags", "metadata": "m"}),
        (
            {"i/a.png": "", "c/a.png.txt": "c", "metadata.csv": "text\nm"},
            {"captions": "c", "metadata": "m"},
        ),
        ({"p.txt": "p", "old.tar": SHARD}, {"captions": "p", "tar": "a"}),
        ({"0.tar": SHARD, "new.parquet": parquet(text=["q"])}, {"tar": "a", "parquet": "q"}),
    ],
    ids=range(4),
)
def test_of_two_kinds_a_flag_must_choose(read, files, kinds):
    with pytest.raises(Flux2TEError, match=" or ".join(f"--input-format {k}" for k in kinds)):
        read("in", files)
    for kind, expected in kinds.items():
        assert [text for _, text in read("in", files, input_format=kind)] == [expected]


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({**BOTH, "metadata.csv": "text\nm"}, {"column": "text"}, "m"),
        ({**BOTH, "metadata.csv": "text\nm"}, {"caption_ext": "txt"}, "tags"),
        ({"a.png": "", "classes.txt": "c", "metadata.csv": "text\nm"}, {}, "m"),
        ({"0.tar": SHARD, "0.parquet": parquet(text=["q"])}, {}, "a"),
        ({"notes.txt": "n", "d/a.png": "", "d/a.txt": "a"}, {}, "a"),
        ({"README.txt": "n", "notice board.txt": "a"}, {}, "a"),
        ({"license.png": "", "license.txt": "a"}, {}, "a"),
        ({"logs/run.txt": "n", "d/a.png": "", "d/a.txt": "a"}, {}, "a"),
        ({"a.png": "", "B.jfif": "", "b.txt": "a"}, {}, "a"),
    ],
    ids=range(9),
)
def test_what_is_no_second_kind_and_no_caption(read, files, options, expected):
    assert [text for _, text in read("in", files, **options)] == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHARD[:1024], "cut short"),
        (SHARD[:2048] + b"\1" * 512 + SHARD[2560:], "cut short or damaged"),
        (SHARD[:1537], "cannot be read as a tar"),
        (tar({"1.jpg": "", "1.cls": "3"}), r"ends in \.txt.*\.cls \(1\)"),
        (tar({"1.txt": "a" * (2**22 + 1)}), "at most 1,048,576 bytes"),
    ],
    ids=range(5),
)
def test_bad_shards(read, content, message):
    with pytest.raises(Flux2TEError, match=message):
        read("s.tar", content)


def test_a_shards_image_with_no_caption_is_named(read):
    with pytest.warns(Flux2TEWarning, match="s.tar, 2: an image has no caption"):
        read("s.tar", tar({"1.txt": "a", "1.png": "", "2.png": "", "2.json": json.dumps({})}))


def test_a_link_to_a_missing_folder_is_an_error(read, folder, symlinks):
    read("in", BOTH)
    (folder / "in/more").symlink_to(folder / "unplugged")
    with pytest.raises(Flux2TEError, match="more: it is a link that leads nowhere"):
        read("in", BOTH)

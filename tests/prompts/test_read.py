import csv
import io
import json
import random
import sys

import pytest

from flux2_te import Flux2TEError, Flux2TEWarning
from flux2_te.prompts.read import read_prompts

TEXTS = ['"a" café, red; blue', "one\u2028line", "狐"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\t\n"])
def test_text_as_people_save_it(read, encoding, end):
    assert read("p.txt", (end.join(TEXTS) + end).encode(encoding)) == list(
        zip("012", TEXTS, strict=True)
    )


def test_characters_and_line_ends_across_chunks(read):
    lines = [f"{'狐' * (n % 7)}{n}" for n in range(40_000)]
    assert [text for _, text in read("p", "\r\n".join(lines))] == lines


def test_stdin(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffé \r\n\nb".encode())))
    assert [prompt.text for prompt in read_prompts("-")] == ["é", "b"]


def test_other_bytes_are_named_by_line_and_read_with_an_encoding(read):
    raw = b"fine\r\n\x93quoted\x94\r\nfine\r\ncaf\xe9"
    with pytest.raises(Flux2TEError, match=r"(?s)p.txt, line 2.*--encoding.*p.txt, line 4"):
        read("p.txt", raw)
    assert read("p.txt", raw, encoding="cp1252")[1] == ("1", "“quoted”")
    with pytest.raises(Flux2TEError, match="line 1: this is not utf-8"):
        read("p.txt", "no BOM".encode("utf-16-le"))
    assert read("p.txt", "no BOM".encode("utf-16-le"), encoding="utf-16") == [("0", "no BOM")]
    with pytest.raises(Flux2TEError, match=r"cannot read p\.txt"):
        read("p.txt", "no BOM".encode("utf-32-le"), encoding="utf-32")


@pytest.mark.parametrize("seed", range(40))
def test_what_the_csv_module_writes_reads_back(read, seed):
    rng = random.Random(seed)
    rows = [
        (f"id {n}", "x" + "".join(rng.choices('a ,;\t"\né狐', k=rng.randint(0, 9))))
        for n in range(9)
    ]
    order, delimiter, end = rng.sample(range(3), 3), rng.choice(",;\t"), rng.choice(["\n", "\r\n"])
    header = (rng.choice(["ID", "file_name"]), rng.choice(["Prompt", "CAPTION", "text"]), "notes")
    file = io.StringIO(newline="")
    file.write(rng.choice(["", f"My captions, 2026{end}{end}", f"sep={delimiter}{end}"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting)
    for row in [header, *((id, text.replace("\n", end), "") for id, text in rows)]:
        writer.writerows([[row[i] for i in order], *[["", "", ""], []][: rng.randint(0, 2)]])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    assert read(rng.choice(["p.csv", "P.CSV"]), file.getvalue().encode(encoding)) == rows


def test_parti_prompts_read_exactly(data):
    path = data / "prompts/PartiPrompts.tsv"
    lines = path.read_text("utf-8").rstrip("\n").split("\n")
    texts = [prompt.text for prompt in read_prompts(str(path))]
    assert texts == [line.split("\t")[0] for line in lines[1:]] and len(texts) == 1632
    assert texts[1560].startswith('"G I G G L E" painted')


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("p.csv", 'prompt\na, b; c\n"d, ""e"""\n', {}, [("0", "a, b; c"), ("1", 'd, "e"')]),
        ("p.csv", "Caption,,\nid,caption,n\n1,a,3", {}, [("1", "a")]),
        ("p.csv", "Prompt\nid,prompt\n1,a", {}, [("1", "a")]),
        ("p.csv", "prompt\nlogo, text\na fox", {}, [("0", "logo, text"), ("1", "a fox")]),
        ("p.csv", 'id, text\n7, "a, b"\n', {}, [("7", "a, b")]),
        ("p.csv", "id,text,alt\n7,a,b\n", {"column": "ALT", "id_column": "text"}, [("a", "b")]),
        ("p.csv", "id,text\n7,a\n7,b\n", {"id_column": ""}, [("0", "a"), ("1", "b")]),
        ("p.tsv", 'id\ttext\n007\t"a\nb\t"b" \n', {}, [("007", '"a'), ("b", '"b" ')]),
        ("p.tsv", '"id"\t"text"\n"a"\t"""b"""\n', {}, [("a", '"b"')]),
        ("p.jsonl", '{"id": 7, "Text": " a\u2028"}\n\n', {}, [("7", " a\u2028")]),
        ("p.jsonl", '"a"\n""\n', {}, [("0", "a"), ("1", "")]),
        ("p.jsonl", json.dumps({"text": "[" * 500}), {}, [("0", "[" * 500)]),
        ("p.json", '["a", "b"]', {}, [("0", "a"), ("1", "b")]),
        ("p.json", '{"v": 1, "data": [{"file_name": "x", "caption": "a"}]}', {}, [("x", "a")]),
        (
            "p.json",
            '{"x": "a", "y": {"caption": "b"}}',
            {"input_format": "json-ids"},
            [("x", "a"), ("y", "b")],
        ),
        ("p.json", '{"id": "x", "prompt": "a", "tags": ["t"]}', {}, [("x", "a")]),
    ],
)
def test_tables(read, name, content, options, expected):
    assert read(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id,text\na,\nb,", "line 2 and 1 more: this is empty"),
    ],
)
def test_doubtful_tables_draw_a_warning(read, name, content, message):
    with pytest.warns(Flux2TEWarning, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "Title\nname;alt\na;b", "no column is the prompt.*'name', 'alt'.*--column"),
        ("p.csv", "prompt,caption\na,b", "several columns.*'prompt', 'caption'"),
        ("p.csv", "id,text\na,b, c\nd", "(?s)line 2: 3 cells.*line 3: 1 cells"),
        ("p.csv", 'id,text\na,"open\nb,c', "line 2: a quoted cell"),
        ("p.csv", "id,text\na,b\na,c", "line 3: the id 'a' is also at p.csv, line 2"),
        ("p.csv", "id,text\n", "no prompts"),
        ("p.tsv", 'text\tn\n"two\nlines"\t1', "line 2: a cell is in quotes"),
        (
            "p.jsonl",
            '{"text": null}\n{"text": 3}\n{"x": 1}\n{',
            "(?s)4 problems.*null.*int.*'text'.*JSON",
        ),
        ("p.jsonl", '{"id": null, "text": "a"}', "an id must be"),
        ("p.jsonl", '{"text": "\\ud800"}', "line 1 .* not valid Unicode"),
        ("p.json", '{"x": "a", "x": "b"}', "'x' stands twice"),
        ("p.json", '{"text": "a"}\n{"text": "b"}', "--input-format jsonl"),
        ("p.json", '{"a.png": "a", "tags": ["x"]}', "several ways.*json-ids"),
        ("p.json", '{"cat": "a", "text": "b"}', "--column text reads only that.*json-ids"),
        ("p.json", '"a"', "list or object"),
        ("p.parquet", "PAR1 but no more", "as Parquet"),
        ("p.txt", "\n \n", "no prompts"),
        pytest.param("p.json", "[" * 10**6, "nested too deeply", id="deep"),
        pytest.param("p.txt", "a" * (2**20 + 1), "at most 1,048,576 bytes", id="long prompt"),
        pytest.param("p.csv", "a" * (2**24 + 1), "line 1: over 16,777,216", id="long line"),
        pytest.param("p.jsonl", "null\n" * 99, "and 49 more", id="many"),
    ],
)
def test_bad_input(read, name, content, message):
    with pytest.raises(Flux2TEError, match=message):
        read(name, content)


def test_parquet(folder):
    import pyarrow
    import pyarrow.parquet

    def read(**columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), "p.parquet")
        return [(prompt.id, prompt.text) for prompt in read_prompts("p.parquet")]

    assert read(image=[b"x"] * 3, Caption=TEXTS, id=[5, 6, 7]) == list(
        zip("567", TEXTS, strict=True)
    )
    with pytest.raises(Flux2TEError, match="row 2: the prompt is null"):
        read(text=["a", None])


def test_sidecars(folder, symlinks):
    files = {
        "a.png": b"",
        "a.txt": "\ufeff two\r\nlines \r\n".encode(),
        "bare.JPG": b"",
        "sub/b.webp": b"",
        "sub/b.TXT": b"",
        "sub/c.jpg": b"",
        "sub/c.txt": "é".encode("utf-16"),
        "._a.txt": b"\0\5",
        ".cache/d.txt": b"hidden",
    }
    for name, raw in files.items():
        (folder / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / "in" / name).write_bytes(raw)
    (folder / "in/sub/loop").symlink_to(folder / "in")
    with pytest.warns(Flux2TEWarning, match=r"no caption \(1\): in.bare.JPG$"):
        found = [(prompt.id, prompt.text) for prompt in read_prompts("in")]
    assert found == [("a.txt", "two\nlines"), ("sub/b.TXT", ""), ("sub/c.txt", "é")]

    (folder / "in/a.txt").write_bytes(b"\x93")
    (folder / "in/z.txt").symlink_to("gone")
    with pytest.raises(Flux2TEError, match=r"(?s)cannot read in.z.txt.*a.txt, line 1.*--encoding"):
        read_prompts("in")

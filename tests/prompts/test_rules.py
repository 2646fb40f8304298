"""Each format's rule, on files that a guess would misread."""

import csv
import gzip
import io
import json
import logging
import random
import re
import zipfile
from functools import partial

import pytest

from flux2_te import Flux2TEError

FOX, OWL = {"file_name": "a.png", "caption": "a fox"}, {"file_name": "b.png", "caption": "an owl"}
COCO = {
    "info": {"description": "d"},
    "licenses": [{"id": 1}],
    "images": [{"id": 7, "file_name": "7.jpg"}],
    "annotations": [{"image_id": 7, "id": n, "caption": f"fox {n}"} for n in (71, 72)],
}
compress = partial(gzip.compress, mtime=0)  # so that every process gives a test the same name
TOKENS = 'k.jpg#0\tA fox, red .\nk.jpg#1\t"An" owl .\n'


def numbered(*texts):
    return [(str(number), text) for number, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("p.csv", 'prompt\na\n""\n\nb\n', {}, numbered("a", "", "b")),
        ("p.csv", ",caption\n0,a\n1,text\n", {}, numbered("a", "text")),
        ("p.csv", ";caption\n0;text\n1;a\n", {}, numbered("text", "a")),
        ("p.csv", "a;b\nc\n", {"column": "1"}, numbered("a;b", "c")),
        ("p.csv", "caption,,\na,,\n", {}, numbered("a")),
        ("p.csv", '"My captions, 2026",\nid,text\nx,a\n', {}, [("x", "a")]),
        ("p.csv", "Made,,2026\n\nname,caption,by\nx,a,us\n", {}, numbered("a")),
        ("p.csv", "file-name,Caption\nx,a\nFILE_NAME,caption\ny,b", {}, [("x", "a"), ("y", "b")]),
        ("p.jsonl", '{"_id": 1, "id": "x", "text": "a"}', {}, [("x", "a")]),
        ("p.csv", "filename,text\nx,a\nx,b", {}, numbered("a", "b")),
        ("p.csv", "prompt,kind,style\na,Text,style\n", {}, numbered("a")),
        ("p.csv", "caption,from,to\na,text,image\n", {}, numbered("a")),
        ("p.csv", "# Made: 2026\n# By: us\nprompt\na\n", {}, numbered("a")),
        ("p.csv", "Prompts\nVersion 2\nprompt\na\n", {}, numbered("a")),
        ("p.csv", "prompt\nlogo,text\nfox,red\n", {}, numbered("logo,text", "fox,red")),
        ("p.txt", 'image,caption\n1.jpg,"a, b"\n', {"column": "caption"}, numbered("a, b")),
        (
            "p.json",
            '{"caption": "a", "regions": [{"text": "STOP"}]}',
            {"column": "caption"},
            numbered("a"),
        ),
        ("p.csv", "Title\nprompt\na, b\n", {}, numbered("a, b")),
        ("p.csv", "prompt\nlogo, text\nfox, red\n", {}, numbered("logo, text", "fox, red")),
        (
            "p.csv",
            '1,"a, b"\n2,c\n',
            {"column": "2", "id_column": "1"},
            [("1", "a, b"), ("2", "c")],
        ),
        ("p.csv", "a,1\nb,2\n", {"column": "#1"}, numbered("a", "b")),
        ("p.csv", "0,1\nx,a\n", {"column": "1", "header_line": 1}, numbered("a")),
        ("p.csv", "By year\nid,2024\nx,a\n", {"column": "2024"}, [("x", "a")]),
        ("p.tsv", TOKENS, {"column": "2"}, numbered("A fox, red .", '"An" owl .')),
        (
            "p.token.txt",
            TOKENS,
            {"column": "2", "id_column": "1"},
            [("k.jpg#0", "A fox, red ."), ("k.jpg#1", '"An" owl .')],
        ),
        ("p.txt", TOKENS, {"column": "0"}, numbered(*TOKENS.splitlines())),
        ("p.txt", "\ta\t\nBMW, GIF8 and PK\x01\n", {}, numbered("a", "BMW, GIF8 and PK\x01")),
        ("p.json", json.dumps(COCO), {}, [("71", "fox 71"), ("72", "fox 72")]),
        (
            "p.json",
            json.dumps({"caption": "Album", "images": [FOX]}),
            {"column": "images"},
            [("a.png", "a fox")],
        ),
        ("p.json", '{"name": "birds", "prompts": ["a", "b"]}', {}, numbered("a", "b")),
        ("p.json", '{"name": "birds", "mine": ["a"]}', {"column": "mine"}, numbered("a")),
        ("p.json", json.dumps({"a": [FOX], "b": [OWL]}), {"column": "b"}, [("b.png", "an owl")]),
        ("p.json", '{"alt": [{"alt": "a"}]}', {"column": "alt"}, numbered("a")),
        (
            "p.json",
            '{"job": "a baker", "pet": "a cat"}',
            {"input_format": "json-ids"},
            [("job", "a baker"), ("pet", "a cat")],
        ),
        ("p.csv", "\ufeffid,text\n1,a\n\ufeffid,text\n2,b", {}, [("1", "a"), ("2", "b")]),
        ("p.txt", "a\nb\tc\nd", {}, numbered("a", "b\tc", "d")),
        (
            "p.txt",
            '{red|blue} fox\n[trigger] a\n["x"] marks it',
            {},
            numbered("{red|blue} fox", "[trigger] a", '["x"] marks it'),
        ),
        (
            "p.txt",
            '{"scene": "a"}\n{"scene": "b"}',
            {},
            numbered('{"scene": "a"}', '{"scene": "b"}'),
        ),
        ("p.txt", '"a"\n"b"', {"input_format": "lines"}, numbered('"a"', '"b"')),
        ("p.yaml", "\ufeffa: b\r\nc: d\r\n", {"input_format": "whole"}, numbered("a: b\nc: d")),
        ("p.csv", "a;b\nc;d", {"column": "2"}, numbered("b", "d")),
        ("p.csv", "a;b\nc;d", {"column": "1", "delimiter": ","}, numbered("a;b", "c;d")),
        ("p.csv", "a,b\nc,text\nd,e", {"header_line": 2}, numbered("e")),
        ("p.json", json.dumps({"img_1": "a", "img_2": "b"}), {}, [("img_1", "a"), ("img_2", "b")]),
        ("p.json", json.dumps({"x": FOX | {"id": "y"}}), {"id_column": ""}, [("x", "a fox")]),
        ("p.CSV.GZ", compress("id,text\r\nx,é".encode("utf-16")), {}, [("x", "é")]),
        ("p.json.gz", compress(b'["a"]'), {}, numbered("a")),
        ("p.gz", compress(b"a\n") + compress(b"b"), {}, numbered("a", "b")),
    ],
)
def test_what_is_read(read, name, content, options, expected):
    assert read(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("p.tsv", 'id\tprompt\n1\t"a fox, red"', {}, "line 2: a cell is in quotes"),
        ("p.tsv", 'prompt\n"two\nlines"', {}, "line 2: a cell is in quotes"),
        ("p.tsv", 'prompt\tnote\na\t"two\nlines"', {}, "line 2: a cell is in quotes"),
        ("p.csv", "a,1\nb,2", {"column": "1"}, "--header-line 1.*'#1'"),
        ("p.csv", "a;b\nc;d", {"column": "1"}, "split at ',' or ';'.*--delimiter"),
        ("p.csv", "a fox\ntext\na barn", {}, "--header-line 2"),
        ("p.csv", "Report,2024\nname,caption\n1,a\n", {}, "--header-line 2"),
        ("p.csv", "a.png,a fox\n\nid,caption\n1,a\n", {}, "--header-line 3"),
        ("p.csv", "dog, grass\nid,caption\n1,a\n", {}, "--header-line 2"),
        ("p.csv", "fox\nportrait,text,logo\ndog,grass,sun", {}, "--header-line 2"),
        ("p.csv", "id,text\n1,a\nCaption,File Name\nb,2", {}, "line 3 is a second header"),
        ("p.tsv", "alt\tn\na\t1\nn\talt\n2\tb", {"column": "alt"}, "line 3 is a second header"),
        ("p.csv", "caption,score\na,1\nid,caption\n7,b", {}, "line 3 is a second header"),
        ("p.csv", "image,caption\nx,a\ntext,file\nb,y", {}, "line 3 is a second header"),
        ("p.csv", "1,a\nid,text\n2,b", {"column": "#2"}, "line 2 is a second header"),
        ("p.csv", "prompt\nmeme,caption\nfox,red", {}, "line 1 or line 2.*--header-line"),
        ("p.txt", "```text\na fox\n```", {}, "line 1 is a Markdown fence"),
        ("p.csv", "```csv\nprompt\na fox\n```", {}, "line 4 is a Markdown fence"),
        ("p.csv", "a fox\nportrait, text, logo\na dog, grass, sun", {}, "--header-line 2"),
        ("p.json", json.dumps({"text": "SALE", "subjects": [{"about": "a"}]}), {}, "whole"),
        ("p.json", json.dumps({"scene": "a", "style": "b", "subjects": [FOX]}), {}, "whole"),
        ("p.json", json.dumps({"train": [FOX], "val": ["b"]}), {}, "--column val"),
        ("p.txt", '{"scene": "a", "subjects": [{"a": 1}\n]}', {}, "line 1 begins JSON"),
        ("p.txt", "My captions\nfile_name,caption\na.png,a", {}, "--column caption"),
        ("p.txt", "prompt\na fox", {}, "header.*--column prompt"),
        ("p.txt", '"a fox"\n"an owl"', {}, "in quotes.*--input-format lines"),
        ("p.txt", '["a fox", "an owl"]', {}, "--input-format json"),
        ("p.txt", 'a fox\n{"scene": "a",\n"mood": "b"}', {}, "line 2 begins JSON"),
        ("p.json", json.dumps({"caption": "Album", "images": [FOX]}), {}, "--column images"),
        ("p.json", json.dumps({"data": [FOX], "more": OWL}), {}, "--column data"),
        ("p.json", json.dumps({"scene": "a shop", "texts": ["OPEN"]}), {}, "whole"),
        ("p.json", json.dumps({"scene": "a shop", "text": "OPEN", "seed": 1}), {}, "whole"),
        ("p.csv", "image,about,type\na,b,photo\nc,d,text\ne,f,g", {}, "'image', 'about', 'type'"),
        ("p.csv", "image,type\n\na,text\n\nb,photo\n", {}, "found are 'image', 'type'"),
        ("p.csv", ",about,type\n0,a,text\n1,b,photo", {}, "found are '', 'about', 'type'"),
        ("p.csv", "a fox\nan owl\ntext\na barn", {}, "found are 'a fox'.*by its number"),
        ("p.csv", "caption,,\na fox, red, big", {}, "line 2: 'red' is under column 2"),
        ("p.csv", "id,caption\n1,a", {"column": "2"}, "has a header: pass --column caption"),
        ("p.csv", "x,a\ny,b, c", {"column": "2"}, "line 2: 3 cells, where the first row has 2"),
        ("p.csv", "x;a, b\ny;c, d", {"column": "2"}, "could be split at ',' or ';'"),
        ("p.txt", TOKENS, {"column": "3"}, "columns from 1 to 2"),
        ("p.txt", TOKENS, {}, "tabs in 2 of.*--column 2 --id-column 1.*--input-format lines"),
        ("p.txt", "a", {"id_column": "1"}, "--id-column does not apply"),
        ("p.txt", "image,caption\n1.jpg,a", {}, "header.*--column caption.*--input-format lines"),
        ("p.txt", "a", {"caption_ext": "txt"}, "--caption-ext does not apply"),
        ("p.json", json.dumps({"a": [FOX], "b": [OWL]}), {}, "--column a reads.*--column b reads"),
        ("p.gz", b"plain", {}, "cannot read p.gz"),
        ("p.gz", compress(b"a\n" * 999)[:-9], {}, "cannot read p.gz"),
        pytest.param("p.json.gz", compress(b" " * 2**20) * 9000, {}, "200 times", id="bomb"),
        pytest.param(
            "p.gz",
            compress(bytes(random.Random(0).choices(b"ab", k=2**20))) * 20,
            {},
            "line 1: over",
            id="line",
        ),
    ],
)
def test_what_is_refused(read, name, content, options, message):
    with pytest.raises(Flux2TEError, match=message):
        read(name, content, **options)


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("d.toml", "[general]\n", "config.*--trainer-config"),
        ("d.YML", "job: x\n", "config.*--trainer-config"),
        ("d.json", '[{"id": "a", "instance_data_dir": "x"}]', "config.*--trainer-config"),
        ("d.json", '{"--model_family": "flux2"}', "config.*--trainer-config"),
        ("d.json", '{"job": "extension", "config": {}}', "config.*--trainer-config"),
        ("p.xlsx", workbook(), "workbook.*CSV"),
        ("p.csv", workbook(), "workbook.*CSV"),
        ("a.png", b"x", "an image"),
        ("a", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "an image"),
        ("p.txt", b"{\\rtf1\\ansi a fox}", "a document"),
        ("p.csv", compress(b"text\na"), "gzip"),
        ("s.tar.gz", b"x", "an archive"),
        ("p.dat", random.Random(0).randbytes(999), "binary"),
        ("p.jsonl", bytes(999), "binary"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_other_kinds_of_file_are_named(read, name, content, kind):
    with pytest.raises(Flux2TEError, match=f"^{name} is .*{kind}") as raised:
        read(name, content)
    assert "--encoding" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1251"])
def test_text_in_another_encoding_is_not_taken_for_binary(read, encoding):
    with pytest.raises(Flux2TEError, match="--encoding"):
        read("p.txt", "рыжая лиса в лесу\n".encode(encoding))


def test_the_choice_is_named_with_a_hint_at_ids(read, caplog):
    caplog.set_level(logging.INFO)
    assert read("p.csv", "Image Path,Caption\na.png,a") == numbered("a")
    assert "the column 'Caption' (--id-column 'Image Path' would" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "id,text\n1,\n"),
        ("p.json", '{"a.png": ""}'),
        ("p.jsonl", '{"caption": ""}'),
        ("images", {"a.png": "x", "a.txt": " \r\n"}),
    ],
)
def test_an_empty_prompt_gets_the_same_warning_in_every_format(read, name, content):
    with pytest.warns(UserWarning, match="is empty, and is read as the empty prompt"):
        assert [text for _, text in read(name, content)] == [""]


def test_a_job_quotes_its_first_prompt_and_a_dry_run_three(cli, folder):
    (folder / "p.csv").write_text("text\n[b]a\x1b\nb\nc\nd")
    job = ("encode", "--file", "p.csv", "-o", "o/", "--model", "tiny", "--layers", 0)
    assert re.findall(r"  '(.*)' \(", cli(*job, "--dry-run").out) == ["[b]a\\x1b", "b", "c"]
    error = cli(*job).err
    assert "the column 'text'" in error and "first prompt: '[b]a\\x1b' (p.csv, line 2)" in error


def test_several_files_keep_every_prompt_under_its_own_id(cli, refused, folder):
    import flux2_te

    (folder / "a.txt").write_text("a\nb")
    (folder / "b.txt").write_text("c")
    job = ("encode", "-o", "o/", "--model", "tiny", "--layers", 0, "--file", "a.txt", "--file")
    assert "twice" in refused(*job, "./a.txt")
    assert cli(*job, "b.txt").code == 0
    found = [(item["id"], item["prompt"]) for item in flux2_te.load("o")]
    assert found == [("a.txt/0", "a"), ("a.txt/1", "b"), ("b.txt/0", "c")]


def writers(rng, rows):
    """Each is a file's name, its text and the flags that it needs."""
    import pandas

    table, names = pandas.DataFrame(rows), list(rows[0])
    for index in (False, True):
        yield "p.csv", table.to_csv(index=index, sep=rng.choice(",;"), lineterminator="\n"), {}
        yield "p.tsv", table.to_csv(index=index, sep="\t", lineterminator="\n"), {}
    for orient in ("records", "index", "columns", "split", "table", "values"):
        yield "p.json", table.to_json(orient=orient), {}
    yield "p.jsonl", table.to_json(orient="records", lines=True), {}
    yield "p.json", json.dumps(table.to_dict("list")), {}
    yield "p.json", json.dumps({"note": "x", "rows": rows}, indent=1), {}
    csv.writer(file := io.StringIO()).writerows(row.values() for row in rows)
    yield "p.csv", file.getvalue(), {"column": f"#{names.index('caption') + 1}"}


@pytest.mark.parametrize("seed", range(40))
def test_what_libraries_write_is_read_back_or_refused(read, seed):
    rng = random.Random(seed)
    pieces = ["text", "id", "2", "a fox", ", ", ",", ";", "\t", '"', "\n", "é", "|"]
    names = ["caption", "kind", "about"][: 1 + seed % 3]
    rng.shuffle(names)
    rows = [
        {
            name: rng.choice(pieces[:4]) + "".join(rng.choices(pieces, k=rng.randint(0, 3)))
            for name in names
        }
        for _ in range(rng.randint(1, 5))
    ]
    exact = 0
    for name, text, options in writers(rng, rows):
        try:
            found = [prompt for _, prompt in read(name, text, **options)]
        except Flux2TEError:
            continue
        assert found == [row["caption"] for row in rows], (name, text)
        exact += 1
    # Nothing makes the five JSON ones ambiguous. No table can hold a row that reads as a header.
    is_a_header = any({"text", "id"} <= {cell.strip() for cell in row.values()} for row in rows)
    assert exact >= (5 if is_a_header else 6)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\na\ntext\nb\n", ["a", "text", "b"]),
        ("id, prompt\n1, a\nid, prompt\n2, b\n", ["a", "b"]),
    ],
)
def test_a_header_that_comes_again_is_skipped_unless_it_could_be_a_caption(
    tmp_path, content, texts
):
    from flux2_te.prompts.read import read_prompts

    (tmp_path / "p.csv").write_text(content)
    with pytest.warns(UserWarning, match="line 3: this line equals the header"):
        assert [prompt.text for prompt in read_prompts(str(tmp_path / "p.csv"))] == texts

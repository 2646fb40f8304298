"""The inputs in `tests/cases/`, through the command. Each is read, or its flags are named."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest

import flux2_te

CASES = Path(__file__).parents[1] / "cases"
JOB = ("encode", "--model", "tiny", "--layers", 0, "--max-length", 32, "-o", "out/")
PAIR = ["a kite", "a boat"]


def text_of(name):
    return (CASES / name).read_text().strip()


@pytest.fixture(autouse=True)
def cases(folder):
    shutil.copytree(CASES, folder, dirs_exist_ok=True)


@pytest.fixture
def prompts(cli):
    def run(*flags):
        shutil.rmtree("out", ignore_errors=True)
        result = cli(*JOB, "--file", *flags)
        assert result.code == 0, result.err
        return [item["prompt"] for item in flux2_te.load("out")]

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("caption-lists.json", ["a kite", "a green kite above a beach", "a boat"]),
        ("record-with-seed.json", ["a kite"]),
        ("with-readme", ["a kite"]),
    ],
)
def test_what_the_rule_settles(prompts, name, expected):
    assert prompts(name) == expected
    assert len({item["id"] for item in flux2_te.load("out")}) == len(expected)


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        (
            "structured-prompt.json",
            {
                "--input-format whole": [text_of("structured-prompt.json")],
                "--input-format json-ids": ["a harbour at dawn", "ink drawing", "low sun", "calm"],
            },
        ),
        ("structured-prompt.txt", {"--input-format whole": [text_of("structured-prompt.txt")]}),
        (
            "id-map.json",
            {
                "--input-format json-ids": ["a passport photo", "a sign", "a red fox"],
                "--column text": ["a sign"],
            },
        ),
        ("described-list.json", {"--column pictures": PAIR, "--column caption": ["my spring set"]}),
        (
            "spreadsheet.tsv",
            {
                "--input-format csv": ['a sign that says "OPEN", at night', "a fox, red"],
                "--input-format tsv": ['"a sign that says ""OPEN"", at night"', '"a fox, red"'],
            },
        ),
        (
            "stray-caption",
            {"--input-format metadata": PAIR, "--input-format captions": ["an old note"]},
        ),
    ],
)
def test_what_it_leaves_open_names_flags_that_work(prompts, refused, name, ways):
    message = refused(*JOB, "--file", name)
    for flags, expected in ways.items():
        assert flags in message and prompts(name, *flags.split()) == expected


def test_json_lines_on_stdin(prompts, refused, monkeypatch):
    def pipe(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    for flags in ((), ("--column", "prompt")):
        pipe(text_of("piped.jsonl"))
        assert "--input-format jsonl" in refused(*JOB, "--file", "-", *flags)
    pipe(text_of("piped.jsonl"))
    assert prompts("-", "--input-format", "jsonl") == PAIR
    pipe(line := json.dumps(json.loads(text_of("structured-prompt.txt"))))
    assert prompts("-") == [line]


@pytest.mark.parametrize(
    "arguments",
    [
        "--file images --format musubi --arch dev --column text",
        "--file images --format simpletuner --encoding cp1252",
        "--file images --format ai-toolkit --arch dev --id-column id",
        "fox --column text",
        "fox --encoding cp1252",
        "--file piped.jsonl --delimiter ;",
        "--file images --header-line 2",
    ],
)
def test_a_flag_that_the_reader_would_not_obey_is_refused(refused, arguments):
    assert f"{arguments.split()[-2]} does not apply" in refused(*JOB, *arguments.split())


def test_a_second_header_in_another_order_is_named(refused):
    assert "line 3 is a second header" in refused(*JOB, "--file", "joined-exports.csv")


def test_a_row_as_wide_as_the_table_is_no_title(refused, prompts):
    assert "--header-line 2" in refused(*JOB, "--file", "tags.csv")
    assert prompts("tags.csv", "--input-format", "lines") == text_of("tags.csv").splitlines()


def test_a_columns_name_may_be_spaced(prompts):
    assert prompts("spaced-header.csv") == PAIR
    assert [item["id"] for item in flux2_te.load("out")] == ["kite.png", "boat.png"]

"""`flux2-te upsample` on a dataset: what it keeps, what it writes, and what it never replaces."""

import json
import random
import shutil
from pathlib import Path

import pytest

from flux2_te import Encoder, Flux2TEError
from flux2_te.config.options import Options
from flux2_te.engine.decoder import Decoder
from flux2_te.outputs.atomic import PendingFile
from flux2_te.spec import resolve
from flux2_te.tokenizer.rewrites import with_words, without_reasoning
from tests import mistral
from tests import references as ref

SHORT = ("--model", "tiny", "--max-new-tokens", 12, "--temperature", 30, "--top-k", 0)
JOB = ("upsample", "--file", "p.txt", *SHORT, "--batch-size", 2)
CAPTIONS = {"a.txt": "ohwx, a fox", "owls/b.txt": "an owl", "c.txt": ""}
KILLED_AFTER_THREE = """
import os, sys
from flux2_te.cli import main
from flux2_te.outputs.rewrite_journal import RewriteJournal
add = RewriteJournal.add
RewriteJournal.add = lambda self, *row: add(self, *row) or (len(self) == 3 and os._exit(9))
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def inputs(folder):
    Path("p.txt").write_text("a fox\nan owl\na hare\na lynx\na wolf\n")
    for name, text in CAPTIONS.items():
        (path := Path("photos", name)).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
        path.with_suffix(".png").write_text("an image")


@pytest.fixture
def batches(monkeypatch):
    """The prompts' numbers in each call of the decoder."""
    seen = []
    generate = Decoder.generate
    monkeypatch.setattr(Decoder, "generate", lambda *a: seen.append(a[4]) or generate(*a))
    return seen


def rows(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def texts_in(folder, ending):
    paths = Path(folder).rglob(f"*{ending}")
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}


def hidden():
    return list(Path().rglob(".flux2-te*"))


@pytest.mark.parametrize("output", [(), ("-o", "long.jsonl")])
def test_a_killed_job_is_finished_by_the_same_command_with_its_seed(cli, batches, output):
    killed = ref.run_python("-c", KILLED_AFTER_THREE, *JOB, *output)
    assert (killed.returncode, killed.stdout) == (9, "") and not Path("long.jsonl").exists()
    (page,) = Path().glob(".flux2-te-rewrites-*.*.jsonl")
    page.write_bytes(page.read_bytes() + b'\n["3", "a lynx", "cut o')
    result = cli(*JOB, *output)
    assert result.code == 0 and list(map(len, batches)) == [2] and hidden() == []
    seed = killed.stderr.partition("--seed ")[2].split()[0]
    finished = Path("long.jsonl").read_text("utf-8") if output else result.out
    assert finished == cli(*JOB, "--seed", seed).out


def fail_to_name(patch, name):
    take_name = PendingFile._take_name

    def failing(pending):
        if pending.path.name == name:
            raise OSError(28, "No space left on device")
        take_name(pending)

    patch.setattr(PendingFile, "_take_name", failing)


def test_a_failed_last_write_loses_nothing(cli, batches, monkeypatch):
    job = (*JOB, "--seed", 1, "-o", "long.jsonl")
    with monkeypatch.context() as patch:
        fail_to_name(patch, "long.jsonl")
        assert "5 of 5 rewrites are done and kept" in cli(*job).err
    for other in (("--seed", 2), ("--top-p", 0.5), ("--keep", "fox")):
        batches.clear()
        assert cli(*job, *other, "--overwrite").code == 0 and batches == [[0, 1, 2, 3, 4]]
    batches.clear()
    Path("p.txt").write_text("a fox\nan owl\na hare\na lynx\na bear\n")
    assert cli(*job, "--overwrite").code == 0 and batches == [[4]] and hidden() == []
    assert Path("long.jsonl").read_text("utf-8") == cli(*job[:-2]).out


def test_an_empty_caption_stays_empty(cli, batches):
    shutil.copy(Path(__file__).parents[1] / "cases/empty-caption.csv", "p.csv")
    empty, kite = rows(cli("upsample", "--file", "p.csv", *SHORT, "--seed", 1).out)
    assert empty["prompt"] == "" and kite["prompt"] != "a kite" and batches == [[1]]
    assert cli("upsample", "", *SHORT).out == "\n"
    assert Encoder.load("tiny").upsample(["", " "]) == ["", ""] and batches == [[1]]


def test_unfinished_rewrites_are_marked_and_share_one_warning(cli, writes):
    writes += ["short", "long " * 9, "short", "<think>long " * 9, ""]
    result = cli(*JOB)
    assert [row["unfinished"] for row in rows(result.out)] == [False, True, False, True, False]
    assert [row["prompt"] for row in rows(result.out)][3:] == ["a lynx", "a wolf"]
    assert result.err.count("unfinished") == 1 and "new tokens (2): 1, 3" in result.err
    assert "gave no answer (2): 3, 4" in result.err


@pytest.mark.parametrize(
    "written",
    [
        "<think>\nIs it red?\n</think>\n\nA red fox.",
        "Is it red?</think>A red fox.",
        "<Thinking>Is it red?</Thinking> A red fox.",
        "[THINK]Is it red?[/THINK]A red fox.<think>Or is it",
    ],
)
def test_reasoning_is_left_out(cli, writes, written):
    writes += [written, written]
    assert cli("upsample", "a fox", "--model", "tiny").out == "A red fox.\n"
    assert Encoder.load("tiny").upsample("a fox") == "A red fox."


@pytest.mark.parametrize(
    ("system", "flags", "thinks"),
    [
        ("Be vivid.", (), False),
        ("Be vivid.", ("--think",), True),
        ("Think first.", (), True),
        ("Think first.", ("--no-think",), False),
    ],
)
def test_thinking_is_on_if_it_is_asked_for(cli, monkeypatch, system, flags, thinks):
    seen = []
    monkeypatch.setattr(Decoder, "generate", lambda *a: seen.append(a))
    Path("system.txt").write_text(system)
    assert cli("upsample", "a", "--model", "tiny", "--system", "system.txt", *flags).code == 0
    ((_, (ids,), sampling, *_),) = seen
    (end_of_thought,) = resolve(Options("tiny")).tokenize.ids_of(["</think>"])
    assert (end_of_thought not in ids) == thinks
    assert sampling.max_new_tokens == (2048 if thinks else 512)


def test_mistral_cannot_think(tmp_path):
    encoder = Encoder.load(mistral.save(tmp_path, num_hidden_layers=2), layers=(1,))
    with pytest.raises(Flux2TEError, match="--think needs a Qwen"):
        encoder.upsample("a", think=True)


@pytest.mark.parametrize(
    ("original", "rewrite", "expected"),
    [
        ("ohwx fox", "A fox.", "ohwx, A fox."),
        ("ohwx fox", "An ohwx fox.", "An ohwx fox."),
        ("ohwx fox", "Ohwx is a fox.", "ohwx, Ohwx is a fox."),
        ("OHWX, c++ fox", "Ohwxes.", "OHWX, c++, Ohwxes."),
        ("ohwxの狐", "A fox.", "ohwx, A fox."),
        ("ohwxy fox", "A fox.", "A fox."),
        ("ohwx fox", "A fox_ohwx, ohwxé.", "ohwx, A fox_ohwx, ohwxé."),
    ],
)
def test_a_word_is_kept_where_the_original_had_it(original, rewrite, expected):
    assert with_words(rewrite, original, ["ohwx", "c++"]) == expected


@pytest.mark.parametrize("seed", range(30))
def test_no_mix_of_tags_lets_a_thought_through(seed):
    rng = random.Random(seed)
    thoughts = ["<think>secret</think>", "[THINK]\nsecret\n[/THINK]", "<thinking></thinking>"]
    parts = rng.choices([*thoughts, "fox ", "[Think] ", "a<b "], k=6)
    text = rng.choice(["", "secret</think>"]) + "".join(parts) + rng.choice(["", "<think>secret"])
    assert without_reasoning(text).split() == "".join(p for p in parts if p not in thoughts).split()


@pytest.mark.parametrize(
    ("flags", "folder_", "ending"),
    [
        (("--output-ext", "long"), "photos", ".long"),
        (("-o", "new/long/"), "new/long", ".txt"),
        (("-o", "new/", "--output-ext", ".caption"), "new", ".caption"),
    ],
)
def test_a_folders_captions_are_written_back(cli, refused, writes, flags, folder_, ending):
    writes += ["A red\nfox, 狐.", "A grey owl."]
    job = ("upsample", "--file", "photos", "--model", "tiny", "--keep", "ohwx", *flags)
    assert cli(*job).code == 0 and hidden() == []
    expected = {"a": "ohwx, A red fox, 狐.", "owls/b": "A grey owl.", "c": ""}
    assert texts_in(folder_, ending) == {name + ending: text for name, text in expected.items()}
    assert texts_in("photos", ".txt") == CAPTIONS
    assert "exists" in refused(*job)


@pytest.mark.parametrize("flags", [("-o", "new/"), ("--output-ext", "txt", "--overwrite")])
def test_a_job_that_ends_among_its_last_writes_rewrites_nothing_twice(
    cli, writes, monkeypatch, flags
):
    writes += ["A red fox.", "A grey owl."]
    job = ("upsample", "--file", "photos", "--model", "tiny", *flags)
    written = flags[1] if flags[0] == "-o" else "photos"
    with monkeypatch.context() as patch:
        fail_to_name(patch, "b.txt")
        assert cli(*job).code == 1 and texts_in(written, "a.txt") == {"a.txt": "A red fox."}
    assert cli(*job).code == 0 and hidden() == []
    expected = {"a.txt": "A red fox.", "owls/b.txt": "A grey owl.", "c.txt": ""}
    assert texts_in(written, ".txt") == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--file", "photos", "--output-ext", "txt"), "is an original"),
        (("--file", "photos", "-o", "photos"), "is an original"),
        (("--file", "photos", "-o", "photos/long/"), "is inside photos"),
        (("--file", "photos", "--output-ext", "PNG", "--overwrite"), "no ending for captions"),
        (("--file", "photos", "--output-ext", "../x"), "--output-ext must be an ending"),
        (("--file", "photos", "--output-ext", "long", "-o", "a.jsonl"), "must be a folder"),
        (("--file", "p.txt", "-o", "new/"), "plain caption files"),
        (("a fox", "-o", "new/"), "one folder"),
        (("a fox", "--keep", " "), "needs a word"),
        (("a fox", "-o", "missing/a.jsonl"), "cannot write"),
    ],
)
def test_what_is_refused(refused, flags, cause):
    assert cause in refused("upsample", *flags, *SHORT)
    assert texts_in("photos", ".txt") == CAPTIONS


def test_a_word_that_no_prompt_has_gets_a_warning(cli):
    assert "no prompt has that word" in cli(*JOB, "--keep", "owhx").err


def test_a_caption_file_never_gets_an_unfinished_rewrite(cli, writes):
    Path("photos/a.txt").write_text("a fox\nin snow")
    writes += ["long " * 9, "An owl."]
    result = cli("upsample", "--file", "photos", *SHORT, "--output-ext", "txt", "--overwrite")
    expected = {"a.txt": "a fox\nin snow", "owls/b.txt": "An owl.", "c.txt": ""}
    assert texts_in("photos", ".txt") == expected
    assert "several lines" in result.err and "new tokens (1): a.txt" in result.err


def test_the_pad_token_plays_no_part(cli, own_qwen):
    (own_qwen / "tokenizer_config.json").write_text('{"pad_token": "<|im_end|>"}')
    assert cli("upsample", "a", "--model", own_qwen, "--max-new-tokens", 1).code == 0

"""Most scripts in benchmarks/ need a GPU, so nothing else would notice a name that has moved."""

import ast
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*.py"))


def test_every_name_that_they_take_from_the_project_exists():
    pytest.importorskip("gguf")
    imports = [
        node
        for script in SCRIPTS
        for node in ast.walk(ast.parse(script.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith(("flux2_te", "tests", "benchmarks"))
    ]
    assert len(imports) > len(SCRIPTS)
    for node in imports:
        exec(ast.unparse(node), {})


def test_the_docs_tables_are_those_of_the_stored_results():
    from benchmarks import tables

    for path in tables.PAGES:
        page = path.read_text("utf-8")
        assert "<!-- table: " in page
        assert tables.with_tables(page) == page, "run `python -m benchmarks.tables`"

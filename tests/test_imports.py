from graphlib import TopologicalSorter

import pytest


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. `lint-imports` sees only whole packages."""
    graph = pytest.importorskip("grimp").build_graph("flux2_te", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100

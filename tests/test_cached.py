import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from flux2_te.model.rows import Rows, Span


def test_a_value_is_computed_once_for_each_object():
    first, second = (Rows.on("cpu", [Span(0, count, count)]) for count in (2, 3))
    assert first.span_keys is first.span_keys
    assert [rows.span_keys[0][0].tolist() for rows in (first, second)] == [[0, 1], [0, 1, 2]]


def test_a_thread_that_stops_midway_holds_up_no_other_object():
    """To a forked child, each of its parent's other threads has stopped for ever."""
    entered, go_on = threading.Event(), threading.Event()

    def stopping():
        entered.set()
        go_on.wait()
        yield Span(0, 1, 1)

    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(lambda: Rows(stopping(), torch.zeros(1), 1).span_keys)
            assert entered.wait(20)
            assert pool.submit(lambda: Rows.on("cpu", [Span(0, 1, 1)]).span_keys).result(20)
        finally:
            go_on.set()

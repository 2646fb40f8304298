import random

from flux2_te.model.rows import KEY_BLOCK, Rows, Span


def test_the_table_lists_exactly_the_blocks_that_hold_a_key():
    rng = random.Random(0)
    for _ in range(200):
        spans, total = [], 0
        for _ in range(rng.randint(1, 6)):
            count = rng.choice([1, 77, 128, 512, rng.randint(1, 700)])
            spans.append(Span(total, count, rng.choice([1, count, rng.randint(1, count)])))
            total += count
        rows = Rows.on("cpu", spans)
        blocks = {(s.start + key) // KEY_BLOCK for s in spans for key in range(s.keys)}
        assert rows.table[: len(blocks) + 1].tolist() == [len(blocks), *sorted(blocks)]
        assert rows.device_spans.view(-1, 6).tolist() == [list(span) for span in spans]
        assert rows.device_spans.data_ptr() % 16 == 0

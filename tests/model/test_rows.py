import random

from flux2_te.model.rows import KEY_BLOCK, Rows, Span, rounded_rows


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
        assert rows.device_spans.view(-1, 8).tolist() == [list(span) for span in spans]
        assert rows.device_spans.data_ptr() % 16 == 0


def test_rounded_counts_hold_their_rows_are_few_and_are_round_only_within_one_block():
    counts = {rows: rounded_rows(rows) for rows in range(1, 9000)}
    assert all(0 <= count - rows < (32 if rows <= 1024 else 128) for rows, count in counts.items())
    assert {count for count in counts.values() if count % 32 == 0} == {32, 64, 96, 128}
    assert len(set(counts.values())) <= 1024 // 32 + 8000 // 128 + 2


def test_batches_of_16_long_captions_have_few_counts_of_rows():
    rng = random.Random(0)
    batches = [sum(rng.randint(55, 120) for _ in range(16)) for _ in range(64)]
    assert len(set(map(rounded_rows, batches))) <= 4

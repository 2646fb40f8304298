"""Parquet tables. A small one can unpack to any size, so its own figures are checked first."""

from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.prompts.columns import Columns, add_with_id
from flux2_te.prompts.prompt import Collector

_MOST_BATCH_ROWS = 1024


def _batch_rows(table: Any, wanted: list[str], name: str, found: Collector) -> int:
    """How many rows may be unpacked at once, even if each repeats its column's largest cell."""
    for field in (table.schema_arrow.field(column) for column in wanted):
        if field.type.num_fields:
            raise Flux2TEError(f"{name}: the column {field.name!r} holds {field.type}, not text")
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    sizes = [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in wanted]
    found.allowance.check(name, table.metadata.num_rows, sum(sizes))
    return max(min(found.allowance.text_bytes // max([1, *sizes]), _MOST_BATCH_ROWS), 1)


def read_parquet(path: Path, columns: Columns, found: Collector) -> None:
    need_extra(str(path), "parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = table.schema_arrow.names
            wanted = [names[i] for i in columns.choose(names, str(path), found) if i is not None]
            size = _batch_rows(table, wanted, str(path), found)
            parts = table.iter_batches(size, columns=list(dict.fromkeys(wanted)), use_threads=False)
            for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
                if wanted[1:]:
                    add_with_id(found, row[wanted[0]], row[wanted[1]], f"{path}, row {number}")
                else:
                    found.add(row[wanted[0]], f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Flux2TEError(f"{path} cannot be read as Parquet: {error}") from None

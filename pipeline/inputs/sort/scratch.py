"""Arrow files in a replay's scratch folder, readable one record batch at a time."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from pipeline.store import files


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """Under `parent` where workers on other machines must reach it, else in the system's temporary folder."""
    folder = files.join(parent, f"earshot-{uuid.uuid4().hex}") if parent else tempfile.mkdtemp(prefix="earshot-")
    try:
        yield folder
    finally:
        files.delete(folder)


def write_batches(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    files.write(path, memoryview(buffer.getvalue()), durable=False)


def write_table(path: str, table: pa.Table) -> None:
    write_batches(path, table.schema, table.combine_chunks().to_batches())


def read_table(path: str, batches: Sequence[int] | None = None) -> pa.Table:
    with files.open_bytes(path) if files.is_remote(path) else pa.memory_map(path) as file:
        reader = pa.ipc.open_file(file)
        wanted = range(reader.num_record_batches) if batches is None else batches
        return pa.Table.from_batches([reader.get_batch(index) for index in wanted], reader.schema)

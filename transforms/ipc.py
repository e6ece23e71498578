"""Arrow tables as bytes, for Beam's state and Kafka's messages."""

import pyarrow as pa


def to_bytes(table: pa.Table, *, compressed: bool = True) -> bytes:
    buffer = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd" if compressed else None, use_threads=False)
    with pa.ipc.new_stream(buffer, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())
    return bytes(buffer.getvalue())


def from_bytes(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

"""Streams the rows of Parquet and Arrow files."""

from pathlib import Path
from typing import Any

from attnbench.config.data import Format
from attnbench.data.chats import CHAT_KEYS, PREAMBLES
from attnbench.data.files import is_compressed, opened
from attnbench.data.records import Records
from attnbench.errors import InputError

_ROWS_IN_A_BATCH = 256


def table_records(file: Path, form: Format, field: str) -> Records:
    import pyarrow  # only here, since it starts a thread, and workers are forked

    with opened(file) as stream:
        try:
            source = pyarrow.BufferReader(stream.read()) if is_compressed(file) else pyarrow.OSFile(str(file))
            yield from _rows_of(source, file, form, field)
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {file}: {error}") from error


def _rows_of(source: Any, file: Path, form: Format, field: str) -> Records:
    import pyarrow.parquet
    from pyarrow import ipc

    if form == "parquet":
        table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        wanted = [name for name in (field, *CHAT_KEYS) if name in table.schema_arrow.names]
        if wanted:
            wanted += [name for name in PREAMBLES if name in table.schema_arrow.names]
        batches = table.iter_batches(_ROWS_IN_A_BATCH, columns=list(dict.fromkeys(wanted)) or None, use_threads=False)
    elif source.read_at(6, 0) == b"ARROW1":
        source.seek(0)
        reader = ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:  # as the datasets library saves them
        source.seek(0)
        batches = ipc.open_stream(source)
    number = 0
    for batch in batches:
        if (count := batch.schema.names.count(field)) > 1:
            raise InputError(f'{file}: {count} columns are named "{field}". Rename all but the one to read')
        for at in range(0, len(batch), _ROWS_IN_A_BATCH):
            for record in batch.slice(at, _ROWS_IN_A_BATCH).to_pylist():
                number += 1
                yield f"row {number}", record

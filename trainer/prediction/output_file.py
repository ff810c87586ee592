"""The file that `--output` names. It never replaces an input, or a file that tunecrate didn't write."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.data import table_writer
from trainer.data.readers import file_rows
from trainer.data.readers.sources import Source
from trainer.data.table_writer import Table
from trainer.errors import UsageError
from trainer.storage import files, paths, run_files
from trainer.storage.ownership import OutputFolder

BYTE_ORDER_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")


class OutputFile(OutputFolder):
    def __init__(self, name: str | None) -> None:
        if not name:
            raise UsageError("Give --output: a file that ends in .csv, .tsv, .xlsx, .jsonl or .parquet.")
        self.file = Path(name)
        self.kind = f"table_{files.fingerprint(self.file.name)[:12]}"
        self.reserved = re.escape(self.file.name)
        self._record_name = f".{self.file.name}.json"
        super().__init__(self.file.parent, "--output")
        table_writer.check_name(self.file)
        if self.file.name == run_files.METRICS and (self.path / run_files.RECORD).exists():
            raise UsageError(f"{self.file} belongs to a run. Choose another --output.")
        files.require_writable(self.path, "--output")

    def require_free(self, sources: Sequence[Source]) -> None:
        if any(paths.identity(Path(source.name)) == paths.identity(self.file) for source in sources):
            raise UsageError(f"{self.file} is also the data, so it is not replaced. Choose another --output.")
        self.refuse_conflicts()

    def record(self) -> dict[str, Any] | None:
        """What was noted with the file, if it is there."""
        with suppress(OSError, ValueError):
            if self.holds_result() and self.file.name in self.ours():
                return files.read_json(self.path / self._record_name)
        return None

    def table(self, sources: Sequence[Source], added: dict[str, type]) -> Table:
        """It takes after the data's own files."""
        table = Table(self.file, added)
        kinds = {source.kind for source in sources}
        if kinds == {"parquet"} and not any(file_rows.COMPRESSED.search(source.name) for source in sources):
            from pyarrow import parquet

            schemas = [parquet.read_schema(source.name) for source in sources]
            if all(schema.equals(schemas[0]) for schema in schemas):
                table.arrow_types = {column.name: column.type for column in schemas[0]}
        table.with_byte_order_mark = "xlsx" in kinds or any(map(_has_byte_order_mark, sources))
        return table

    @contextmanager
    def writing(self, record: dict[str, Any]) -> Iterator[Path]:
        """`record` is stored as it is at the end."""
        with self.replacing() as staging:
            yield staging / self.file.name
            files.write_json(staging / self._record_name, record)


def _has_byte_order_mark(source: Source) -> bool:
    if source.kind not in ("csv", "tsv"):
        return False
    with Path(source.name).open("rb") as file:
        return file.read(3).startswith(BYTE_ORDER_MARKS)

"""Which rows of a batch are done. The output file is the only record that outlasts a run.

The index is a temporary SQLite database, which sorts on disk, so that memory stays flat.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from octavo.cli.batch.rows import ID_PREFIX, Failure, Row, read_rows, result_line, unusable
from octavo.diagnostics.errors import OctavoError

_TABLES = """
create table requests (line integer primary key, id unique, custom_id unique, url, body, prefix);
create table bad_lines (line integer primary key, result);
create table results (line integer primary key, start, size);
"""
_RESULT_START = b'{"id":"' + ID_PREFIX.encode()


class _Result(msgspec.Struct):
    id: str
    error: object


class Ledger:
    """Opening it reads the input, and keeps the output's successes. Failed rows are run again."""

    def __init__(self, input_file: Path, output_file: Path, salt: bytes) -> None:
        self._input_file, self._output_file = input_file, output_file
        self.total = self.succeeded = self.failed = 0
        self.first_failure: tuple[int, str] | None = None  # its line and message
        self._index = sqlite3.connect("")
        self._index.executescript(_TABLES)
        self._index_input(salt)
        self._output = self._open_output()
        if self._index_output():
            self.tidy()
        for line, result in self._index.execute("select * from bad_lines"):
            self._append(line, result)

    def close(self) -> None:
        self._index.close()
        self._output.close()

    def pending(self) -> Iterator[Row]:
        """Those that share a prefix come together, while it is in the KV cache."""
        unanswered = "select line from requests where line not in (select line from results)"
        for (line,) in self._index.execute(f"{unanswered} order by prefix"):
            query = "select line, id, custom_id, url, body from requests where line = ?"
            yield Row(*self._index.execute(query, [line]).fetchone())

    def record(self, row: Row, status: int, body: bytes) -> None:
        failure = None
        if status == 200:
            self.succeeded += 1
        else:
            error = msgspec.json.decode(body)["error"]
            failure = Failure(error.get("code") or error["type"], error["message"])
            self._count(row, failure)
        self._append(row.line, result_line(row, (status, body), failure))

    def tidy(self) -> None:
        """Replaces the output, in one step, by its rows that count, in the input's order."""
        path = self._output_file.resolve()
        draft = path.with_name(f".{path.name}.partial")
        ordered = draft.open("w+b")
        try:
            fcntl.flock(ordered, fcntl.LOCK_EX)
            shutil.copymode(path, draft)
            for line, start, size in self._index.execute("select * from results order by line"):
                self._index.execute(
                    "update results set start = ? where line = ?", [ordered.tell(), line]
                )
                ordered.write(os.pread(self._output.fileno(), size, start))
            ordered.flush()
            os.fsync(ordered.fileno())
            draft.replace(path)
            self._output, ordered = ordered, self._output
        finally:
            draft.unlink(missing_ok=True)
            ordered.close()

    def _append(self, line: int, result: bytes) -> None:
        self._note(line, self._output.seek(0, os.SEEK_END), len(result))
        self._output.write(result)
        self._output.flush()

    def _note(self, line: int, start: int, size: int) -> bool:
        query = "insert or ignore into results values (?, ?, ?)"
        return bool(self._index.execute(query, [line, start, size]).rowcount)

    def _count(self, row: Row, failure: Failure) -> None:
        self.failed += 1
        if not self.first_failure or row.line < self.first_failure[0]:
            self.first_failure = row.line, failure.message

    def _index_input(self, salt: bytes) -> None:
        for row, outcome in read_rows(self._input_file, salt):
            self.total += 1
            failure = outcome if isinstance(outcome, Failure) else self._add(row, outcome)
            if failure:
                self._count(row, failure)
                result = result_line(unusable(row.line, row.custom_id), None, failure)
                self._index.execute("insert into bad_lines values (?, ?)", [row.line, result])
        if self.failed == self.total:
            cause = " Line {}: {}".format(*self.first_failure) if self.first_failure else ""
            raise OctavoError(f"{self._input_file} has no requests.{cause}")

    def _add(self, row: Row, prefix: bytes) -> Failure | None:
        query = "select line from requests where custom_id = ?"
        if earlier := self._index.execute(query, [row.custom_id]).fetchone():
            return Failure("duplicate_custom_id", f"Line {earlier[0]} has the same custom_id.")
        values = row.line, row.id, row.custom_id, row.url, row.body, prefix
        self._index.execute("insert into requests values (?, ?, ?, ?, ?, ?)", values)
        return None

    def _open_output(self) -> BinaryIO:
        path = self._output_file
        if path.exists() and not path.is_file():
            raise OctavoError(f"{path} must be a plain file, since a run resumes from it.")
        output = path.open("a+b")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(path.stat(), os.fstat(output.fileno())):
                return output
        output.close()
        raise OctavoError(f"Another batch is writing to {path}.")

    def _index_output(self) -> bool:
        """Whether it has lines to drop: failures, or the part of one that a kill cut short."""
        kept_bytes = end = self._output.seek(0)
        for number, data in enumerate(self._output, 1):
            end += len(data)
            if (line := self._answered_line(number, data)) and self._note(
                line, end - len(data), len(data)
            ):
                self.succeeded += 1
                kept_bytes += len(data)
        return kept_bytes < end

    def _answered_line(self, number: int, data: bytes) -> int | None:
        is_cut = not data.endswith(b"\n")
        data = data.removeprefix(b"\xef\xbb\xbf").strip().rstrip(b"\0")  # a power cut leaves zeros
        if not data or (is_cut and _RESULT_START.startswith(data[: len(_RESULT_START)])):
            return None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            result = msgspec.json.decode(data, type=_Result)
            if result.error and result.id.startswith(ID_PREFIX):
                return None
            query = "select line from requests where id = ?"
            if found := self._index.execute(query, [result.id]).fetchone():
                return None if is_cut else int(found[0])
        raise OctavoError(
            f"{self._output_file} cannot be resumed: its line {number} is not the result of a "
            f"request in {self._input_file} to this model. Move it away, or name another output."
        )

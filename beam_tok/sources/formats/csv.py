"""Reading CSV and TSV files with a header row. Every cell is text: `null`, `NA` and `007` stay as they are."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from beam_tok.sources.fields import match_key, may_be_absent, missing_field, missing_text, partition_of, text_fields
from beam_tok.sources.formats.base import (
    VALUES_ALWAYS_ALLOWED,
    BadFile,
    BadLayout,
    BadRecord,
    Format,
    MissingField,
    Record,
    Request,
    count_unquoted,
    invalid_text,
    most_values,
    read_lines,
    split_line,
    too_many_values,
)


class Escapes:
    """Prepares lines with an escape character for the csv module, which drops every escape character that it meets.

    As in Spark's output, the character escapes a quote, and inside quotes also itself. With `quotes: false` it also
    escapes a delimiter or a line end. Anywhere else it is doubled, so that C:\\dir keeps its backslash.
    """

    def __init__(self, escape: str, delimiter: str, *, quotes: bool) -> None:
        self._escape, self._quotes = escape, quotes
        mark, between = re.escape(escape), re.escape(delimiter)
        escaped = f'{mark}"' if quotes else rf'{mark}"{between}\r\n'
        self._in_cell = re.compile(f"{mark}[{escaped}]?")
        quoted = rf'(?<![^{between}]) ?"(?:[^"{mark}]++|{mark}.?|"")*"?'
        self._in_line = re.compile(rf'({quoted})|{mark}"?', re.S)

    def _doubled_if_alone(self, match: re.Match[str]) -> str:
        return match[0] if len(match[0]) > 1 else 2 * self._escape

    def _protected(self, match: re.Match[str]) -> str:
        return self._in_cell.sub(self._doubled_if_alone, match[1]) if match[1] else self._doubled_if_alone(match)

    def protect(self, line: str, *, starts_row: bool) -> str:
        """Double the escape characters that escape nothing. A line that doesn't start a row starts inside quotes."""
        if self._escape not in line:
            return line
        if not self._quotes:
            return self._in_cell.sub(self._doubled_if_alone, line)
        return (
            self._in_line.sub(self._protected, line)
            if starts_row
            else self._in_line.sub(self._protected, f'"{line}')[1:]
        )


HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 1 << 20
_BACKSLASH = ord("\\")  # searching for one byte is much faster than searching for two
_PLAIN_QUOTES = "If quotes are plain text here, set quotes: false."
_ESCAPED_QUOTES = "It has \\\" for a quote, as Spark writes by default. Set escape: '\\'."


class _Lines:
    """Feeds lines to the csv module, and tracks where the current row starts and what is wrong with its bytes."""

    def __init__(self, stream: IO[bytes], request: Request) -> None:
        self._request = request
        self._lines = self._split(stream)
        self._start: int | None = None
        self._cells = 0
        self.undecodable: UnicodeDecodeError | None = None
        self.escapes_quotes = False
        self.delimiter = ""  # set once the header is found
        self.escapes: Escapes | None = None

    def _split(self, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
        for offset, line in read_lines(stream, 0, None, self._request.max_record_size):
            if line is None:
                raise self._too_large(offset)
            for own_line in split_line(line, keepends=True):
                yield offset, own_line
                offset += len(own_line)

    def _too_large(self, offset: int) -> BadFile:
        return BadFile(f"at byte {offset:,} {self._request.too_large().problem} A stray quote can cause this too.")

    @property
    def start(self) -> int:
        return self._start or 0

    def begin_row(self) -> None:
        self._start = self.undecodable = None
        self._cells, self.escapes_quotes = 0, False

    def _count_cells(self, line: bytes, *, is_first: bool) -> None:
        """Add a line's cells to the row's count, and enforce the limit.

        Any line but a row's first starts inside quotes.
        """
        most, mark = most_values(self._request), self.delimiter.encode()[-1:]
        if escape := (self._request.source.escape or "").encode():
            line = line.replace(2 * escape, b"").replace(escape + b'"', b"")
        if self._request.source.quotes:
            self._cells += count_unquoted(line, mark, most, starts_quoted=not is_first)
        else:
            self._cells += line.count(mark)
        if self._cells > most:
            raise BadFile(f"at byte {self.start:,} {too_many_values(self._request).problem}")

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        offset, line = next(self._lines)
        if self._start is None:
            self._start = offset
        size = offset + len(line) - self._start
        if size > self._request.max_record_size:
            raise self._too_large(self._start)
        if size > VALUES_ALWAYS_ALLOWED and self.delimiter:
            self._count_cells(line, is_first=offset == self._start)
        if _BACKSLASH in line and b'\\"' in line:
            self.escapes_quotes = self._request.source.quotes and not self._request.source.escape
        try:
            text = line.decode()
        except UnicodeDecodeError as error:
            self.undecodable = error
            text = line.decode(errors="replace")  # only to find the row's end; the row is a bad record
        return self.escapes.protect(text, starts_row=offset == self._start) if self.escapes else text


def _dialect(line: str, delimiter: str, request: Request) -> dict[str, Any]:
    """Return the options for `csv.reader`. If the header has a space after each delimiter, such spaces are skipped."""
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if request.source.quotes else csv.QUOTE_NONE,
        "skipinitialspace": delimiter in ",;|" and line.count(f"{delimiter} ") == line.count(delimiter) > 0,
    }


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _check_above(above: list[str], header: list[str], dialect: dict[str, Any], request: Request) -> None:
    """Check the lines above the row that was taken for the header, and warn that they are skipped.

    If one of them has as many cells, it is the real header, and the later row merely has the field's name as a value.
    """
    for line in above:
        cells = next(csv.reader([line], **dialect))
        if (
            _count_filled(cells) == _count_filled(header) > 1
            and _dialect(line, dialect["delimiter"], request) == dialect
        ):
            problem = missing_text(request.source, cells)
            raise MissingField(f"{problem} If that line is a title and not the header, remove it.")
    request.warn(f"{request.span.file.path}: passed over {len(above)} line(s) above the header.")


def _find_header(lines: _Lines, request: Request) -> tuple[list[str], dict[str, Any]] | None:
    """Return the header and its dialect, or None for an empty file.

    The header is the first row that has the text field as a cell, with any of the usual delimiters.
    """
    usual = "\t" if request.span.file.format == "tsv" else ","
    delimiters = request.source.delimiter or usual + _DELIMITERS
    above: list[tuple[str, list[str]]] = []
    for whole_line in itertools.islice(lines, HEADER_WITHIN):
        line = whole_line[:_LONGEST_HEADER]
        dialects = [_dialect(line, delimiter, request) for delimiter in delimiters]
        readings = [(next(csv.reader([line], **dialect), []), dialect) for dialect in dialects]
        readings.sort(key=lambda reading: -len(reading[0]))
        for cells, dialect in readings:
            if any(match_key(field, tuple(cells)) for field in text_fields(request.source)):
                if lines.undecodable:
                    raise BadFile(invalid_text(lines.undecodable).problem)
                if above:
                    _check_above([line for line, _ in above], cells, dialect, request)
                return cells, dialect
        if _count_filled(readings[0][0]):
            above.append((line, readings[0][0]))
    if lines.undecodable:
        raise BadFile(invalid_text(lines.undecodable).problem)
    if above:
        likeliest = max((cells for _, cells in above[:5]), key=_count_filled)
        raise MissingField(missing_text(request.source, likeliest))
    if next(lines, None) is not None:
        raise BadFile(f"has no header in its first {HEADER_WITHIN} lines. Remove the empty lines at its start.")
    return None


def _check_header(header: list[str], request: Request) -> None:
    for field in request.wanted:
        key = match_key(field, tuple(header))
        if key is None and field in request.required and not may_be_absent(field, request.required[field], header):
            found = [*header, *partition_of(request.span.file.path)]
            raise MissingField(missing_field(field, request.required[field], found))
        if key is not None and header.count(key) > 1:
            raise BadFile(f'has two columns named "{key}". Rename one.')


def _record(cells: list[str], header: list[str], width: int, lines: _Lines) -> dict[str, str] | BadRecord:
    if len(cells) < width or any(cells[len(header) :]):
        problem = f"has {len(cells)} cells, but the header has {width}."
        if lines.escapes_quotes:
            return BadLayout("wrong_cell_count", f"{problem} {_ESCAPED_QUOTES}")
        fix = "Quote cells that hold the delimiter, set delimiter, or fetch the file again if it is cut."
        return BadRecord("wrong_cell_count", f"{problem} {fix}")
    if cells == header and width > 1:
        return BadRecord("repeated_header", "repeats the header. Remove that line.")
    return dict(zip(header, cells, strict=False))


def _bad_quotes(error: csv.Error, lines: _Lines, taken: int) -> BadRecord:
    problem = f"has a stray or unclosed quote ({error}). {_ESCAPED_QUOTES if lines.escapes_quotes else _PLAIN_QUOTES}"
    if "end of data" in str(error):  # the quote took in all later rows, so skipping would lose them uncounted
        raise BadFile(f"at byte {lines.start:,} {problem} If the file is cut, fetch it again.") from None
    if taken > 1:
        return BadLayout("invalid_quotes", f"{problem} The quote takes in {taken:,} lines.")
    return (BadLayout if lines.escapes_quotes else BadRecord)("invalid_quotes", problem)


def _joins_rows(cells: list[str]) -> bool:
    """Return whether each line of a TSV row would be a whole row if its quotes were read as plain text."""
    return all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).split("\n") if line.strip())


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # _Lines applies our own limit
    lines = _Lines(stream, request)
    if (found := _find_header(lines, request)) is None:
        return
    header, dialect = found
    _check_header(header, request)
    width = max(index for index, name in enumerate(header) if name) + 1
    lines.delimiter = dialect["delimiter"]
    may_join_rows = lines.delimiter == "\t"
    if escape := request.source.escape:
        lines.escapes = Escapes(escape, lines.delimiter, quotes=request.source.quotes)
    rows = csv.reader(lines, strict=True, escapechar=escape, **dialect)
    while True:
        lines.begin_row()
        lines_before = rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            yield lines.start, _bad_quotes(error, lines, rows.line_num - lines_before)
            continue
        if cells is None:
            return
        if may_join_rows and (taken := rows.line_num - lines_before) > 1 and _joins_rows(cells):
            may_join_rows = False  # one warning for a file
            request.warn(
                f"{request.span.file.path}: a quote in the row at byte {lines.start:,} makes one document of "
                f"{taken:,} lines that each look like a row. {_PLAIN_QUOTES}"
            )
        if lines.undecodable:
            yield lines.start, invalid_text(lines.undecodable)
        elif any(cell and not cell.isspace() for cell in cells):
            yield lines.start, _record(cells, header, width, lines)


CSV = Format("csv", (".csv",), read)
TSV = Format("tsv", (".tsv", ".tab"), read)

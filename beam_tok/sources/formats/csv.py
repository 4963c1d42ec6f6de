"""CSV and TSV with a header row. Every cell is text: `null`, `NA` and `007` stay as they are."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from beam_tok.sources.fields import match_key, missing_field
from beam_tok.sources.formats.base import BadFile, BadRecord, Format, MissingField, Record, Request, invalid_text
from beam_tok.sources.formats.lines import read_lines

HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 1 << 20


class _Lines:
    """Feeds the csv module, keeping track of where the current row starts and what is wrong with its bytes."""

    def __init__(self, stream: IO[bytes], request: Request) -> None:
        self._request = request
        self._lines = self._split(stream)
        self._start: int | None = None
        self.undecodable: UnicodeDecodeError | None = None

    def _split(self, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
        for offset, line in read_lines(stream, 0, None, self._request.max_record_size):
            if line is None:
                raise self._too_large(offset)
            for part in line.splitlines(keepends=True):
                yield offset, part
                offset += len(part)

    def _too_large(self, offset: int) -> BadFile:
        return BadFile(f"at byte {offset:,} {self._request.too_large().problem} A stray quote can cause this too.")

    @property
    def start(self) -> int:
        return self._start or 0

    def begin_row(self) -> None:
        self._start = self.undecodable = None

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        offset, line = next(self._lines)
        if self._start is None:
            self._start = offset
        if offset + len(line) - self._start > self._request.max_record_size:
            raise self._too_large(self._start)
        try:
            return line.decode()
        except UnicodeDecodeError as error:
            self.undecodable = error
            return line.decode(errors="replace")  # only to find the row's end; the row is a bad record


def _rows(lines: Iterator[str] | list[str], delimiter: str, request: Request, *, strict: bool) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if request.source.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict)


def _find_header(lines: _Lines, request: Request) -> tuple[list[str], str] | None:
    """The header is the first row that names the text field; the delimiter is the one that shows it."""
    usual = "\t" if request.span.file.format == "tsv" else ","
    delimiters = request.source.delimiter or usual + _DELIMITERS
    above: list[list[str]] = []
    for line in itertools.islice(lines, HEADER_WITHIN):
        readings = [(next(_rows([line[:_LONGEST_HEADER]], d, request, strict=False), []), d) for d in delimiters]
        readings.sort(key=lambda reading: -len(reading[0]))
        for cells, delimiter in readings:
            if any(match_key(field, tuple(cells)) for field in request.source.text_field):
                if lines.undecodable:
                    raise BadFile(invalid_text(lines.undecodable).problem)
                if above:
                    request.warn(f"{request.span.file.path}: passed over {len(above)} line(s) above the header.")
                return cells, delimiter
        if any(cell.strip() for cell in readings[0][0]):
            above.append(readings[0][0])
    if lines.undecodable:
        raise BadFile(invalid_text(lines.undecodable).problem)
    if above:
        likeliest = max(above[:5], key=lambda cells: sum(map(bool, cells)))
        raise MissingField(missing_field(request.source.text_field[0], "text_field", likeliest))
    return None


def _check_header(header: list[str], request: Request) -> None:
    for field in request.wanted:
        key = match_key(field, tuple(header))
        if key is None and field in request.required:
            raise MissingField(missing_field(field, request.required[field], header))
        if key is not None and header.count(key) > 1:
            raise BadFile(f'has two columns named "{key}". Rename one.')


def _record(cells: list[str], header: list[str], width: int) -> dict[str, str] | BadRecord:
    if len(cells) < width or any(cells[len(header) :]):
        return BadRecord(
            "wrong_cell_count",
            f"has {len(cells)} cells, but the header has {width}. Quote cells that hold the delimiter, "
            "set delimiter, or fetch the file again if it is cut.",
        )
    if cells == header and width > 1:
        return BadRecord("repeated_header", "repeats the header. Remove that line.")
    return dict(zip(header, cells, strict=False))


def read(stream: IO[bytes], request: Request) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # _Lines applies our own limit
    lines = _Lines(stream, request)
    if (found := _find_header(lines, request)) is None:
        return
    header, delimiter = found
    _check_header(header, request)
    width = max(index for index, name in enumerate(header) if name) + 1
    rows = _rows(lines, delimiter, request, strict=True)
    while True:
        lines.begin_row()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            problem = f"has a stray or unclosed quote ({error}). If quotes are plain text here, set quotes: false."
            if "end of data" in str(error):  # it swallowed all later rows, so skipping would lose them uncounted
                raise BadFile(f"at byte {lines.start:,} {problem} If the file is cut, fetch it again.") from None
            yield lines.start, BadRecord("invalid_quotes", problem)
            continue
        if cells is None:
            return
        if lines.undecodable:
            yield lines.start, invalid_text(lines.undecodable)
        elif any(cell and not cell.isspace() for cell in cells):
            yield lines.start, _record(cells, header, width)


CSV = Format("csv", (".csv",), read)
TSV = Format("tsv", (".tsv", ".tab"), read)

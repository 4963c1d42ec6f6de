"""The inspect command: an output's summary, one row, a document, or the places of a text."""

import dataclasses
import json
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from beam_tok.cli.terminal import print_heading, print_line, progress_bar
from beam_tok.errors import ConfigError, counted, listed, one_line, printable

if TYPE_CHECKING:
    from beam_tok.tools.inspect.decoding import Decoder, TokenSpan
    from beam_tok.tools.inspect.output import InspectedOutput
    from beam_tok.tools.inspect.rows import Document, Piece, Row
    from beam_tok.tools.inspect.search import Match, Search

NO_MATCH = 3  # with grep's 1, a script would take a damaged output for a clean one
_LIMIT = 20
_COLOURS = ("cyan", "magenta")


class _Frame(NamedTuple):
    """A text to print, with the lines above and below it."""

    title: str
    text: str
    end: str


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--row", type=int, metavar="N", help="Show this row as text. The first row is 0, and the last is -1.")
@click.option("--document", metavar="ID", help="Show every document that has this id.")
@click.option(
    "--grep",
    metavar="TEXT",
    help=f"Find the documents and rows that contain this text. Exits with status {NO_MATCH} if there is no match.",
)
@click.option(
    "--limit",
    type=int,
    metavar="N",
    help=f"With --grep, the number of matches to show. All matches are counted. Default: {_LIMIT}.",
)
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="With --grep, the number of workers. Default: one per core."
)
@click.option(
    "--split",
    metavar="NAME",
    help="The split to look in: train or validation. Default: train for --row, otherwise both.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def inspect(
    directory: str,
    row: int | None,
    document: str | None,
    grep: str | None,
    limit: int | None,
    workers: int | None,
    split: str | None,
    as_json: bool,
) -> int:
    """Show an output's rows or documents, or search its text.

    Without options, this command prints the summary of the run that wrote DIR.
    """
    asked = [flag for flag, value in (("--row", row), ("--document", document), ("--grep", grep)) if value is not None]
    if len(asked) > 1:
        raise ConfigError(f"Give {asked[0]} or {asked[1]}, not both.")
    if split and not asked:
        raise ConfigError("--split goes with --row, --document or --grep. The summary shows every split.")
    if grep is None and (limit, workers) != (None, None):
        raise ConfigError("--limit and --workers go with --grep.")
    from beam_tok.tools.inspect.output import InspectedOutput

    output = InspectedOutput.at(directory)
    if grep is not None:
        return _show_matches(
            output, grep, as_json, split=split, limit=_LIMIT if limit is None else limit, workers=workers
        )
    if row is not None:
        _show_row(output, split or "train", row, as_json)
    elif document is not None:
        _show_documents(output, document, split, as_json)
    else:
        _show_summary(output, as_json)
    return 0


def _print_json(value: Any) -> None:
    """Print JSON in ASCII only, so that every control character is escaped."""
    click.echo(json.dumps(value, ensure_ascii=True))


def _show_summary(output: "InspectedOutput", as_json: bool) -> None:
    from beam_tok.cli.summary import print_summary

    output.check_quickly()
    if as_json:
        _print_json(output.manifest.model_dump(mode="json"))
        return
    print_summary(output.manifest)
    if output.manifest.tokenizer:
        print_line(f"Packing: {output.manifest.pack}")


def _show_row(output: "InspectedOutput", split: str, number: int, as_json: bool) -> None:
    from beam_tok.tools.inspect.rows import read_row

    decoder = output.decoder
    row = read_row(output, split, number)
    if as_json:
        pieces = [_piece_as_json(piece, decoder) for piece in row.pieces]
        place = {"split": split, "row": row.number, "shard": row.shard}
        ids = {"input_ids": row.input_ids, "loss_mask": row.loss_mask, "labels": row.labels}
        _print_json({**place, **ids, "padding": row.padding, "pieces": pieces})
    else:
        _print_row(row, decoder)


def _inner(spans: list["TokenSpan"]) -> list["TokenSpan"]:
    return [span for span in spans if span.role not in ("bos", "eos")]


def _piece_as_json(piece: "Piece", decoder: "Decoder") -> dict[str, Any]:
    return {
        "id": piece.id,
        "source": piece.source,
        "offset": piece.offset,
        "length": piece.length,
        "document_length": len(piece.document),
        "next_row": piece.next_row,
        "text": "".join(span.text for span in _inner(decoder.spans(piece.document, piece.offset, piece.end))),
        "controls": decoder.control_places(piece.document[piece.offset : piece.end]),
    }


def _print_row(row: "Row", decoder: "Decoder") -> None:
    held = f"{len(row.input_ids):,} tokens from {counted(len({piece.index for piece in row.pieces}), 'document')}"
    print_heading(f"Row {row.number} of {row.split}: {held}, in {row.shard}")
    _print_frames([_piece_frame(piece, decoder) for piece in row.pieces])
    if row.padding:
        print_line()
        print_line(f"Padding: {row.padding:,} × {decoder.reference.token(row.input_ids[-1])}")


def _piece_frame(piece: "Piece", decoder: "Decoder") -> _Frame:
    """Return a piece in its frame. BOS and EOS go on the frame, unless their loss has to be shown in the text."""
    from beam_tok.tools.inspect.decoding import marked

    spans, whole = decoder.spans(piece.document, piece.offset, piece.end, piece.loss), len(piece.document)
    part = counted(whole, "token")
    if piece.length < whole:
        part = f"tokens {piece.offset + 1:,} to {piece.end:,} of {whole:,}"
    title = f"{_quoted(piece.id)} from {piece.source}, {part}"
    if piece.loss is not None:
        title, end = f"{title}, {piece.with_loss:,} with loss", "ends"
    else:
        title += f" {spans[0].text}" if spans[0].role == "bos" else ""
        end, spans = spans[-1].text if spans[-1].role == "eos" else "ends without EOS", _inner(spans)
    text = marked(spans, shows_loss=piece.loss is not None)
    return _Frame(title, text, end if piece.next_row is None else f"continues in row {piece.next_row}")


def _show_documents(output: "InspectedOutput", id: str, split: str | None, as_json: bool) -> None:
    from beam_tok.tools.inspect.rows import find_documents

    documents = list(find_documents(output, id, split))
    if not documents:
        may_be_dropped = output.manifest.totals.dropped and not output.settings.save_dropped
        raise ConfigError(
            f"{output.folder.url} has no document {_quoted(id)}{f' in {split}' if split else ''}. "
            f"To see some of its ids, use --row 0.{' The run may have dropped it.' if may_be_dropped else ''}"
        )
    if as_json:
        _print_json([dataclasses.asdict(document) for document in documents])
        return
    print_heading(f"{counted(len(documents), 'document')} with this id")
    _print_frames([_document_frame(document, output) for document in documents])


def _document_frame(document: "Document", output: "InspectedOutput") -> _Frame:
    import numpy as np

    from beam_tok.tools.inspect.decoding import TokenSpan, marked

    ids, mask = np.array(document.input_ids, np.int32), document.loss_mask
    is_masked = mask is not None and not all(mask)
    if is_masked:
        spans = output.decoder.spans(ids, 0, len(ids), np.array(mask))
    else:
        spans = output.decoder.inner_spans(ids) if len(ids) else [TokenSpan(document.text, [])]
    kept = "".join(f", {name} {_quoted(value)}" for name, value in document.columns.items())
    title = f"{_quoted(document.id)} from {document.source}{kept}"
    return _Frame(title, marked(spans, shows_loss=mask is not None), _size_and_place(document))


def _size_and_place(document: "Document") -> str:
    if document.split is None:
        return _place(document)
    learned = "" if document.loss_mask is None else f", {sum(document.loss_mask):,} with loss,"
    return f"{counted(len(document.input_ids), 'token')}{learned} {_place(document)}"


def _place(found: "Document | Match") -> str:
    if found.split is None:
        return f"{f'dropped as {found.dropped}, ' if found.dropped else ''}saved in {found.file}"
    return f"in row{'s' * (len(found.rows) > 1)} {listed(found.rows, 10)} of {found.split}, in {found.file}"


def _show_matches(output: "InspectedOutput", text: str, as_json: bool, **options: Any) -> int:
    from beam_tok.tools.inspect.search import search

    with progress_bar("Searching") as on_progress:
        found = search(output, text, on_progress=on_progress, **options)
    totals = {name: found.total(name) for name in ("matches", "documents")}
    if as_json:
        _print_json(totals | dataclasses.asdict(found))
    else:
        _print_matches(found, **totals)
    return 0 if totals["matches"] else NO_MATCH


def _print_matches(found: "Search", matches: int, documents: int) -> None:
    total = f"{matches:,} match{'es' * (matches != 1)} in {counted(documents, 'document')}"
    by_folder = ", ".join(f"{own['matches']:,} in {folder}/" for folder, own in found.counts.items())
    print_heading(f"{total}: {by_folder or 'the output does not contain this text'}")
    if not found.decoded:
        print_line("The tokenizer drops all of this text, so the shards can't show whether the source had it.")
    elif found.decoded != found.text:
        print_line(f"The tokenizer turns this text into {_quoted(found.decoded)}, so that counts as a match too.")
    _print_frames(list(map(_match_frame, found.shown)))
    if 0 < len(found.shown) < matches:
        print_line()
        print_line(f"Showing the first {len(found.shown):,} of {matches:,} matches. To see more, raise --limit.")


def _match_frame(match: "Match") -> _Frame:
    from beam_tok.tools.inspect.decoding import marked_match

    title = f"{_quoted(match.id)} from {match.source}, at character {match.start + 1:,}"
    return _Frame(title, marked_match(match.before, match.text, match.after), _place(match))


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _print_frames(frames: list[_Frame]) -> None:
    from beam_tok.tools.inspect.decoding import KEYS

    if keys := [key for key in KEYS if any(key[0] in frame.text for frame in frames)]:
        print_line("; ".join(keys))
    for number, frame in enumerate(frames):
        _print_framed(*frame, _COLOURS[number % 2])


def _print_framed(title: str, text: str, end: str, colour: str) -> None:
    """Print a text with the frame before every line, so that no text can be mistaken for a boundary."""
    lines = printable(text).removesuffix("\n").split("\n")
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - 2, 20)
        lines = [part for line in lines for part in textwrap.wrap(line, width) or [""]]
    top, bottom = (one_line(label) for label in (f"┌ {title}", f"└ {end}"))
    side = click.style("│", fg=colour)
    click.secho(f"\n{top}", fg=colour, bold=True)
    click.echo("\n".join(f"{side} {line}" for line in lines))
    click.secho(bottom, fg=colour, bold=True)

"""The inspect command: an output's summary, one row, or a document."""

import dataclasses
import json
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import click

from beam_tok.cli.terminal import print_line
from beam_tok.errors import ConfigError, listed
from beam_tok.wording import counted, one_line, printable

if TYPE_CHECKING:
    from beam_tok.inspection.decoding import Decoder, TokenSpan
    from beam_tok.inspection.documents import Document
    from beam_tok.inspection.output import Output
    from beam_tok.inspection.rows import Piece, Row

_COLOURS = ("cyan", "magenta")


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--row", type=int, metavar="N", help="Decode this row. The first is 0, and the last -1.")
@click.option("--document", metavar="ID", help="Show every document that has this id.")
@click.option("--split", metavar="NAME", help="train or validation. Default: train for --row, both for --document.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def inspect(directory: str, row: int | None, document: str | None, split: str | None, as_json: bool) -> None:
    """Show an output's summary, a row with its boundaries, or a document."""
    if row is not None and document is not None:
        raise ConfigError("Give --row or --document, not both.")
    if split and row is None and document is None:
        raise ConfigError("--split goes with --row or --document. The summary shows every split.")
    from beam_tok.inspection.output import Output

    output = Output(directory)
    if row is not None:
        _show_row(output, split or "train", row, as_json)
    elif document is not None:
        _show_documents(output, document, split, as_json)
    else:
        _show_summary(output, as_json)


def _print_json(value: Any) -> None:
    """All ASCII, so that a control character of any kind is escaped."""
    click.echo(json.dumps(value, ensure_ascii=True))


def _show_summary(output: "Output", as_json: bool) -> None:
    from beam_tok.cli.summary import print_summary

    output.check_quickly()
    if as_json:
        _print_json(output.manifest.model_dump(mode="json"))
        return
    print_summary(output.manifest)
    if output.manifest.tokenizer:
        print_line(f"Packing: {output.manifest.pack}")


def _show_row(output: "Output", split: str, number: int, as_json: bool) -> None:
    from beam_tok.inspection.rows import read_row

    decoder = output.decoder
    row = read_row(output, split, number)
    if as_json:
        pieces = [_piece_as_json(piece, decoder) for piece in row.pieces]
        place = {"split": split, "row": row.number, "shard": row.shard}
        _print_json({**place, "input_ids": row.input_ids, "padding": row.padding, "pieces": pieces})
    else:
        _print_row(row, decoder)


def _text(spans: list["TokenSpan"]) -> str:
    return "".join(span.text for span in spans if span.role == "text")


def _piece_as_json(piece: "Piece", decoder: "Decoder") -> dict[str, Any]:
    return {
        "id": piece.id,
        "source": piece.source,
        "offset": piece.offset,
        "length": piece.length,
        "document_length": len(piece.document),
        "next_row": piece.next_row,
        "text": _text(decoder.spans(piece.document, piece.offset, piece.end)),
    }


def _print_row(row: "Row", decoder: "Decoder") -> None:
    held = f"{len(row.input_ids):,} ids from {counted(len({piece.index for piece in row.pieces}), 'document')}"
    click.secho(one_line(f"Row {row.number} of {row.split}: {held}, in {row.shard}"), bold=True)
    for number, piece in enumerate(row.pieces):
        spans, whole = decoder.spans(piece.document, piece.offset, piece.end), len(piece.document)
        part = counted(whole, "token")
        if piece.length < whole:
            part = f"tokens {piece.offset + 1:,} to {piece.end:,} of {whole:,}"
        start = f" {spans[0].text}" if spans[0].role == "bos" else ""
        if piece.next_row is not None:
            end = f"goes on in row {piece.next_row}"
        else:
            end = spans[-1].text if spans[-1].role == "eos" else "ends without EOS"
        title = f"{_quoted(piece.id)} from {piece.source}, {part}{start}"
        _print_framed(title, _text(spans), end, _COLOURS[number % 2])
    if row.padding:
        print_line()
        print_line(f"Padding: {row.padding:,} × {decoder.reference.token(row.input_ids[-1])}")


def _show_documents(output: "Output", id: str, split: str | None, as_json: bool) -> None:
    from beam_tok.inspection.documents import find_documents

    documents = list(find_documents(output, id, split))
    if not documents:
        may_be_dropped = output.manifest.totals.dropped and not output.manifest.config.get("save_dropped")
        raise ConfigError(
            f"{output.folder.url} has no document {_quoted(id)}{f' in {split}' if split else ''}. "
            f"--row 0 shows what its ids look like.{' The run may have dropped it.' if may_be_dropped else ''}"
        )
    if as_json:
        _print_json([dataclasses.asdict(document) for document in documents])
        return
    click.secho(f"{counted(len(documents), 'document')} with this id", bold=True)
    for number, document in enumerate(documents):
        kept = "".join(f", {name} {_quoted(value)}" for name, value in document.columns.items())
        title = f"{_quoted(document.id)} from {document.source}{kept}"
        _print_framed(title, document.text, _whereabouts(document), _COLOURS[number % 2])


def _whereabouts(document: "Document") -> str:
    if document.split is None:
        return f"{f'dropped as {document.dropped}, ' if document.dropped else ''}saved in {document.file}"
    rows = f"row{'s' * (len(document.rows) > 1)} {listed(document.rows, 10)}"
    return f"{counted(len(document.input_ids), 'token')} in {rows} of {document.split}, in {document.file}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _print_framed(title: str, text: str, end: str, colour: str) -> None:
    """Every line of the text starts with the frame, so that no text can pass for a boundary."""
    lines = printable(text).removesuffix("\n").split("\n")
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - 2, 20)
        lines = [part for line in lines for part in textwrap.wrap(line, width) or [""]]
    top, bottom = (one_line(label) for label in (f"┌ {title}", f"└ {end}"))
    side = click.style("│", fg=colour)
    click.secho(f"\n{top}", fg=colour, bold=True)
    click.echo("\n".join(f"{side} {line}" for line in lines))
    click.secho(bottom, fg=colour, bold=True)

"""The report command."""

import click

from beam_tok.cli.terminal import print_line
from beam_tok.storage.secrets import redact_urls


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--to", default="report.html", metavar="FILE.html", help="A file or URL. Default: report.html.")
@click.option("--rows", default=4, metavar="N", help="Sample rows. Default: 4. With 0, no document's text is shown.")
def report(directory: str, to: str, rows: int) -> None:
    """Write one HTML page about an output, to pass around. It needs no network."""
    from beam_tok.report import write_report

    write_report(directory, to, rows=rows)
    print_line(f"Wrote {redact_urls(to)}")

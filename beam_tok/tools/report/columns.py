"""Summarizing the written documents' columns for the report: a histogram of each numeric one, and the top domains.

The columns are read from the shards, or from the saved documents if there are no tokens. Memory is bounded because a
large output is sampled by whole files.
"""

import math
import random
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Ints
from beam_tok.curation.steps.blocklist import hosts_of, is_valid_host
from beam_tok.output.folder import DOCUMENTS
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.output.parquet import own_columns, usage_columns
from beam_tok.output.reader import Output

SAMPLED_DOCUMENTS = 1_000_000  # about this many are read, in at most so many files
SAMPLED_FILES = 500
MOST_COLUMNS = 20
MOST_DOMAINS = 20
_MOST_BINS = 24
_OUTLYING = 5  # if all values span this many times the middle 98%, the outer bins collect the rest

Floats = NDArray[np.float64]


class Bin(NamedTuple):
    label: str  # its lower edge
    span: str  # its values, in words
    by_source: dict[str, int]

    @property
    def documents(self) -> int:
        return sum(self.by_source.values())


class Distribution(NamedTuple):
    column: str
    missing: int  # documents whose value is null, NaN or infinite
    statistics: dict[str, str]  # empty, as the bins are, if no document has a value
    bins: list[Bin]
    has_outliers: bool = False


class Domain(NamedTuple):
    name: str
    documents: int
    tokens: int


class Domains(NamedTuple):
    column: str
    top: list[Domain]
    distinct: int
    missing: int  # documents without a URL that has a valid host


class ColumnSummary(NamedTuple):
    """What the files that were read hold. A document that is written several times counts each time."""

    files_read: int
    files: int
    documents: int
    tokens: int
    distributions: list[Distribution]
    more_columns: int  # numeric ones past the limit
    domains: Domains | None


def summarize_columns(output: Output) -> ColumnSummary | None:
    """Return the summary, or None if the output has neither a numeric column nor one of URLs."""
    files: Sequence[StoredFile] = output.manifest.shards or output.files_in(DOCUMENTS)
    numeric, url = _find_columns(output.schema_of(files[0])) if files else ([], None)
    if not (numeric or url):
        return None
    shown, names = numeric[:MOST_COLUMNS], list(output.manifest.sources)
    sample = _sample(files, output.manifest.totals.documents_written)
    table = pa.concat_tables(output.folder.each(lambda stored: _read(output, stored, names, shown, url), sample))
    sources = table["_source"].to_numpy()
    return ColumnSummary(
        files_read=len(sample),
        files=len(files),
        documents=len(table),
        tokens=pc.sum(table["_tokens"]).as_py(),
        distributions=[distribution(column, table[column].to_numpy(), sources, names) for column in shown],
        more_columns=len(numeric) - len(shown),
        domains=_domains(url, table) if url else None,
    )


def _find_columns(schema: pa.Schema) -> tuple[list[str], str | None]:
    """Return the user's numeric columns, with floats first, and the column of URLs, such as `url` or `meta.url`."""
    ours = {*own_columns(schema), *usage_columns(schema)}
    types = {field.name: getattr(field.type, "value_type", field.type) for field in schema if field.name not in ours}
    numeric = [name for fits in (pa.types.is_floating, pa.types.is_integer) for name in types if fits(types[name])]
    urls = [name for name in types if types[name] == pa.string() and name.lower().rpartition(".")[2] == "url"]
    return numeric, min(urls, key=len, default=None)


def _sample(files: Sequence[StoredFile], documents: int) -> list[StoredFile]:
    """Cut the list of files into equal runs and draw one file from each, so that the sample spans the corpus."""
    count = min(len(files), SAMPLED_FILES, math.ceil(len(files) * SAMPLED_DOCUMENTS / max(documents, 1)))
    edges, rng = [number * len(files) // count for number in range(count + 1)], random.Random(0)
    return [files[rng.randrange(start, end)] for start, end in pairwise(edges)]


def _read(output: Output, stored: StoredFile, sources: list[str], numeric: list[str], url: str | None) -> pa.Table:
    """Return a row for each of a file's documents, with its numbers, its domain, its tokens and its source's index."""
    wanted = [*numeric, *filter(None, [url])]
    if isinstance(stored, Shard):
        rows = output.read_columns(stored, ["sources", "doc_indices", "seq_lengths", *wanted])
        with output.reading(stored):
            pieces = pa.table({name: pc.list_flatten(rows[name]) for name in rows.column_names})
        _, firsts, document = np.unique(pieces["doc_indices"].to_numpy(), return_index=True, return_inverse=True)
        table, tokens = pieces.take(firsts), np.bincount(document, pieces["seq_lengths"].to_numpy())
    else:
        table = output.read_columns(stored, ["source", *wanted])
        tokens = np.zeros(len(table), np.int64)
    columns = {name: table[name].cast(pa.float64(), safe=False) for name in numeric}
    if url:
        hosts = hosts_of(table[url].combine_chunks().cast(pa.large_string()).fill_null(""))
        columns["_domain"] = pc.if_else(is_valid_host(hosts), pc.replace_substring_regex(hosts, r"^www\.", ""), None)
    source = pc.index_in(table["sources" if isinstance(stored, Shard) else "source"], pa.array(sources))
    return pa.table(columns | {"_source": source.fill_null(0), "_tokens": tokens.astype(np.int64)})


def _domains(column: str, table: pa.Table) -> Domains:
    known = table.select(["_domain", "_tokens"]).drop_null()
    sums = known.group_by("_domain").aggregate([([], "count_all"), ("_tokens", "sum")])
    top = sums.sort_by([("count_all", "descending"), ("_domain", "ascending")])[:MOST_DOMAINS]
    domains = [Domain(row["_domain"], row["count_all"], row["_tokens_sum"]) for row in top.to_pylist()]
    return Domains(column, domains, len(sums), len(table) - len(known))


def distribution(column: str, values: Floats, sources: Ints, names: Sequence[str]) -> Distribution:
    """Return a column's histogram and percentiles. `sources` holds each value's index in `names`."""
    is_finite = np.isfinite(values)
    missing, values, sources = int((~is_finite).sum()), values[is_finite], sources[is_finite]
    if not len(values):
        return Distribution(column, missing, {}, [])
    least, p1, p10, median, p90, p99, most = np.percentile(values, [0, 1, 10, 50, 90, 99, 100], method="inverted_cdf")
    figures = {
        "Min": least,
        "p10": p10,
        "Median": median,
        "p90": p90,
        "Max": most,
        "Mean": (values / len(values)).sum(),
    }

    # Decimals give round edges, and their differences don't overflow.
    low, high, inner_low, inner_high = (Decimal(str(value)) for value in (least, most, p1, p99))
    has_outliers = 0 < _OUTLYING * (inner_high - inner_low) < high - low
    are_whole = bool((values == np.round(values)).all())
    starts, step = _bin_starts(*((inner_low, inner_high) if has_outliers else (low, high)), are_whole=are_whole)
    places = np.searchsorted([float(start) for start in starts[1:]], values, side="right")
    counts = np.bincount(places * len(names) + sources, minlength=len(starts) * len(names)).reshape(len(starts), -1)
    bins = []
    for start, own in zip(starts, counts.tolist(), strict=True):
        first, end = low if start == starts[0] else start, start + step
        if start == starts[-1]:
            span = _span(first, high)
        else:
            span = _span(first, end - 1) if are_whole else f"{_exact(first)} to under {_exact(end)}"
        bins.append(Bin(_exact(start), span, {name: number for name, number in zip(names, own, strict=True) if number}))
    return Distribution(column, missing, {name: _short(x) for name, x in figures.items()}, bins, has_outliers)


def _bin_starts(low: Decimal, high: Decimal, *, are_whole: bool) -> tuple[list[Decimal], Decimal]:
    """Return the lower edges of bins that cover the range, and their width, which is 1, 2 or 5 times a power of ten."""
    if low == high:
        return [low], Decimal(1)
    least = max((high - low) / _MOST_BINS, Decimal(are_whole))
    step = next(step for digit in (1, 2, 5, 10) if (step := Decimal(digit).scaleb(least.adjusted())) >= least)
    # A fraction's highest value, such as a probability of 1, joins the bin below it.
    end = math.floor(high / step) + 1 if are_whole else math.ceil(high / step)
    return [number * step for number in range(math.floor(low / step), end)], step


def _span(low: Decimal, high: Decimal) -> str:
    return _exact(low) if low == high else f"{_exact(low)} to {_exact(high)}"


def _exact(number: Decimal) -> str:
    return f"{float(number):,.12g}"


def _short(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:.4g}"

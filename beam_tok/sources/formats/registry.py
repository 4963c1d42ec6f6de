"""The formats, and what a file's name says about it. A new format is one module and one entry here."""

from beam_tok.sources.formats import arrow, csv, json, jsonl, parquet, text

_ALL = (jsonl.FORMAT, json.FORMAT, parquet.FORMAT, arrow.FORMAT, csv.CSV, csv.TSV, text.FORMAT)
FORMATS = {format.name: format for format in _ALL}

_BY_SUFFIX = {suffix: format.name for format in _ALL for suffix in format.suffixes}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}


def _split_suffix(name: str) -> tuple[str, str]:
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix) if stem else (name, "")


def describe_name(name: str) -> tuple[str, str | None, str]:
    """Return a file name's extension (such as `.jsonl.gz`), its format if known, and its compression."""
    stem, last = _split_suffix(name.lower())
    if last not in _COMPRESSIONS:
        return last, _BY_SUFFIX.get(last), "none"
    inner = _split_suffix(stem)[1]
    return inner + last, _BY_SUFFIX.get(inner), _COMPRESSIONS[last]

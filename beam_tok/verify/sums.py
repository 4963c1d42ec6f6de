"""Whether the manifest's numbers add up, among themselves and with what the files hold."""

from collections import Counter
from collections.abc import Iterator, Sequence

from beam_tok.blocks import Counts
from beam_tok.inspection.output import Output
from beam_tok.shards.manifest import Manifest, Shard, SourceReport, SourceTotals
from beam_tok.shards.receipts import totals_of
from beam_tok.verify.files import SAVED
from beam_tok.verify.findings import differences

_DROPS_AFTER_SAVING = ("not_in_mix", "no_tokens", "tail")


def manifest_faults(manifest: Manifest) -> Iterator[str]:
    parts: dict[str, SourceTotals] = {f"sources.{name}": source for name, source in manifest.sources.items()}
    for name, part in {**parts, "totals": manifest.totals}.items():
        came, went = part.documents_read + part.documents_repeated, part.documents_written + sum(part.dropped.values())
        if came != went:
            yield f"{name}: {came:,} documents were read or repeated, but {went:,} were written or dropped"
    sums = {key: _added([getattr(part, key) for part in parts.values()]) for key in SourceTotals.model_fields}
    yield from _under("totals, summed over the sources", differences(sums, dict(manifest.totals)))
    if manifest.tokenizer:
        yield from _under("totals, summed over the shards", differences(_sums(manifest.shards), dict(manifest.totals)))
    for split in sorted({*manifest.splits, *(shard.split for shard in manifest.shards)}):
        sums = _sums([shard for shard in manifest.shards if shard.split == split])
        stated = dict(manifest.splits[split]) if split in manifest.splits else {}
        yield from _under(f"splits.{split}, summed over its shards", differences(sums, stated))


def content_faults(output: Output, counts: Counts, *, has_own_steps: bool) -> Iterator[str]:
    """`counts` are those of all files. A user's own steps may drop documents that the saved ones don't show."""
    manifest = output.manifest
    for name in sorted({*manifest.sources, *(source for source, _ in counts)}):
        source, held = manifest.sources.get(name, SourceReport()), totals_of(+counts, name)
        stated = dict(source) | {f"dropped.{reason}": number for reason, number in source.dropped.items()}
        found: dict[str, object] = {"documents_written": counts[name, SAVED]}
        if manifest.tokenizer:
            found = {key: held[key] for key in ("documents_written", "documents_cut", "tokens", "lengths")}
        if source.tokens_reached is not None:
            found["tokens_reached"] = counts[name, "train_tokens"]
        if not has_own_steps:
            found |= {f"dropped.{reason}": number for reason, number in held["dropped"].items()}
        if not has_own_steps and output.settings.save_documents is True:
            later_drops = sum(source.dropped.get(reason, 0) for reason in _DROPS_AFTER_SAVING)
            found["the number of saved documents"] = counts[name, SAVED]
            stated["the number of saved documents"] = source.documents_written + later_drops - source.documents_repeated
        yield from _under(f"sources.{name}, counted in the files", differences(found, stated))


def _sums(shards: Sequence[Shard]) -> dict[str, object]:
    keys = {"documents_written": "documents", "tokens": "tokens", "padding": "padding", "sequences": "rows"}
    return {total: sum(getattr(shard, key) for shard in shards) for total, key in keys.items()}


def _added(values: list) -> object:
    if values and isinstance(values[0], dict):
        return dict(sum(map(Counter, values), Counter()))
    return sum(values)


def _under(heading: str, faults: list[str]) -> list[str]:
    return [f"{heading}: {fault}" for fault in faults]

"""Figures for each language, made from the blocks' counts, and a warning when the steps single a language out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from beam_tok.block import BY_LANGUAGE, DROPPED, LANGUAGE, LEFT_OUT, WHERE, Counts
from beam_tok.errors import listed
from beam_tok.languages import label_of
from beam_tok.output.manifest import LanguageTotals

# Under these reasons, the user chose to leave a language out.
_CHOSEN = (LANGUAGE, WHERE + LANGUAGE, f"repeat_{LANGUAGE}", *LEFT_OUT)
# A language is singled out if it keeps at most a quarter of what it would at the other languages' rate. If that would
# be fewer than four documents, chance could explain it.
_HARSHER_BY = 4


def language_totals(counts: Counts) -> dict[str, LanguageTotals]:
    """Return the figures for each language, the largest first. All spellings of a language count together."""
    by_label: dict[str, Counter[str]] = defaultdict(Counter)
    for (_, name), number in counts.items():
        if name.startswith(BY_LANGUAGE):
            label, _, own = name.removeprefix(BY_LANGUAGE).rpartition("\t")
            by_label[label_of(label)][own] += number
    totals = {label: _totals(numbers) for label, numbers in sorted(by_label.items())}
    return dict(sorted(totals.items(), key=lambda item: (-item[1].bytes_written, -item[1].documents_read)))


def _totals(numbers: Counter[str]) -> LanguageTotals:
    dropped = {name.removeprefix(DROPPED): n for name, n in sorted(numbers.items()) if name.startswith(DROPPED)}
    bytes_per_token = round(numbers["bytes_written"] / numbers["tokens"], 3) if numbers["tokens"] else None
    return LanguageTotals.model_validate({**numbers, "dropped": dropped, "bytes_per_token": bytes_per_token})


def language_warnings(languages: Mapping[str, LanguageTotals]) -> Iterator[str]:
    """Yield one warning that names the languages of which the steps keep far less than of the others."""
    drops = {
        label: Counter({reason: n for reason, n in own.dropped.items() if reason not in _CHOSEN})
        for label, own in languages.items()
    }
    judged = {
        label: own.documents_read - sum(own.dropped.get(reason, 0) for reason in _CHOSEN)
        for label, own in languages.items()
    }
    kept = {label: max(judged[label] - drops[label].total(), 0) for label in languages}
    all_judged, all_kept = sum(judged.values()), sum(kept.values())
    found = []
    for label in sorted(languages, key=lambda label: -judged[label]):
        expected = judged[label] * (all_kept - kept[label]) / max(all_judged - judged[label], 1)
        if expected >= _HARSHER_BY * max(kept[label], 1):
            ((reason, number),) = drops[label].most_common(1)
            found.append(f"{label} ({kept[label]:,} of {judged[label]:,} kept; {number:,} dropped as {reason})")
    if found:
        yield (
            f"The steps keep far less of some languages than of the others: {listed(found, 5)}. "
            "Check that their settings suit these languages; the step fineweb2 has limits for each."
        )

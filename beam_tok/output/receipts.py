"""Receipts, and the totals that are made from their counts.

Each block that is written leaves a receipt. A resumed run skips the blocks that have one, and the manifest is made from
them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from beam_tok.block import DROPPED, BlockKey, Counts
from beam_tok.errors import RunError
from beam_tok.output.folder import Folder, digest_of
from beam_tok.output.manifest import Shard, SourceTotals, StepReport, Stored, StoredFile
from beam_tok.storage.store import from_checked_json

LENGTH = "length_"  # prefix of the counts that make the histogram of document lengths
CHECKED = "tokens_checked"  # the tokens that were searched for unknown ones
WITH_LOSS = "tokens_with_loss"
OMITTED = "omitted_"  # prefix of the counts of what chat.omit left out, by kind
_STEP = "step "


class Receipt(Stored):
    """Lists the files that one block made, and what was counted on the way."""

    key: BlockKey
    last: bool  # whether it is the last block of its unit
    made_from: str  # fingerprint of its unit
    tokenizer: str | None  # the SHA-256 of the tokenizer's file
    counts: list[tuple[str, str, int]]  # source, name, number
    shards: list[Shard]
    files: list[StoredFile]

    @property
    def paths(self) -> list[str]:
        return [stored.path for stored in (*self.shards, *self.files)]

    def is_intact(self, folder: Folder) -> bool:
        """Return whether every file that the receipt names is there, with the recorded content."""
        return all(
            digest_of(folder.read_if_present(stored.path) or b"") == stored.digest
            for stored in (*self.shards, *self.files)
        )


def read_receipt(folder: Folder, path: str) -> Receipt | None:
    """Return the receipt, or None if it is missing or damaged. Its block is then made again."""
    return from_checked_json(Receipt, folder.read_if_present(path))


class Summed(NamedTuple):
    """Receipts without their counts, and the sum of those. With many languages, the counts are most of a receipt."""

    receipts: list[Receipt]
    counts: Counts


def summed(receipts: Iterable[Receipt | Summed]) -> Summed:
    """Add up receipts and sums of them. A block that comes twice counts once, unless it was summed before."""
    total, seen = Summed([], Counter()), dict[tuple[BlockKey, str], int]()
    for each in receipts:
        if isinstance(each, Summed):
            total.receipts.extend(each.receipts)
            total.counts.update(each.counts)
            continue
        key, checksum = (each.key, each.made_from), xxhash.xxh3_64_intdigest(each.model_dump_json().encode())
        if key not in seen:
            seen[key] = checksum
            total.receipts.append(each.model_copy(update={"counts": []}))
            for source, name, number in each.counts:
                total.counts[source, name] += number
        elif seen[key] != checksum:
            raise written_twice(each.key)
    return total


def written_twice(key: BlockKey) -> RunError:
    return RunError(f"Block {key.name} was written twice, differently. Give each block to one step.")


def sum_if_counted(numbers: Iterable[int | None]) -> int | None:
    """Return the sum of the numbers that aren't None, or None if all are."""
    counted = [number for number in numbers if number is not None]
    return sum(counted) if counted else None


def totals_of(counts: Counts, source: str | None = None) -> dict[str, Any]:
    """Return the fields of `SourceTotals` and the unknown rate, for one source or for all."""
    numbers: Counter[str] = Counter()
    for (owner, name), number in sorted(counts.items()):
        if source in (None, owner):
            numbers[name] += number
    lengths = {int(name.removeprefix(LENGTH)): n for name, n in numbers.items() if name.startswith(LENGTH)}
    skipped = numbers["characters_skipped"]
    lost, whole = numbers["tokens_unknown"] + skipped, numbers[CHECKED] + skipped
    return {name: numbers[name] for name in SourceTotals.model_fields} | {
        "dropped": {name.removeprefix(DROPPED): n for name, n in sorted(numbers.items()) if name.startswith(DROPPED)},
        "omitted": {name.removeprefix(OMITTED): n for name, n in sorted(numbers.items()) if name.startswith(OMITTED)},
        "lengths": dict(sorted(lengths.items())),
        WITH_LOSS: numbers[WITH_LOSS] if any(name == WITH_LOSS for _, name in counts) else None,
        "unknown_rate": lost / whole if whole else None,
    }


def step_count(position: int, label: str, name: str) -> str:
    """Return the name under which a block stores one count of one of its steps."""
    return f"{_STEP}{position:04}\t{label}\t{name}"


def is_step_count(name: str) -> bool:
    return name.startswith(_STEP)


def step_reports(counts: Counts, source: str) -> list[StepReport]:
    """Return what each of a source's steps counted, in the order of the steps."""
    by_step: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (owner, name), number in sorted(counts.items()):
        if owner == source and is_step_count(name):
            position, label, own = name.split("\t", 2)
            by_step[position, label][own] = number
    return [_step_report(label, numbers) for (_, label), numbers in by_step.items()]


def _step_report(label: str, numbers: Counter[str]) -> StepReport:
    dropped = {name.removeprefix(DROPPED): numbers.pop(name) for name in list(numbers) if name.startswith(DROPPED)}
    del numbers["blocks"]  # this count only gets a step listed even if no document reached it
    came, changed = numbers.pop("documents_in", 0), numbers.pop("documents_changed", 0)
    went = came - sum(dropped.values())
    return StepReport(
        name=label, documents_in=came, documents_out=went, dropped=dropped, documents_changed=changed, counts=numbers
    )

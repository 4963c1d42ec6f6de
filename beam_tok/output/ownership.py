"""The record of the files that we wrote to an output. No other file there is ever removed or replaced.

A data file is recorded by its block's receipt, and then by the manifest. The card and the tokenizer's files, which
people edit, are recorded with their digests in the ledger. Each record is written before its file.
"""

import contextlib
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from pydantic import Field

from beam_tok.errors import RunError
from beam_tok.output.card import curation_notes, dataset_card, has_only_our_lines
from beam_tok.output.folder import BAD_RECORDS, CARD, MANIFEST, PLAN, TOKENIZER, WORK, Folder, digest_of
from beam_tok.output.manifest import InnerPath, Manifest, Stored, TokenizerInfo, read_manifest
from beam_tok.output.receipts import read_receipt
from beam_tok.storage import absolute
from beam_tok.storage.store import sealed_json, unsealed_json
from beam_tok.storage.urls import real_places

LEDGER = f"{WORK}/written.json"
_BLOCK_FILE = re.compile(rf"{BAD_RECORDS}/[^/]+\.jsonl|(?!{BAD_RECORDS}/)[^/]+/[^/]+\.parquet")
RUN_FOLDER = re.compile(rf"{re.escape(WORK)}/([0-9a-f]{{16}}(?:-[0-9a-f]{{12}})?)/(.+)")


class Ledger(Stored):
    digests: dict[InnerPath, list[str]] = Field(default_factory=dict)  # what we wrote there, or are about to
    data: list[InnerPath] = Field(default_factory=list)  # files of a removed manifest that have no receipt
    lacks_digests: bool = False  # the first release didn't note which of the tokenizer's files it wrote

    def has(self, path: str, content: bytes) -> bool:
        """After a power cut, a file that we wrote may be empty."""
        return path in self.digests and (not content or digest_of(content) in self.digests[path])

    def with_files(self, contents: Mapping[str, bytes]) -> "Ledger":
        added = {path: sorted({*self.digests.get(path, ()), digest_of(own)}) for path, own in contents.items()}
        return self.model_copy(update={"digests": self.digests | added})

    def store(self, folder: Folder) -> None:
        folder.update(LEDGER, sealed_json(self))


class _Planned(Stored):
    tokenizer: TokenizerInfo | None


def is_our_manifest(content: bytes) -> bool:
    return b'"beam_tok_version"' in content


def manifest_if_sound(folder: Folder) -> Manifest | None:
    with contextlib.suppress(RunError):
        return read_manifest(folder)
    return None


def read_ledger(folder: Folder) -> Ledger:
    """Where it is lost, or the output is older than ledgers, the manifest or the plan tells what they can."""
    if ledger := unsealed_json(Ledger, folder.read_if_present(LEDGER)):
        return ledger
    manifest = manifest_if_sound(folder)
    digests: dict[str, list[str]] = {MANIFEST: []} if manifest or folder.exists(PLAN) else {}
    if digests and (card := folder.read_if_present(CARD)) is not None and _is_our_card(card, manifest):
        digests[CARD] = [digest_of(card)]
    if manifest and "tokenizer_files" in manifest.model_fields_set:
        return Ledger(digests=digests | {stored.path: [stored.digest] for stored in manifest.tokenizer_files})
    return Ledger(digests=digests, lacks_digests=_may_have_copied_a_tokenizer(folder, manifest))


def _is_our_card(card: bytes, manifest: Manifest | None) -> bool:
    """With no manifest to make it from again, a card is ours if it has only the lines that ours have."""
    if not (card and manifest):
        return has_only_our_lines(card)
    ours = dataset_card(manifest)
    return card in (ours.encode(), ours.removesuffix(curation_notes(manifest)).encode())


def _may_have_copied_a_tokenizer(folder: Folder, manifest: Manifest | None) -> bool:
    """It surely did not if it read the tokenizer from that very place."""
    stored = manifest or unsealed_json(_Planned, folder.read_if_present(PLAN), may_lack_checksum=True)
    if stored is None or stored.tokenizer is None:
        return stored is not None and manifest is None  # it may have been training one
    place, own = real_places([absolute(stored.tokenizer.name), folder.url_of(TOKENIZER)])
    return own not in (place, posixpath.dirname(place))


def receipts_by_block(folder: Folder) -> dict[str, list[str]]:
    """The paths of the receipts that any run has left here, by their block's name."""
    receipts = defaultdict(list)
    for path in folder.sizes(WORK):
        if (match := RUN_FOLDER.fullmatch(path)) and match[2].startswith("receipts/"):
            receipts[block_name(path)].append(path)
    return dict(receipts)


def block_name(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def listed_in(manifest: Manifest | None) -> set[str]:
    return {stored.path for stored in (*manifest.shards, *manifest.files)} if manifest else set()


def recorded_among(folder: Folder, paths: Iterable[str], ledger: Ledger, manifest: Manifest | None) -> set[str]:
    """Those of the data files that we wrote. List them first: a live run's receipts then cover all that it has."""
    paths = set(paths)
    known = paths & {*ledger.data, *listed_in(manifest)}
    receipts = receipts_by_block(folder) if paths - known else {}

    def is_recorded(path: str) -> bool:
        found = [read_receipt(folder, own) for own in receipts.get(block_name(path), ())]
        # A damaged receipt still shows that its block was written, unless a manifest tells better with which files.
        is_vouched_for = None in found and manifest is None and bool(_BLOCK_FILE.fullmatch(path))
        return is_vouched_for or any(receipt and path in receipt.paths for receipt in found)

    others = [path for path in paths - known if block_name(path) in receipts]
    return known.union(itertools.compress(others, folder.each(is_recorded, others)))


def written_files(folder: Folder) -> set[str]:
    """The paths outside the hidden folder at which we wrote a file, whether or not the run is finished."""
    ledger = read_ledger(folder)
    beside = folder.sizes(TOKENIZER) if ledger.lacks_digests else {}
    tokenizer = {path for path in beside if path.count("/") == 1 and path.endswith((".json", ".model"))}
    return {*ledger.digests, *tokenizer} | recorded_among(
        folder, folder.data_sizes(), ledger, manifest_if_sound(folder)
    )

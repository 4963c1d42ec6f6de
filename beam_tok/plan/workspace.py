"""The hidden folder in which a run keeps its plan, receipts and decisions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import xxhash
from pydantic import ValidationError

from beam_tok.blocks import BlockKey, Unit
from beam_tok.errors import ConfigError, RunError
from beam_tok.plan.model import Plan
from beam_tok.plan.units import decode_unit, encode_unit
from beam_tok.shards.folder import PLAN, TOKENIZER, WORK, Folder, digest_of
from beam_tok.shards.manifest import FORMAT_VERSION, TokenizerInfo

OWNER = f"{WORK}/owner"  # names the run that may write here
REGROUPED = "regrouped"  # what a bucket is made from, in place of a unit's fingerprint
_UNITS_IN_PAGE = 10_000


def read_plan(folder: Folder) -> Plan | None:
    content = folder.read_if_present(PLAN)
    if content is None:
        return None
    try:
        plan = Plan.model_validate_json(content)
        if plan.format_version <= FORMAT_VERSION and plan.config.sources:
            return plan
    except ValidationError:
        pass
    raise ConfigError(
        f"{folder.url_of(PLAN)} is damaged, or from a newer beam-tok. Upgrade, or start anew with --overwrite."
    )


@dataclass(frozen=True)
class Workspace:
    """Each run has a folder of its own, so that it never takes another run's receipts for its own."""

    folder: Folder
    run: str

    def path(self, name: str) -> str:
        return f"{WORK}/{self.run}/{name}"

    def receipt_path(self, key: BlockKey, made_from: str) -> str:
        return self.path(f"receipts/{REGROUPED if made_from == REGROUPED else 'read'}/{key.name}.json")

    def survey_path(self, key: BlockKey) -> str:
        return self.path(f"scratch/survey/{key.name}.arrow")

    def copies_path(self, key: BlockKey) -> str:
        return self.path(f"copies/{key.name}.bin")

    @property
    def decision_path(self) -> str:
        return self.path("decision.json")

    @property
    def trained_path(self) -> str:
        return self.path("trained.json")

    def failure_path(self, input_file: str) -> str:
        return self.path(f"failed/{xxhash.xxh3_128_hexdigest(input_file.encode())}")

    def is_owned(self) -> bool:
        return self.folder.read_if_present(OWNER) == self.run.encode()

    def check_owned(self) -> None:
        if not self.is_owned():
            raise RunError(
                f"Another run has taken over {self.folder.url}, so this one stops. Give each run its own output."
            )

    def trained_tokenizer(self) -> TokenizerInfo | None:
        """The tokenizer that this run trained, if it is still there."""
        content = self.folder.read_if_present(self.trained_path)
        if content is None:
            return None
        info = TokenizerInfo.model_validate_json(content)
        model = self.folder.read_if_present(f"{TOKENIZER}/{info.file}") or b""
        return info if digest_of(model) == info.sha256 else None

    def write_units(self, units: Iterable[Unit], first_page: int) -> int:
        """Store the units, the largest first, and return the number of the next page."""
        lines = [encode_unit(unit) for unit in sorted(units, key=lambda unit: -unit.size)]
        starts = range(0, len(lines), _UNITS_IN_PAGE)
        for page, start in enumerate(starts, first_page):
            self.folder.write(self.path(f"units/{page:05}.jsonl"), b"\n".join(lines[start : start + _UNITS_IN_PAGE]))
        return first_page + len(starts)

    def units(self, pages: int) -> Iterator[Unit]:
        for page in range(pages):
            path = self.path(f"units/{page:05}.jsonl")
            try:
                units = list(map(decode_unit, self.folder.read(path).split(b"\n")))
            except (ValueError, TypeError):
                raise RunError(f"{self.folder.url_of(path)} is damaged. Start anew with --overwrite.") from None
            yield from units

"""Dropping the documents that a list names: by their URL's domain, or by a column's exact value."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from beam_tok.blocks import Mask
from beam_tok.config.values import Text
from beam_tok.curation.blocklist_file import HASH_TYPE, Hashes, compile_domains, compile_values
from beam_tok.curation.columns import as_mask
from beam_tok.curation.hosts import hosts_of, parents_of
from beam_tok.curation.step import Judge, Launch, Outcome, Step, field_column
from beam_tok.draws import string_hashes


class Blocklist(Step):
    name = "blocklist"
    needs_text = False

    domains: Text | None = None
    values: Text | None = None
    column: Text = Field(default_factory=lambda given: "id" if given.get("values") else "url")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.domains) == bool(self.values):
            raise ValueError("set either domains or values to a file; for both, give the step twice")
        return self

    @property
    def reads(self) -> dict[str, str]:
        return {} if self.column == "id" else {self.column: "string"}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        path = str(self.domains or self.values)
        return {"hashes": (compile_domains if self.domains else compile_values)(launch.read(path), path)}

    def load(self, files: Mapping[str, str]) -> Judge:
        hashes = np.memmap(files["hashes"], HASH_TYPE, "r")
        column = field_column(self.column) if self.reads else self.column
        decide = _by_domain if self.domains else _by_value
        return lambda documents: decide(documents[column].chunk(0).cast(pa.large_string()).fill_null(""), hashes)


def _by_value(values: pa.Array, hashes: Hashes) -> Outcome:
    return Outcome({"blocklist_value": _is_listed(values, hashes)}, counts=_unchecked(values), details=values)


def _by_domain(urls: pa.Array, hashes: Hashes) -> Outcome:
    hosts = hosts_of(urls)
    blocked = np.zeros(len(hosts), bool)
    domains, places = hosts, np.arange(len(hosts))
    while len(places):
        blocked[places] = _is_listed(domains, hashes)
        goes_on = ~blocked[places] & as_mask(pc.match_substring(domains, "."))
        domains, places = parents_of(domains.filter(goes_on)), places[goes_on]
    return Outcome({"blocklist_domain": blocked}, counts=_unchecked(hosts), details=hosts)


def _is_listed(strings: pa.Array, hashes: Hashes) -> Mask:
    own = string_hashes(strings)
    return np.asarray(hashes.take(np.searchsorted(hashes, own), mode="clip") == own)


def _unchecked(strings: pa.Array) -> dict[str, int]:
    """These documents stay, so a column that is mostly empty must show in the counts."""
    return {"without_value": pc.equal(strings, "").true_count}

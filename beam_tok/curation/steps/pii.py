"""The `pii` step, which masks e-mail addresses and public IP addresses."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

import pyarrow as pa
from pydantic import Field, model_validator

from beam_tok.config.values import Text
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Judge, Launch, Outcome, Step
from beam_tok.errors import ConfigError

StandIn = Annotated[Text, Field(max_length=100)]


class Pii(Step):
    """Masks e-mail addresses and public IP addresses.

    It leaves private, loopback, link-local, multicast and documentation addresses. It also leaves what looks like a
    version or like code, such as `pkg==4.8.0.76`, `icon@2x.png` and `git@github.com:org/repo`. Four numbers that are
    all under 32 count as a version, unless they have a port, follow a word such as `server`, or are as well known as
    `8.8.8.8`. One public address in 4,000 has that form.

    It misses encoded addresses, e-mail addresses in scripts other than Latin, Greek and Cyrillic or under an unknown
    top-level domain, and IPv4 addresses with leading zeros. It wrongly masks a bare version with a large number, such
    as `6.30.223.248`.
    """

    name: ClassVar[str] = "pii"
    version: ClassVar[int] = 2
    rewrites: ClassVar[bool] = True
    fits_parts = True
    masks = True
    libraries: ClassVar[tuple[str, ...]] = ("numba",)

    email: bool = True
    """Masks this kind of address."""
    ipv4: bool = True
    """Masks this kind of address."""
    ipv6: bool = True
    """Masks this kind of address."""
    email_stand_in: StandIn = "email@example.com"
    """The text that replaces such an address."""
    ipv4_stand_in: StandIn = "192.0.2.1"
    """The text that replaces such an address."""
    ipv6_stand_in: StandIn = "2001:db8::1"
    """The text that replaces such an address."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self._stand_ins:
            raise ValueError("email, ipv4 and ipv6 are all off; turn one on, or remove the step")
        return self

    @property
    def only_rewrites(self) -> bool:
        return True

    @property
    def _stand_ins(self) -> dict[str, str]:
        """The replacement for each kind that is on, in masking order: each kind can contain the next one."""
        return {kind: getattr(self, f"{kind}_stand_in") for kind in ("email", "ipv6", "ipv4") if getattr(self, kind)}

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        for kind, stand_in in self._stand_ins.items():
            setting = f"{kind}_stand_in"
            if stand_in != Pii.model_fields[setting].default and self._would_mask(stand_in):
                raise ConfigError(f'pii would mask its own {setting}, "{stand_in}". Use one such as <{kind.upper()}>.')
        return {}

    def _would_mask(self, text: str) -> bool:
        return self.load({})(pa.table({"text": pa.array([text], pa.large_string())})).text is not None

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.kernels.addresses import Masker

        maskers = {kind: Masker.of(kind, stand_in) for kind, stand_in in self._stand_ins.items()}

        def judge(documents: pa.Table) -> Outcome:
            texts, counts = texts_of(documents), {}
            for kind, masker in maskers.items():
                texts, counts[kind] = masker.mask(texts)
            return Outcome(text=texts if any(counts.values()) else None, counts=counts)

        return judge

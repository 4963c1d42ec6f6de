"""Limits that can be turned off, and comparing measures with them."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator, TypeAdapter

from beam_tok.blocks import Mask
from beam_tok.config.values import Count, Positive, Share

# Not null, which means the default, and not False, which compares equal to a limit of 0.
Off = Literal["off"]


def _or_off(kind: Any) -> PlainValidator:
    """A value of that kind, or 0, or off."""

    def parse(value: Any) -> Any:
        if value is False or (isinstance(value, str) and value.strip().lower() in ("off", "false", "no", "none")):
            return "off"
        return 0 if value in (0, "0") else TypeAdapter(kind).validate_python(value)

    return PlainValidator(parse)


ShareLimit = Annotated[float | Off, _or_off(Share)]
RatioLimit = Annotated[float | Off, _or_off(Positive)]
CountLimit = Annotated[int | Off, _or_off(Count)]


def ratio(parts: NDArray[Any], wholes: NDArray[Any]) -> NDArray[np.float64]:
    """A share of nothing is NaN, which breaks no limit."""
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)


def above(measures: NDArray[Any], limit: float | Off) -> Mask:
    return np.zeros(len(measures), bool) if limit == "off" else measures > limit


def below(measures: NDArray[Any], limit: float | Off) -> Mask:
    return np.zeros(len(measures), bool) if limit == "off" else measures < limit


def check_order(step: Any, least: str, most: str) -> None:
    low, high = getattr(step, least), getattr(step, most)
    if "off" not in (low, high) and low > high:
        raise ValueError(f"{least} ({low}) is above {most} ({high}); lower the one or raise the other")

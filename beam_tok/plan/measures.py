"""The sizes and versions of a long list's files. A unit's worker asks for them, and every later reading checks them."""

from collections.abc import Mapping
from dataclasses import replace

from beam_tok.blocks import UNMEASURED, File, Unit
from beam_tok.plan.units import decode_unit, encode_unit, fingerprint
from beam_tok.plan.workspace import Workspace
from beam_tok.sources.records import measured
from beam_tok.storage import Storage
from beam_tok.storage.concurrency import at_once


def _is_unmeasured(unit: Unit) -> bool:
    return any(span.file.version == UNMEASURED for span in unit.spans)


def _name(unit: Unit) -> str:
    return f"measured/{fingerprint(unit)}"


def _noted(unit: Unit, workspace: Workspace) -> Unit:
    entry = workspace.store.read(_name(unit)) if _is_unmeasured(unit) else None
    return decode_unit(bytes(entry.pieces[0])) if entry else unit


def as_first_read(units: list[Unit], workspace: Workspace) -> list[Unit]:
    """Each unit with what a worker has noted of its files, if one has."""
    noted = at_once(lambda unit: _noted(unit, workspace), filter(_is_unmeasured, units))
    return [next(noted) if _is_unmeasured(unit) else unit for unit in units]


def noting_measures(unit: Unit, workspace: Workspace, storage: Storage) -> Unit:
    unit = _noted(unit, workspace)
    if not _is_unmeasured(unit):
        return unit
    exact = with_files(unit, measured_files([span.file for span in unit.spans], storage))
    workspace.store.write(_name(unit), [encode_unit(exact)])
    return exact


def measured_files(files: list[File], storage: Storage) -> dict[str, File]:
    unmeasured = (file for file in files if file.version == UNMEASURED)
    return {file.path: file for file in at_once(lambda file: measured(file, storage), unmeasured)}


def with_files(unit: Unit, files: Mapping[str, File]) -> Unit:
    return replace(unit, spans=tuple(span._replace(file=files.get(span.file.path, span.file)) for span in unit.spans))

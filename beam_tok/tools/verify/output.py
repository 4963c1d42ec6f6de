"""Checking a finished output against its manifest, and against its source."""

import os
import sys
from collections import Counter
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from beam_tok.block import Counts
from beam_tok.config.source import StorageOptions
from beam_tok.cores import usable_cores
from beam_tok.errors import ConfigError
from beam_tok.output.folder import DOCUMENTS, MANIFEST
from beam_tok.output.manifest import Shard, StoredFile
from beam_tok.tools.inspect.output import InspectedOutput
from beam_tok.tools.verify.manifest import (
    check_companions,
    check_file,
    check_listing,
    check_tokenizer,
    content_faults,
    manifest_faults,
)
from beam_tok.tools.verify.shard import IF_IT_STAYS, MAY_READ_DIFFERENTLY, RUN_AGAIN, START_ANEW, Problem, Verification
from beam_tok.tools.verify.source import Comparison, Pick, pick_documents


def verify_output(
    path: str | os.PathLike[str],
    *,
    against_source: int | Literal["all"] | None = None,
    workers: int | None = None,
    storage_options: StorageOptions | None = None,
) -> Verification:
    """Check every file and count of an output. What is wrong is returned in `problems`, not raised.

    `against_source` also encodes that many documents again, with the reference library. `storage_options` serve for
    both the output and the source. An output that has no readable manifest raises `RunError`.
    """
    count = sys.maxsize if against_source == "all" else against_source
    for name, number in (("against_source", count), ("workers", workers)):
        if number is not None and (type(number) is not int or number < 1):
            raise ConfigError(f"{name} is {number!r}; give a whole number of 1 or more.")
    output = InspectedOutput.at(path, storage_options)
    manifest, _ = output.manifest, output.settings  # a damaged manifest raises its error here, not in each check
    comparison = Comparison(output, count) if count else None
    pool = ThreadPoolExecutor(workers or usable_cores())
    try:
        tokenizer_check = pool.submit(check_tokenizer, output)
        problems, documents = _check_files(output, pool)
        compared = 0
        if comparison and count and not tokenizer_check.result():
            shards = [each for each in documents if isinstance(each.file, Shard)]
            are_carried = any(source.carried for source in manifest.sources.values())  # then the source has no text
            saved = [each for each in documents if not (isinstance(each.file, Shard) or are_carried)]
            in_shards, in_saved = (comparison.run(pick_documents(each, count), pool) for each in (shards, saved))
            compared = in_shards[0] if manifest.tokenizer else in_saved[0]
            problems += in_shards[1] + in_saved[1]
        problems += [*tokenizer_check.result(), *check_companions(output)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that an interrupt doesn't wait for every shard
        if comparison:
            comparison.close()
    return Verification(
        problems=[_with_true_fix(problem, output) for problem in dict.fromkeys(problems)],
        shards=len(manifest.shards),
        other_files=len(manifest.files),
        documents=manifest.totals.documents_written,
        tokens=manifest.totals.tokens,
        documents_compared=compared,
    )


def _check_files(output: InspectedOutput, pool: Executor) -> tuple[list[Problem], list[Pick]]:
    """Return the problems, and all documents of each intact file that can be compared with the source."""
    manifest = output.manifest
    files: list[StoredFile] = [*manifest.shards, *manifest.files]
    problems: list[Problem] = []
    documents: list[Pick] = []
    counts: Counts = Counter()
    for stored, contents in zip(files, pool.map(lambda stored: check_file(output, stored), files), strict=True):
        counts.update(contents.counts)
        if contents.faults:
            problems += [Problem(stored.path, fault) for fault in contents.faults]
        elif isinstance(stored, Shard):
            documents.append(Pick(stored, stored.documents, stored.documents))
        elif stored.path.startswith(f"{DOCUMENTS}/") and contents.counts:
            documents.append(Pick(stored, contents.counts.total(), contents.counts.total()))
    faults = list(manifest_faults(manifest))
    if not problems:  # a damaged file would make every sum look wrong
        faults += content_faults(output, counts)
    return [*problems, *(Problem(MANIFEST, fault) for fault in faults), *check_listing(output)], documents


def _with_true_fix(problem: Problem, output: InspectedOutput) -> Problem:
    """Replace a fix that can't work: only a plan of this release, without a user's pipeline, allows a repair."""
    plan = output.plan
    if plan and plan.is_from_older_release and problem.fix == IF_IT_STAYS:
        return replace(problem, fix=MAY_READ_DIFFERENTLY)
    can_be_repaired = plan and not (plan.is_users_pipeline or plan.is_from_older_release)
    return problem if can_be_repaired or not problem.fix.startswith(RUN_AGAIN) else replace(problem, fix=START_ANEW)

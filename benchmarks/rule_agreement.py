"""How often our rules keep and drop as datatrove's do.

    python -m benchmarks.rule_agreement PAGES.jsonl[.gz] DATATROVE_PYTHON [--field text] [--limit N]

The other interpreter needs datatrove and spaCy. It runs this same file, so each side imports its own libraries late.
"""

import argparse
import gzip
import itertools
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

Verdict = tuple[str | None, str | None]  # the reason for a drop, or the text that is kept
PARTS = ("gopher_repetition", "gopher_quality", "c4", "fineweb_quality")


def their_verdict(filters: dict[str, Any], text: str) -> Verdict:
    from datatrove.data import Document

    document = Document(text, id="")
    for name, rules in filters.items():
        if (result := rules.filter(document)) is not True:
            return f"{name}_{result[1].removeprefix('gopher_')}", None
    return None, document.text


def their_verdicts(texts: list[str]) -> dict[str, list[Verdict]]:
    from datatrove.pipeline import filters

    kinds = filters.GopherRepetitionFilter, filters.GopherQualityFilter, filters.C4QualityFilter
    alone = dict(zip(PARTS, [kind() for kind in (*kinds, filters.FineWebQualityFilter)], strict=True))
    chains = {name: {name: rules} for name, rules in alone.items()}
    chains["fineweb"] = alone | {"c4": filters.C4QualityFilter(filter_no_terminal_punct=False)}
    # Text by text, since datatrove remembers the words of the last few.
    rows = [[their_verdict(chain, text) for chain in chains.values()] for text in texts]
    return {name: [row[n] for row in rows] for n, name in enumerate(chains)}


def our_chain(steps: Sequence[Any], texts: list[str]) -> list[Verdict]:
    import pyarrow as pa

    column = pa.array(texts, pa.large_string())
    reasons: dict[int, str] = {}
    for step in steps:
        outcome = step.load({})(pa.table({"text": column}))
        for reason, marked in outcome.drops.items():
            reasons = dict.fromkeys(marked.nonzero()[0].tolist(), reason) | reasons
        column = column if outcome.text is None else outcome.text
    return [(reasons[n], None) if n in reasons else (None, text) for n, text in enumerate(column.to_pylist())]


def our_verdicts(texts: list[str]) -> dict[str, list[Verdict]]:
    from beam_tok.pipeline.steps import steps_named

    preset = steps_named("fineweb", {})
    chains = {step.name: [type(step)()] for step in preset} | {"fineweb": preset}
    return {name: our_chain(steps, texts) for name, steps in chains.items()}


def report(ours: dict[str, list[Verdict]], theirs: dict[str, list[Verdict]]) -> None:
    print("| Step | Pages | datatrove keeps | Same verdict | Same reason | Same reason and text |\n" + "|---" * 6 + "|")
    for name, verdicts in ours.items():
        pairs = list(zip(verdicts, theirs[name], strict=True))
        counts = (
            sum(their[0] is None for _, their in pairs),
            sum((our[0] is None) == (their[0] is None) for our, their in pairs),
            sum(our[0] == their[0] for our, their in pairs),
            sum(our == tuple(their) for our, their in pairs),
        )
        print(f"| {name} | {len(pairs)} | " + " | ".join(f"{count / len(pairs):.2%}" for count in counts) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print how often our rules keep and drop as datatrove's do.")
    parser.add_argument("pages", help="a JSONL file, which may be gzipped")
    parser.add_argument("python", help="an interpreter that has datatrove and spaCy")
    parser.add_argument("--field", default="text")
    parser.add_argument("--limit", type=int, help="read only this many pages")
    options = parser.parse_args()
    with (gzip.open if options.pages.endswith(".gz") else open)(options.pages, "rb") as lines:
        texts = [json.loads(line)[options.field] for line in itertools.islice(lines, options.limit)]
    answer = subprocess.check_output(
        [options.python, "-I", __file__, "--as-datatrove"], input=json.dumps(texts).encode()
    )
    report(our_verdicts(texts), json.loads(answer))


if __name__ == "__main__":
    if sys.argv[1:] == ["--as-datatrove"]:
        json.dump(their_verdicts(json.load(sys.stdin)), sys.stdout)
    else:
        main()

"""The same corpus on this machine and on a Flink cluster with two slots, with start-up shown apart.

    python -m benchmarks.flink CORPUS_JSONL_DIR TOKENIZER_DIR

Start-up is the time of the same command on a few documents. The rate once started comes from the times at which the
shards were written: Flink's start-up varies by more than a subtraction could bear.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tests.services.flink import FLINK_RELEASE, SLOTS, flink_cluster

TARGET_SHARE = 0.7
_TINY_DOCUMENTS = 10


class Run(NamedTuple):
    seconds: float
    digests: dict[str, str]
    shard_times: list[float]  # when each was written, in order


def timed_run(corpus: Path, tokenizer: Path, beam_args: Sequence[str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out")
        flags = [f"--input={corpus}", f"--output={output}", f"--tokenizer={tokenizer}", f"--workers={SLOTS}"]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "beam_tok", "run", *flags, *beam_args], capture_output=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stderr.decode())
        digests = {
            shard["path"]: shard["digest"] for shard in json.loads((output / "manifest.json").read_bytes())["shards"]
        }
        return Run(seconds, digests, sorted((output / path).stat().st_mtime for path in digests))


def tiny_corpus(corpus: Path, folder: Path) -> Path:
    with min(corpus.glob("*.jsonl")).open("rb") as lines:
        (tiny := folder / "tiny.jsonl").write_bytes(b"".join(itertools.islice(lines, _TINY_DOCUMENTS)))
    return tiny


def summary(tiny: Sequence[Run], whole: Sequence[Run], megabytes: float) -> dict[str, float]:
    start_up, total = (statistics.median(run.seconds for run in runs) for runs in (tiny, whole))
    return {
        "total_seconds": round(total, 2),
        "start_up_seconds": round(start_up, 2),
        "mb_per_second_once_started": round(statistics.median(steady_rate(run, megabytes) for run in whole), 1),
    }


def steady_rate(run: Run, megabytes: float) -> float:
    """The rate from the end of each slot's first shard to the last shard. No start-up can be in it."""
    times = run.shard_times
    if len(times) <= 2 * SLOTS:
        sys.exit(f"The corpus gave {len(times)} shards, too few for a rate. Use one of some hundred MB.")
    return megabytes * (1 - SLOTS / len(times)) / (times[-1] - statistics.mean(times[:SLOTS]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder of .jsonl files")
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs counts")
    given = parser.parse_args()
    megabytes = sum(file.stat().st_size for file in given.corpus.glob("*.jsonl")) / 1e6
    if not megabytes:
        parser.error(f"{given.corpus} holds no .jsonl file")

    def measure(tiny: Path, beam_args: Sequence[str]) -> tuple[list[Run], list[Run]]:
        timed_run(tiny, given.tokenizer, beam_args)  # warms the caches, and Flink's JVMs
        pairs = [
            [timed_run(each, given.tokenizer, beam_args) for each in (tiny, given.corpus)] for _ in range(given.repeats)
        ]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    with tempfile.TemporaryDirectory() as folder:
        tiny = tiny_corpus(given.corpus, Path(folder))
        runs = {"local": measure(tiny, [])}
        with flink_cluster(Path(folder, "cluster")) as cluster:
            runs["flink"] = measure(tiny, cluster.options)
    first, *others = (run.digests for _, whole in runs.values() for run in whole)
    if any(digests != first for digests in others):
        sys.exit("The runs wrote different shards.")
    results = {name: summary(*each, megabytes) for name, each in runs.items()}
    share = results["flink"]["mb_per_second_once_started"] / results["local"]["mb_per_second_once_started"]
    about = {"corpus_mb": round(megabytes, 1), "shards": len(first), "flink_release": FLINK_RELEASE, "slots": SLOTS}
    print(
        json.dumps(
            {**about, "digests_equal": True, **results, "flink_share": round(share, 2), "target_share": TARGET_SHARE}
        )
    )


if __name__ == "__main__":
    main()

"""Run benchmark cases on an otherwise idle machine. All of them take about two hours and 25 GB of disk."""

import argparse
import json
import shutil
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.cases import CASES
from benchmarks.timing import Timing


def main() -> None:
    listing = "\n".join(f"  {name:17}{function.__doc__}" for name, function in CASES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--folder", type=Path, default=Path("out/bench"), help="for the corpus, outputs and results")
    parser.add_argument("--rounds", type=int, default=3, help="for commands that take under a minute")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    bench = Bench(arguments.folder.absolute(), arguments.rounds)
    for name in arguments.cases or CASES:
        result = CASES[name](bench)
        (bench.folder / f"{name}.json").write_text(json.dumps(result))
        shutil.rmtree(bench.out(""), ignore_errors=True)
        print(f"\n{name}")
        first = next((value.seconds for value in result.values() if isinstance(value, Timing)), 1)
        for label, value in result.items():
            if isinstance(value, Timing):
                ratio = f"{value.seconds / first:6.2f} x the first"
                value = f"{value.seconds:7.2f} s {ratio} {value.cpu_seconds:7.1f} CPU s {value.peak_mb:6.0f} MB"
            print(f"  {label:38}{value}", flush=True)


if __name__ == "__main__":
    main()

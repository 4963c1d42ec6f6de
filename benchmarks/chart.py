"""Draw the README's chart from the results of the cases `main` and `old_library`.

python -m benchmarks.chart out/bench > docs/images/speed.svg
"""

import json
import sys
from pathlib import Path

_LEFT, _WIDTH, _ROW = 250, 420, 34


def chart(seconds: dict[str, float]) -> str:
    height, longest = 60 + _ROW * len(seconds), max(seconds.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" style="font: 14px sans-serif">',
        f'<rect width="760" height="{height}" rx="6" fill="#fff"/>',
        '<text x="16" y="28" font-weight="bold">Seconds to tokenize 488 MB with GPT-2 on two cores</text>',
    ]
    for row, (label, value) in enumerate(sorted(seconds.items(), key=lambda item: item[1])):
        top, length = 48 + _ROW * row, _WIDTH * value / longest
        colour = "#1f6feb" if label.startswith("beam-tok") else "#9aa4af"
        parts += [
            f'<text x="{_LEFT - 10}" y="{top + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{length:.1f}" height="22" fill="{colour}"/>',
            f'<text x="{_LEFT + length + 8:.1f}" y="{top + 16}">{value:.{1 if value < 100 else 0}f}</text>',
        ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    main, old = (json.loads(Path(sys.argv[1], f"{case}.json").read_text()) for case in ("main", "old_library"))
    bars = {
        "bare loop (no checks or ids)": main["bare"],
        "beam-tok": main["ours"],
        "datasets.map, tokenizers 1.0": main["datasets"],
        "datasets.map, tokenizers 0.23": old["datasets on 0.23"],
        "datatrove": old["datatrove"],
    }
    print(chart({label: timing[0] for label, timing in bars.items()}))

"""Writes the results that the benchmarks have kept into the manual, each table between its two markers."""

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]

RESULTS = Path(__file__).with_name("results.json")
KERNELBENCH = Path(__file__).with_name("kernelbench_results.json")
DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLES = {
    "float32": "float32 on the ordinary arithmetic units",
    "vendor": "float32 in pieces, quantized products, and more",
    "graph": "Fused layers",
    "notation": "Dynamic sizes, updates, scatters and scans",
}
HEADINGS = (
    "Operator", "GPU", "µs", "Peer", "Peer µs", "Ratio", "Untuned", "TFLOP/s", "Bandwidth", "Eager µs",
    "Host µs", "Trials", "First 64",
)  # fmt: skip


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Without the columns that are empty."""
    columns = ((heading, "---", *own) for heading, *own in zip(headings, *rows, strict=True) if any(own))
    return [*(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)), ""]


def time(us: float | None) -> str:
    return f"{us:,.{1 if us < 100 else 0}f}" if us else ""


def title(group: str) -> str:
    return TITLES.get(group, group.capitalize())


def label(name: str) -> str:
    return name.replace("--disable=", "no ").replace("--", "")


def cells(name: str, result: dict[str, Any]) -> list[str]:
    us = result["us"]
    return [
        label(name),
        result["gpu"].split()[1],
        time(us),
        result["peer"],
        time(result["peer_us"]),
        f"{result['peer_us'] / us:.2f}",
        f"{us / result['default_us']:.2f}" if "default_us" in result else "",
        f"{result['flops'] / us / 1e6:.1f}" if "flops" in result else "",
        f"{result['bytes'] / us / 1e3 / result['dram_gb_per_s']:.0%}",
        *(time(result.get(key)) for key in ("eager_us", "host_us")),
        str(result["trials"]),
        f"{result['first_64']:.3f}" if "first_64" in result else "",
    ]


def speed_tables(results: Results) -> list[str]:
    lines = []
    for group in dict.fromkeys(result["group"] for result in results.values()):
        rows = (cells(name, result) for name, result in results.items() if result["group"] == group)
        lines += [f"### {title(group)}", "", *table(HEADINGS, rows)]
    return lines


def kernelbench_summary(by_type: dict[str, Results]) -> list[str]:
    def summary(dtype: str, results: Results) -> list[str]:
        own = results.values()
        ratios = [x["ratio"] for x in own]
        levels = ([x["ratio"] for key, x in results.items() if key[0] == level] for level in "12")
        means = ratios, *levels, [x["eager_us"] / x["us"] for x in own]
        counts = sum(x >= 1 for x in ratios), sum(x < 0.5 for x in ratios)
        gpus = " and ".join(sorted({x["gpu"].split()[1] for x in own}))
        figures = (f"{statistics.geometric_mean(each):.2f}" for each in means)
        return [dtype, gpus, str(len(own)), *figures, *map(str, counts), f"{min(ratios):.2f}"]

    headings = "Type", "GPU", "Right", "Ratio", "Level 1", "Level 2", "Beside eager", "Faster", "Under 0.5"
    return table((*headings, "Lowest"), (summary(*item) for item in by_type.items()))


def kernelbench_table(by_type: dict[str, Results]) -> list[str]:
    def figures(result: dict[str, Any] | None) -> list[str]:
        if not result:
            return [""] * 4
        peer = "compile" if result["peer_us"] < result["eager_us"] else "eager"
        return [str(result["launches"]), time(result["us"]), peer, f"{result['ratio']:.2f}"]

    names = {key: x["name"] for results in by_type.values() for key, x in results.items()}
    rows = (
        [key, re.sub("_+", " ", names[key]), *(x for own in by_type.values() for x in figures(own.get(key)))]
        for key in sorted(names, key=lambda key: list(map(int, key.split("/"))))
    )
    headings = (x for dtype in by_type for x in (f"{dtype}: launches", "µs", "Peer", "Ratio"))
    return table(("", "Module", *headings), rows)


def replace(page: str, marker: str, lines: list[str]) -> None:
    pattern = re.compile(rf"(<!-- {marker} -->\n).*(<!-- end of {marker} -->)", re.DOTALL)
    text = (DOCS / page).read_text(encoding="utf-8")
    (DOCS / page).write_text(pattern.sub(lambda x: x[1] + "\n".join(lines) + x[2], text), encoding="utf-8")


def write() -> None:
    replace("performance.md", "table", speed_tables(json.loads(RESULTS.read_bytes())))
    by_type = {
        kind.removeprefix("measured "): {key: x for key, x in results.items() if "ratio" in x}
        for kind, results in json.loads(KERNELBENCH.read_bytes()).items()
        if kind.startswith("measured")
    }
    replace("kernelbench.md", "summary", kernelbench_summary(by_type))
    replace("kernelbench.md", "table", kernelbench_table(by_type))


if __name__ == "__main__":
    write()

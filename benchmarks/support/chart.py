"""Draws docs/benchmarks.png from the first table of docs/benchmarks.md: `python -m benchmarks.support.chart`."""

import matplotlib.pyplot as plt

from tests.support.environments import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def main() -> None:
    table = PAGE.read_text().split("## Against peers")[1].split("\n![")[0]
    cells = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines() if line[:3] == "| `"]
    names = [f"{row[0].strip('`')}: {row[1]}" for row in cells]
    ratios, targets = ([float(row[column].rstrip("×")) for row in cells] for column in (4, 5))
    colours = ["#2a9d62" if ratio >= target else "#d0503c" for ratio, target in zip(ratios, targets, strict=True)]
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.24 * len(names)), layout="constrained")
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(targets, names, marker="|", s=120, color="black", label="target")
    axes.set(xscale="log", xlabel="times ahead of the peer")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()

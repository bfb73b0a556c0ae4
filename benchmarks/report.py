"""Puts the tables that the benchmarks printed into docs/performance.md, and draws its chart.

A table replaces the one under the heading with its title. The chart is drawn from the page.
"""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLE = r"((?:\|.*\n)+)"
MILLION = "1,000,000"

# A label, the peer, a table's title, the first cells of its row, and the column of the ratio.
BARS = (
    ("convolution 64→64", "Open3D", "Convolution, float32, ms", ("4³, 64→64", MILLION), 4),
    ("… with backward", "Open3D", "Convolution, float32, ms", ("4³, 64→64", MILLION), 7),
    ("… in bfloat16", "Open3D", "Convolution, bfloat16, ms", ("4³, 64→64", MILLION), 4),
    ("radius search", "Open3D", "Radius search with distances, ms", (MILLION, "shuffled"), 4),
    (
        "fluid network step",
        "Open3D",
        "Fluid network in our layers, searches included, ms",
        (MILLION,),
        3,
    ),
    (
        "integral image, 8192²",
        "OpenCV",
        "Integral tables, µs",
        ("1 x 8192 x 8192", "uint8 → int32"),
        6,
    ),
    ("planned sparse product", "cuSPARSE", "Sparse products, float32, µs", ("geometric mean",), 3),
    ("int8 product, 8192³", "torch", "Quantized products, µs", ("8192 x 8192 x 8192",), 3),
    ("nearest binary codes", "torch", "Ten nearest of a million 1,024-bit codes, µs", ("1024",), 3),
)


def find_table(page: str, title: str) -> re.Match[str] | None:
    """The first table after a heading, with any text between them."""
    return re.search(rf"^### {re.escape(title)}\n(?:[^|#\n].*\n|\n)*{TABLE}", page, re.MULTILINE)


def updated(page: str, output: str) -> str:
    for title, table in re.findall(rf"^(.+)\n\n{TABLE}", output, re.MULTILINE):
        if old := find_table(page, title):
            page = page[: old.start(1)] + table + page[old.end(1) :]
            print(f"updated: {title}")
    return page


def ratio(page: str, title: str, start: tuple[str, ...], column: int) -> float:
    table = find_table(page, title)
    for line in table[1].splitlines() if table else ():
        cells = [cell.strip() for cell in line.split("|")[1:]]
        if tuple(cells[: len(start)]) == start:
            return float(cells[column])
    raise SystemExit(f"{PAGE} has no row {start} under the heading {title!r}")


def draw(page: str) -> None:
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    peers = list(dict.fromkeys(bar[1] for bar in BARS))
    for label, peer, *place in BARS:
        value = ratio(page, *place)  # type: ignore[arg-type]
        bar = axes.barh(label, value, color=f"C{peers.index(peer)}")
        axes.bar_label(bar, [f"{value:.1f} x {peer}"], padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.24)
    axes.set_xlabel("times as fast on an H100; a million points for the clouds")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="what `make benchmark` printed on an H100")
    output = parser.parse_args().output.read_text(encoding="utf-8-sig")
    page = updated(PAGE.read_text(encoding="utf-8"), output)
    draw(page)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()

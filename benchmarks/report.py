"""Writes all of docs/performance.md, and draws its chart, from the results of one run."""

import argparse
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import page
from matplotlib.figure import Figure
from results import BACKWARD, Results, Row, behind, duration, number, recorded

DEVICES = {"cuda": "GPU", "cpu": "CPU"}
WIN, LOSS = "#2b7bba", "#d1495b"


class Line(NamedTuple):
    """A row of the page, against the strongest peer."""

    title: str
    ours: float
    peer: str | None = None
    theirs: float = 0
    beside: float | None = None
    label: str | None = None
    worst: str = ""

    @property
    def speed_up(self) -> float:
        return self.theirs / self.ours


def line_of(results: Results, section: page.Section, name: str) -> Line | None:
    group = name.removesuffix(", *")
    rows = [
        row
        for row in results.rows
        if row.device == section.device
        and not row.is_wide
        and (row.title == name if group == name else row.name == group)
    ]
    if not rows:
        return None
    title = name if group == name else f"{group}, geometric mean of {len(rows)}"
    ours = geometric_mean(row.seconds for row in rows)
    line = Line(title, ours, beside=rows[0].beside.get(section.beside or ""))
    peers = [peer for row in rows if (peer := results.strongest(row))]
    if len(peers) < len(rows):
        return line
    least, variant = min((t / r.seconds, r.variant) for r, (_, t) in zip(rows, peers, strict=True))
    return line._replace(
        peer=" or ".join(dict.fromkeys(peer for peer, _ in peers)),
        theirs=geometric_mean(seconds for _, seconds in peers),
        label=section.rows[name],
        worst=f"; {number(least)} on {variant}" if len(rows) > 1 else "",
    )


def lines_of(results: Results, section: page.Section) -> list[Line]:
    return [line for name in section.rows if (line := line_of(results, section, name))]


def paragraph(*texts: str, indent: str = "") -> str:
    text = " ".join(" ".join(texts).split())
    return textwrap.fill(
        text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def family_table(section: page.Section, lines: list[Line]) -> str:
    def cells(line: Line) -> list[str]:
        ratio = number(line.speed_up)
        ratio = f"**{ratio}**" if float(ratio.replace(",", "")) < 1 else ratio
        peer = [line.peer, duration(line.theirs), ratio + line.worst] if line.peer else [""] * 3
        beside = [duration(line.beside) if line.beside else ""] if section.beside else []
        return [line.title, duration(line.ours), *peer, *beside]

    head = ["work", "ours", "strongest peer", "its time", "speed-up"]
    return table(head + ([section.beside] if section.beside else []), map(cells, lines))


def wide_blocks(results: Results) -> list[str]:
    counts, cells = [], []
    for device, word in DEVICES.items():
        worst = results.worst(device)
        if worst:
            counts.append(f"{behind(worst)} of {len(worst)} rows on the {word}")
        by_function: dict[str, Row] = {}
        for row in worst:
            by_function.setdefault(row.name.removesuffix(BACKWARD).split()[0], row)
        for function, row in list(by_function.items())[: page.WORST_ROWS[device]]:
            peer, over = row.floor()
            call = f"`{function}`{row.name.removeprefix(function)}"
            against = f"{peer}, {duration(row.peers[peer])}"
            cells.append([call, word, row.variant, duration(row.seconds), against, number(over)])
    if not cells:
        return []
    summary = f"With seed {results.machine['seed']}, {' and '.join(counts)} are behind."
    return [
        "## The worst rows against plain torch",
        paragraph(page.WIDE_METHOD, summary),
        table(["call", "on", "input", "ours", "held to", "ours / floor"], cells),
    ]


def peer_blocks(results: Results, lines: list[Line]) -> list[str]:
    shown = {line.peer for line in lines}
    peers = [peer for peer in results.recorded_peers() if peer["name"] in shown]
    if not peers:
        return []
    by_method: dict[str, list[str]] = {}
    for peer in peers:
        version = peer["version"] or "version not recorded"
        by_method.setdefault(peer["method"], []).append(f"{peer['name']} ({version})")
    return [
        "## Recorded peers",
        paragraph(
            f"These do not run beside the benchmarks. Their times, {recorded()['method']},",
            f"were recorded on an {peers[0]['card']} with the same inputs, and are in",
            "`benchmarks/peers.json` with those of more peers. The rest ran beside ours.",
        ),
        "\n".join(
            paragraph(f"- {', '.join(names)}. {method}", indent="  ")
            for method, names in by_method.items()
        ),
    ]


def introduction(results: Results) -> str:
    machine = results.machine
    hardware = f"torch {machine['torch']} on {machine['threads']} threads of {machine['cpu']}"
    if not machine["card"]:
        return paragraph(page.INTRODUCTION, f"The run had {hardware}, and no GPU.")
    hardware += f", and an {machine['card']} with CUDA {machine['cuda']}"
    absent = "Peers that were recorded on an H100 are left out, and may be faster."
    return paragraph(
        page.INTRODUCTION,
        f"The run had {hardware}.",
        f"The CPU's rows are from {machine['apart']}." if "apart" in machine else "",
        page.GPU_METHOD,
        "" if results.recorded_peers() else absent,
    )


def draw(results: Results, lines: list[Line], path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.7 + 0.25 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for line in lines:
        ratio, peer = line.speed_up, str(line.peer).replace("`", "")
        axes.barh(line.label or line.title, ratio - 1, left=1, color=WIN if ratio >= 1 else LOSS)
        axes.annotate(
            f"{ratio:.{2 if ratio < 2 else 1}f} x {peer}",
            (max(ratio, 1), len(axes.patches) - 1),
            xytext=(4, 0),
            textcoords="offset points",
            verticalalignment="center",
            fontsize=9,
        )
    ratios = [1, *(line.speed_up for line in lines)]
    low, high = min(ratios) / 1.3, max(ratios) * 60
    axes.set(xscale="log", xlim=(low, high), ylim=(len(lines) - 0.4, -0.6))
    ticks = [step * 10.0**power for power in range(-3, 4) for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    place = results.machine["card" if any(line.label for line in lines) else "cpu"]
    axes.set_xlabel(f"times as fast as the strongest peer, {place}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write(results: Results, folder: Path) -> None:
    sections = [(section, lines_of(results, section)) for section in page.SECTIONS]
    lines = [line for _, its_lines in sections for line in its_lines]
    blocks = ["# Performance"]
    bars = [line for line in lines if line.label] or [line for line in lines if line.peer]
    folder.mkdir(parents=True, exist_ok=True)
    if bars:
        draw(results, bars, folder / "performance.png")
        blocks.append("![Speed against the strongest peers](performance.png)")
    blocks.append(introduction(results))
    for section, its_lines in sections:
        if its_lines:
            heading = f"## {section.heading}"
            blocks += [heading, paragraph(section.method), family_table(section, its_lines)]
    blocks += wide_blocks(results) + peer_blocks(results, lines)
    (folder / "performance.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def joined(parts: list[Results]) -> Results:
    """A run that was made in parts. A table that ran again replaces its earlier rows.

    Later parts may come from a machine without a GPU, if the first has no rows of the CPU.
    """
    whole = Results(dict(parts[0].machine))
    for part in parts:
        if not part.machine["card"] and all(row.device == "cuda" for row in parts[0].rows):
            whole.machine["apart"] = "torch {torch} on {threads} threads of {cpu}".format(
                **part.machine
            )

        elif part.machine != parts[0].machine:
            raise SystemExit(f"the files are not of one run: {whole.machine}, {part.machine}")
        again = {(row.device, row.table) for row in part.rows}
        whole.rows = [row for row in whole.rows if (row.device, row.table) not in again] + part.rows
        whole.failed += part.failed
    return whole


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="what run.py wrote, or its parts")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args(arguments)
    results = joined([Results.load(path) for path in options.results])
    for message in results.failed:
        print(f"failed in the run: {message}", file=sys.stderr)
    for section in page.SECTIONS:
        for name in section.rows:
            if line_of(results, section, name) is None:
                print(f"not in the results: {name} on {section.device}", file=sys.stderr)
    write(results, options.folder)


if __name__ == "__main__":
    main()

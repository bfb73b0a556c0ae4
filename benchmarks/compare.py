"""Compares the rows of two results files, the worst slowdown first."""

import argparse
import statistics
from pathlib import Path

from results import MARGIN, Results, duration


def times(results: Results) -> dict[str, float]:
    return {f"{row.device}: {row.title}": row.seconds for row in results.rows}


def comparison(before: Results, after: Results) -> list[str]:
    lines = [
        f"{key}: {value} before, {after.machine[key]} after"
        for key, value in before.machine.items()
        if value != after.machine[key]
    ]
    old, new = times(before), times(after)
    for side, run, own in (
        ("before", before, old.keys() - new),
        ("after", after, new.keys() - old),
    ):
        lines += [f"failed {side}: {message}" for message in run.failed]
        lines += [f"{len(own)} rows ran only {side}, such as {min(own)}"] if own else []
    ratios = {title: new[title] / old[title] for title in old if title in new}
    if not ratios:
        return [*lines, "the files have no row in common"]
    slower = sum(ratio > MARGIN for ratio in ratios.values())
    mean = statistics.geometric_mean(ratios.values())
    lines.append(f"{slower} of {len(ratios)} rows take over {MARGIN} times as long")
    lines.append(f"after / before, {mean:.3f} in the geometric mean:")
    return lines + [
        f"{ratio:6.2f} {duration(old[title]):>9} → {duration(new[title]):>9}  {title}"
        for title, ratio in sorted(ratios.items(), key=lambda item: -item[1])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    options = parser.parse_args()
    print(*comparison(Results.load(options.before), Results.load(options.after)), sep="\n")


if __name__ == "__main__":
    main()

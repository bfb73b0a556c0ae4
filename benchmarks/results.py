"""What a run records, and how its rows are held against their peers."""

import json
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

WIDE = "wide"
COPY = "a copy"
COPY_FLOOR = 2.5  # one pass over memory may take so many times a copy of its bytes
MARGIN = 1.1  # a row is behind if it misses its floor by more
BACKWARD = ", with backward"
UNITS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6}


@dataclass
class Row:
    """One measurement. All times are in seconds."""

    name: str  # of the work, by which recorded peers are found
    seconds: float
    peers: dict[str, float] = field(default_factory=dict)  # timed in the same run
    variant: str = ""  # how we did that work, or for a wide row what was drawn
    beside: dict[str, float] = field(default_factory=dict)  # times that are no competitors
    megabytes: float | None = None
    refused: dict[str, str] = field(default_factory=dict)  # peers that did not run, and why
    table: str = ""
    device: str = ""

    @property
    def title(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name

    @property
    def is_wide(self) -> bool:
        return self.table.startswith(WIDE)

    def floor(self) -> tuple[str, float]:
        """The peer that allows a wide row the least time, and our time over that allowance."""
        over = {
            peer: self.seconds / (seconds * (COPY_FLOOR if peer == COPY else 1))
            for peer, seconds in self.peers.items()
        }
        return max(over.items(), key=lambda item: item[1])


@dataclass
class Results:
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text(encoding="utf-8"))
        return cls(**{**stored, "rows": [Row(**row) for row in stored["rows"]]})

    def recorded_peers(self) -> list[dict[str, Any]]:
        """Those whose times hold on this run's card."""
        card = self.machine["card"] or ""
        return [peer for peer in recorded()["peers"] if "H100" in peer["card"] and "H100" in card]

    def strongest(self, row: Row) -> tuple[str, float] | None:
        """The fastest peer of a row, recorded or measured, and its time."""
        times = dict(row.peers)
        for peer in self.recorded_peers() if row.device == "cuda" else []:
            if row.name in peer["times"]:
                times[peer["name"]] = peer["times"][row.name] * UNITS[peer["unit"]]
        return min(times.items(), key=lambda item: item[1], default=None)

    def worst(self, device: str) -> list[Row]:
        """The wide rows that have a peer, the furthest over their floors first."""
        rows = [row for row in self.rows if row.is_wide and row.device == device and row.peers]
        return sorted(rows, key=lambda row: -row.floor()[1])


@cache
def recorded() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("peers.json").read_text(encoding="utf-8"))


def number(value: float) -> str:
    """To three digits."""
    return f"{float(f'{value:.3g}'):,g}"


def duration(seconds: float) -> str:
    unit = next((unit for unit, size in UNITS.items() if seconds >= size), "µs")
    return f"{number(seconds / UNITS[unit])} {unit}"


def asides(row: Row) -> list[str]:
    """What a row holds besides our time and its peers'."""
    texts = [f"{name}: {duration(seconds)}" for name, seconds in row.beside.items()]
    texts += [] if row.megabytes is None else [f"{number(row.megabytes)} MB"]
    return texts + [f"torch refuses {peer}: {reason}" for peer, reason in row.refused.items()]


def behind(rows: list[Row]) -> int:
    return sum(row.floor()[1] > MARGIN for row in rows)

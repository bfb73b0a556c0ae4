"""The benchmarks run and compare like with like. Nothing here asserts a time."""

import re
import sys
from pathlib import Path

import pytest
import torch

import torch_ops
import torch_ops.open3d as ml3d

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import compare
import harness
import report
import run
import wide
from cases import CASES, Case, Draw
from results import COPY, Results, Row

# These describe the library or an object, and compute nothing.
NO_WORK = {
    *("include_path", "kernel_choices", "library_path", "nn", "pyg", "Neighbors"),
    *("QuantizationReport", "cmake_prefix_path"),
    *(f"CsrMatrix.{name}" for name in ("shape", "size", "nnz", "dtype", "device")),
    *(
        f"Neighbors.{name}"
        for name in (*torch_ops.Neighbors._fields, "num_points", "period", "overflowed")
    ),
}


def test_wide_covers_every_public_name():
    names = set(torch_ops.__all__)
    for prefix, module in (
        ("nn", torch_ops.nn),
        ("pyg", torch_ops.pyg),
        ("open3d.ops", ml3d.ops),
        ("open3d.layers", ml3d.layers),
    ):
        names |= {f"{prefix}.{name}" for name in module.__all__}
    for kind in (torch_ops.CsrMatrix, torch_ops.Neighbors):
        names |= {f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_")}
    assert names - NO_WORK - {name.split()[0] for name in CASES} == set()


@pytest.mark.parametrize("name", CASES)
def test_twins_agree_with_ours(name):
    for seed in range(4):
        rows = list(wide.measure(name, Draw(name, wide.SIZES["cpu"][0], "cpu", seed), 0))
        assert rows
        assert all(set(row.peers) - {COPY} or not row.refused for row in rows)
        assert all(row.peers for row in rows)


def refuse():
    raise torch.OutOfMemoryError("no room")


def test_wide_outlives_a_refused_twin_and_reports_a_wrong_one(monkeypatch, tmp_path):
    x = torch.ones(3)
    monkeypatch.setitem(CASES, "refused", ("made", lambda draw: Case(x.neg, {"twin": refuse})))
    monkeypatch.setitem(CASES, "wrong", ("made", lambda draw: Case(x.neg, {"twin": x.abs})))
    monkeypatch.setitem(wide.SIZES, "cpu", (1000,))
    path = tmp_path / "results.json"
    assert wide.main(["--device", "cpu", "--only", "wide/made/", "--output", str(path)]) == 1
    results = Results.load(path)
    assert [row.refused for row in results.rows] == [{"twin": "OutOfMemoryError: no room"}]
    assert len(results.failed) == 1
    assert "twin is off by 2" in results.failed[0]


def test_a_failed_table_loses_no_other_rows(monkeypatch, tmp_path):
    def broken(bench):
        yield Row("first", 1)
        raise ValueError("broken")

    def real(bench):
        yield from bench.files("clouds/*.npz")

    def sound(bench):
        yield bench.row("second", lambda: None, {"peer": lambda: None})

    tables = [("cpu", f"made/{table.__name__}", table) for table in (broken, real, sound)]
    monkeypatch.setattr(run, "TABLES", [*harness.TABLES, *tables])
    path = tmp_path / "results.json"
    assert run.main(["--device", "cpu", "--only", "made/", "--output", str(path)]) == 1
    results = Results.load(path)
    assert [row.name for row in results.rows] == ["first", "second"]
    assert results.failed == ["made/broken on cpu: ValueError: broken"]
    assert "--data" in results.skipped[0]


def made_up(card, nearest=0.00472):
    machine = {
        "card": card,
        "cuda": "13.0",
        "torch": "2.11",
        "cpu": "a CPU",
        "threads": 2,
        "seed": 0,
    }
    rows = [
        Row("16 nearest, 1,000,000 points", nearest),
        Row("planned, float32", 1e-4, {"cuSPARSE": 8e-4, "torch": 9e-4}, "regular"),
        Row("planned, float32", 1e-4, {"cuSPARSE": 5e-5, "torch": 9e-4}, "scattered"),
        Row("quantize", 1e-5, {"plain torch": 1e-4, COPY: 2e-6}, table="wide"),
        Row("box_sum", 3e-5, {"plain torch": 1e-5}, table="wide"),
    ]
    for row in rows:
        row.device = "cuda"
    return Results(machine, rows)


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_report(card, tmp_path):
    made_up(card).save(tmp_path / "results.json")
    report.main([str(tmp_path / "results.json"), "--folder", str(tmp_path)])
    page = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert (tmp_path / "performance.png").stat().st_size > 0
    assert ("| 4.72 ms | cuBQL | 2.36 ms | **0.5** |" in page) == ("H100" in card)
    assert ("cuBQL" in page) == ("H100" in card)
    assert "| 100 µs | cuSPARSE | 200 µs | 2; 0.5 on scattered |" in page
    # Five times a copy is nearer to its floor than three times plain torch.
    assert re.findall(r"^\| `(\w+)` \| GPU .* (\d+) \|$", page, re.MULTILINE) == [
        ("box_sum", "3"),
        ("quantize", "2"),
    ]


def test_compare_puts_the_worst_slowdown_first():
    before, after = made_up("a card"), made_up("a card", nearest=0.00944)
    after.rows.reverse()
    lines = compare.comparison(before, after)
    assert lines[0].startswith("1 of 5 rows")
    assert lines[2].split()[0] == "2.00"
    assert "16 nearest" in lines[2]

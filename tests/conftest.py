from collections import Counter
from pathlib import Path

import pytest
import torch

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption(
        "--stress",
        type=int,
        default=1,
        metavar="N",
        help="N times the random cases, and the long tests",
    )


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(mark.args[0] * metafunc.config.getoption("stress")))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("long") and config.getoption("stress") == 1:
            item.add_marker(pytest.mark.skip(reason="needs --stress"))


def pytest_terminal_summary(terminalreporter):
    """A line for each reason, where -rs would print one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def data():
    """The folder of real inputs, which is kept outside the project."""
    if not DATA.is_dir():
        pytest.skip("needs the real inputs in ../shared/data")
    return DATA

"""The pytest plug-in: the `fabric` fixture, its marker, and what a failing test shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from .fabric import Fabric, FabricError, Options
from .process import Process

FABRIC = pytest.StashKey[Fabric]()
HAS_FAILED = pytest.StashKey[bool]()
NAMES = [field.name for field in dataclasses.fields(Options)]
# A failing test shows the last programs that it started, and the end of each one's output.
PROCESSES_SHOWN = 10
LINES_SHOWN = 40


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"fabric({', '.join(NAMES)}): how the `fabric` fixture starts its RDMA fabric")


@pytest.fixture
def fabric(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fabric]:
    """An emulated RDMA cluster of this test's own. `@pytest.mark.fabric("roce-pair")` chooses its topology."""
    try:
        started = Fabric(_options(request.node), tmp_path_factory.mktemp("fabric"))
    except (FabricError, FileNotFoundError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    request.node.stash[FABRIC] = started
    yield started
    try:
        started.stop()
    except FabricError as error:
        raise pytest.fail.Exception(f"{error}\n{_summary(started)}", pytrace=False) from None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    started = item.stash.get(FABRIC, None)
    if started is None:
        return
    if call.when != "teardown" and report.failed:
        item.stash[HAS_FAILED] = True
        for process in started.processes[-PROCESSES_SHOWN:]:
            report.sections.append((f"fakeverbs {process}", _describe(process)))
    elif call.when == "teardown" and report.passed and HAS_FAILED in item.stash:
        # They are complete only once the fabric has ended. pytest shows a late section if it has this word.
        report.sections.append(("fakeverbs explanations, at teardown", started.explanations + _summary(started)))


def _options(item: pytest.Item) -> Options:
    """A test's marker overrides its class's and its module's, argument by argument."""
    chosen: dict[str, Any] = {}
    for marker in item.iter_markers("fabric"):
        if len(marker.args) > 1:
            raise FabricError("the fabric marker takes one topology, and its other arguments by name")
        chosen = {**dict(zip(NAMES, marker.args)), **marker.kwargs, **chosen}
    for name in chosen:
        if name not in NAMES:
            raise FabricError(f"the fabric marker has no argument {name!r}; it takes {', '.join(NAMES)}")
    return Options(**chosen)


def _describe(process: Process) -> str:
    lines = process.stdout.splitlines()[-LINES_SHOWN:] + process.stderr.splitlines()[-LINES_SHOWN:]
    end = "still running" if process.returncode is None else f"exit status {process.returncode}"
    return "\n".join([*lines, f"[{end}]"])


def _summary(started: Fabric) -> str:
    recordings = [f"recorded in {path}" for path in (started.trace, started.pcap) if path is not None]
    return "\n".join([f"the same random choices come again with seed={started.seed} in the marker", *recordings])

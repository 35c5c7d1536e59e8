"""Repeats each test marked `plateau` under the harness, and fails it if memory keeps growing.

The repeats run in another pytest, which the harness starts and which finds this plugin too.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import pytest
from _pytest.runner import runtestprotocol

import plateau

# In the other pytest, the id of the test to repeat.
_CHOSEN = "PLATEAU_TEST"
_ROUNDS = 200
# Unless the mark gives its rounds, a slow test stops early.
_LEAST_ROUNDS, _SECONDS = 12, 20
_HARNESS_OPTIONS = {"tolerance": "--tolerance", "cache_limit": "--cache-limit"}
# Growth at a line of these is no fault of the test.
_RUNNER = ("/_pytest/", "/pluggy/", __file__)
_NOT_LEAKS = {
    "bounded-cache",
    "high-water",
    "first-touch",
    "allocator-retention",
    "page-cache",
    "kept",
    "garbage",
    "copy-on-write",
}

_complaint = pytest.StashKey[str]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "plateau(rounds, tolerance, cache_limit, accept): repeat the test, and fail it if it leaks memory",
    )


def pytest_runtest_setup(item: pytest.Item) -> None:
    """The repeats come before the test's own fixtures, which may take a port or a device."""
    mark = item.get_closest_marker("plateau")
    if mark is None or _CHOSEN in os.environ:
        return
    if mark.args or set(mark.kwargs) - {"rounds", "accept", *_HARNESS_OPTIONS}:
        pytest.fail("the mark `plateau` takes rounds=, tolerance=, cache_limit= and accept=", pytrace=False)
    options = [
        f"{flag}={mark.kwargs[name]}" for name, flag in _HARNESS_OPTIONS.items() if name in mark.kwargs
    ]
    accepted = mark.kwargs.get("accept", [])
    options += [f"--accept={pattern}" for pattern in ([accepted] if isinstance(accepted, str) else accepted)]
    item.stash[_complaint] = _watch(item, options)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """This is reached only if the test has passed by itself."""
    if complaint := item.stash.get(_complaint, ""):
        pytest.fail(complaint, pytrace=False)


def _watch(item: pytest.Item, options: list[str]) -> str:
    """What the harness has against the test, or nothing."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    harness = shutil.which("harness", path=folders)
    if harness is None:
        return "`harness` is not on the PATH"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        run = subprocess.run(
            [harness, "watch", *options, "--no-series", "--json", str(file), "--", *_command(item)],
            cwd=item.config.invocation_params.dir,
            env={**os.environ, _CHOSEN: item.nodeid},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if not file.exists():
            return run.stderr or f"the harness ended with status {run.returncode}"
        return (
            ""
            if _passes(json.loads(file.read_bytes()))
            else re.split(r"\n\n(?:Mark|Subject) ", run.stdout)[0]
        )


def _command(item: pytest.Item) -> list[str]:
    """This run's own options, for the one file, and without plugins that start workers or keep records."""
    config = item.config
    options = [word for word in config.invocation_params.args if word not in config.args]
    off = {"xdist": "-n0", "pytest_cov": "--no-cov"}
    options += [option for plugin, option in off.items() if config.pluginmanager.hasplugin(plugin)]
    return [sys.executable, "-m", "pytest", f"--rootdir={config.rootpath}", *options, str(item.path)]


def _passes(report: dict[str, Any]) -> bool:
    findings = report["findings"] + report["undecided"]
    growing = [each for each in findings if each["cause"] not in _NOT_LEAKS and not each["accepted"]]
    are_the_runners = all(any(part in (each["location"] or "") for part in _RUNNER) for each in growing)
    return are_the_runners and not (report["gaps"] or report["failure"] or report["interrupted"])


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    if _CHOSEN not in os.environ:
        return None
    item = next((item for item in session.items if item.nodeid == os.environ[_CHOSEN]), None)
    if item is None:
        pytest.exit("the test has another id in each run, so it cannot be repeated", returncode=1)
    mark = item.get_closest_marker("plateau")
    rounds = mark.kwargs.get("rounds") if mark else None
    seconds = 0.0
    finalizers: list[tuple[list[Any], int]] = []
    for number in range(1, (rounds or _ROUNDS) + 1):
        start = time.monotonic()
        _run(item, number)
        seconds += time.monotonic() - start if number > 1 else 0
        finalizers = finalizers or _finalizers(item)
        for pending, count in finalizers:
            del pending[count:]
        plateau.round()
        if rounds is None and number >= _LEAST_ROUNDS and seconds > _SECONDS:
            break
    return True


def _run(item: pytest.Item, number: int) -> None:
    # With its parent as the next test, only the test's own fixtures are torn down.
    for report in runtestprotocol(item, log=False, nextitem=cast(pytest.Item, item.parent)):
        if not report.passed:
            pytest.exit(f"the test did not pass in round {number}:\n{report.longreprtext}", returncode=1)
    item._report_sections.clear()
    item.user_properties.clear()


def _finalizers(item: pytest.Item) -> list[tuple[list[Any], int]]:
    """Each fixture's list, and its length. A wider one gets an entry each time that a test's own fixture uses it."""
    fixtures = item._fixtureinfo.name2fixturedefs.values() if isinstance(item, pytest.Function) else []
    return [(each._finalizers, len(each._finalizers)) for named in fixtures for each in named]

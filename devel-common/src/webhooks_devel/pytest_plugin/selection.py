"""Which tests run. One that does not apply is deselected; one that lacks something is skipped, and listed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from pathlib import Path

import pytest

from webhooks_devel.databases import Postgres
from webhooks_devel.environment import LINE, SHARED_PAYLOADS

_MARKERS = [
    "airflow(line): applies to one Airflow line, such as '3.4'",
    "ci_only: too slow for every run; runs under --no-skips, as in CI",
    "live: starts Airflow's processes; not repeated under --again",
    "postgres: applies to PostgreSQL alone",
    "second_half: a plain run splits the tests that are not live into two halves",
    "shared_payloads: needs the senders' published samples in ../shared/payloads",
]
_SECOND_HALF = {"cancels", "children", "connections", "deliveries", "per_key", "steering"}
_MARKER_OF_FIXTURE = {"live": "live", "race": "postgres", "shared_payloads": "shared_payloads"}


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def _applies(item: pytest.Item) -> bool:
    option = item.config.option
    if any(LINE not in marker.args for marker in item.iter_markers("airflow")):
        return False
    if item.get_closest_marker("ci_only") and not option.no_skips:
        return False
    if item.get_closest_marker("postgres") and option.db != "postgres":
        # Without PostgreSQL no other run would take this test, so it stays, to be listed as skipped.
        return not (option.again or Postgres.is_installed())
    if option.again:
        uses_database = "database_server" in getattr(item, "fixturenames", ())
        return uses_database and not item.get_closest_marker("live")
    return True


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
    for item in items:
        for fixture in _MARKER_OF_FIXTURE.keys() & getattr(item, "fixturenames", ()):
            item.add_marker(_MARKER_OF_FIXTURE[fixture])
        if _SECOND_HALF.intersection(item.nodeid.partition("::")[0].split("/")):
            item.add_marker("second_half")
        if item.get_closest_marker("postgres") and not Postgres.is_installed():
            item.add_marker(pytest.mark.skip(reason="PostgreSQL is not installed"))
        if item.get_closest_marker("shared_payloads") and not SHARED_PAYLOADS.is_dir():
            item.add_marker(pytest.mark.skip(reason="../shared/payloads is not there"), append=False)
    yield
    chosen = dict.fromkeys(_first_cases(list(filter(_applies, items)), config.option.cases))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = sorted(chosen, key=_turn)


def _first_cases(items: list[pytest.Item], most: int | None) -> Generator[pytest.Item]:
    """Cases that use no database cost next to nothing, so all of them stay."""
    seen: Counter[str] = Counter()
    for item in items:
        seen[test := item.nodeid.partition("[")[0]] += 1
        if most is None or seen[test] <= most or "database_server" not in getattr(item, "fixturenames", ()):
            yield item


def _turn(item: pytest.Item) -> tuple[bool, bool]:
    """The shared Airflow starts last, so that it takes no time from other tests while it idles."""
    return bool(item.get_closest_marker("live")), "live" in getattr(item, "fixturenames", ())


def pytest_sessionfinish(session: pytest.Session) -> None:
    option = session.config.option
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if option.no_skips and reporter:
        for report in reporter.stats.get("skipped", []):
            if SHARED_PAYLOADS.is_dir() or "shared_payloads" not in getattr(report, "keywords", ()):
                reporter.write_line(f"\n--no-skips: {report.nodeid} was skipped", red=True)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared_payloads() -> Path:
    return SHARED_PAYLOADS

"""The one live Airflow that all live tests share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from webhooks_devel.databases import DatabaseServer
from webhooks_devel.environment import EXAMPLE_DAGS, LINE, TEST_DAGS

if TYPE_CHECKING:
    from webhooks_devel.live import LiveAirflow


def _declared_webhooks(items: list[pytest.Item]) -> dict[str, Any]:
    """Gather ``LIVE_WEBHOOKS = {name: extras}`` from the modules whose tests will run."""
    webhooks: dict[str, Any] = {"github": {}}
    for item in items:
        for name, extras in getattr(getattr(item, "module", None), "LIVE_WEBHOOKS", {}).items():
            if webhooks.setdefault(name, extras) != extras:
                raise ValueError(f"{item.path.name} declares the webhook {name} again, with other extras")
    return webhooks


@pytest.fixture(scope="session")
def live(
    request: pytest.FixtureRequest, database_server: DatabaseServer, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[LiveAirflow]:
    from webhooks_devel.live import LiveAirflow

    folders = [EXAMPLE_DAGS, EXAMPLE_DAGS / LINE, TEST_DAGS, TEST_DAGS / LINE]
    with LiveAirflow(
        database_server.create_database("live"),
        dags=[folder for folder in folders if folder.is_dir()],
        webhooks=_declared_webhooks(request.session.items),
        config={("workers", "min_heartbeat_interval"): 1, ("core", "killed_task_cleanup_time"): 20},
        # Only PostgreSQL has the row locks that two schedulers need.
        schedulers=2 if database_server.name == "postgres" else 1,
        triggerer=True,
        home=tmp_path_factory.mktemp("live"),
    ) as airflow:
        yield airflow

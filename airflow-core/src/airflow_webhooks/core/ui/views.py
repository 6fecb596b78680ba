"""Where the pages appear in Airflow. Plugins load in every process, so this stays light."""

from __future__ import annotations

from typing import Any

URL_PREFIX = "/inbound-webhooks"
BROWSE_ROUTE = "webhook-deliveries"

# Airflow's page has a <base>, so a relative address suits any base_url.
_ROOT = URL_PREFIX.removeprefix("/")
_TABS = {
    "dag": "dag?dag_id={DAG_ID}",
    "dag_run": "run?dag_id={DAG_ID}&run_id={RUN_ID}",
    "task_instance": "task?dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
}


def external_views() -> list[Any]:
    feed = {"href": f"{_ROOT}/deliveries", "url_route": BROWSE_ROUTE, "category": "browse"}
    return [
        {"name": "Webhook Deliveries", "destination": "nav", **feed},
        *(
            {"name": "Webhooks", "destination": on, "href": f"{_ROOT}/{page}", "url_route": f"webhooks-{on}"}
            for on, page in _TABS.items()
        ),
    ]

"""Where a status leads whoever clicks on it."""

from __future__ import annotations

from urllib.parse import quote, urlsplit

from airflow.configuration import conf


def base_url() -> str | None:
    """Return Airflow's address, unless it has none that a link from another site could use."""
    url = (conf.get("api", "base_url", fallback="") or "").strip().rstrip("/")
    return url if url.startswith(("http://", "https://")) else None


def links_to(dag_id: str, run_id: str | None, inbound_delivery_id: int) -> list[str]:
    """Return the run's page, if there is a run, and the delivery's."""
    if not (base := base_url()):
        return []
    page = f"{urlsplit(base).path}/inbound-webhooks/deliveries/{inbound_delivery_id}"
    of_run = [f"{base}/dags/{quote(dag_id, safe='')}/runs/{quote(run_id, safe='')}"] if run_id else []
    return [*of_run, f"{base}/plugin/webhook-deliveries{page}"]

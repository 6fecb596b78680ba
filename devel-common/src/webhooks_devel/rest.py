"""A small client of Airflow's REST API, logged in as a user would be."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

import httpx

from webhooks_devel.waiting import TIMEOUT

Json = dict[str, Any]


def _run_path(dag_id: str, run_id: str) -> str:
    return f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"


class RestClient:
    """``http`` carries the login, for any path of the server and for answers that are not 2xx."""

    def __init__(self, base_url: str, username: str, password: str) -> None:
        # Without keep-alive no request meets a connection that a restarted server has closed.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=base_url, timeout=TIMEOUT, trust_env=False, limits=limits)
        login = self.http.post("/auth/token", json={"username": username, "password": password})
        self.token: str = login.raise_for_status().json()["access_token"]
        self.http.headers["Authorization"] = f"Bearer {self.token}"

    def request(self, method: str, path: str, json: Any = None, **params: Any) -> Any:
        """Call a path below ``/api/v2`` and return its JSON."""
        response = self.http.request(method, f"/api/v2{path}", json=json, params=params)
        if not response.is_success:
            message = f"{method} {path} answered {response.status_code}: {response.text}"
            raise httpx.HTTPStatusError(message, request=response.request, response=response)
        return response.json() if response.content else None

    def collect(self, path: str, field: str, **params: Any) -> list[Json]:
        """Return the items of every page."""
        items: list[Json] = []
        while True:
            page = self.request("GET", path, limit=100, offset=len(items), **params)
            items += page[field]
            if not page[field] or len(items) >= page["total_entries"]:
                return items

    def dags(self) -> list[Json]:
        return self.collect("/dags", "dags")

    def import_errors(self) -> dict[str, str]:
        return {e["filename"]: e["stack_trace"] for e in self.collect("/importErrors", "import_errors")}

    def pause(self, dag_id: str, paused: bool = True) -> None:
        self.request("PATCH", f"/dags/{dag_id}", {"is_paused": paused}, update_mask="is_paused")

    def trigger(self, dag_id: str, conf: Json | None = None, run_id: str | None = None) -> str:
        """Start a run and return its id."""
        body = {"logical_date": None, "conf": conf or {}, "dag_run_id": run_id}
        return self.request("POST", f"/dags/{dag_id}/dagRuns", body)["dag_run_id"]

    def clear(self, dag_id: str, run_id: str, task_ids: list[str] | None = None) -> None:
        """Clear a whole run, or some of its tasks."""
        if task_ids is None:
            self.request("POST", f"{_run_path(dag_id, run_id)}/clear", {"dry_run": False})
        else:
            body = {"dry_run": False, "only_failed": False, "dag_run_id": run_id, "task_ids": task_ids}
            self.request("POST", f"/dags/{dag_id}/clearTaskInstances", body)

    def mark(self, dag_id: str, run_id: str, task_id: str, state: str) -> None:
        self.request("PATCH", f"{_run_path(dag_id, run_id)}/taskInstances/{task_id}", {"new_state": state})

    def runs(self, dag_id: str) -> list[Json]:
        return self.collect(f"/dags/{dag_id}/dagRuns", "dag_runs", order_by="id")

    def run(self, dag_id: str, run_id: str) -> Json:
        return self.request("GET", _run_path(dag_id, run_id))

    def run_events(self, dag_id: str, run_id: str) -> list[Json]:
        """Return the asset events that started a run."""
        return self.request("GET", f"{_run_path(dag_id, run_id)}/upstreamAssetEvents")["asset_events"]

    def task_instances(self, dag_id: str, run_id: str) -> list[Json]:
        return self.collect(f"{_run_path(dag_id, run_id)}/taskInstances", "task_instances")

    def task_states(self, dag_id: str, run_id: str) -> dict[str, str | None]:
        """Return the states by task id. An expanded task's instances are named ``task[0]`` and so on."""
        return {
            ti["task_id"] + (f"[{ti['map_index']}]" if ti["map_index"] >= 0 else ""): ti["state"]
            for ti in self.task_instances(dag_id, run_id)
        }

    def xcom(self, dag_id: str, run_id: str, task_id: str, key: str = "return_value", **params: Any) -> Any:
        path = f"{_run_path(dag_id, run_id)}/taskInstances/{task_id}/xcomEntries/{quote(key, safe='')}"
        return self.request("GET", path, stringify=False, **params)["value"]

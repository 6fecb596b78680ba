"""A Human-in-the-loop request on a live Airflow, answered over the REST API as a person would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

if TYPE_CHECKING:
    import httpx

    from webhooks_devel.live import LiveAirflow


@dataclass(frozen=True)
class Question:
    live: LiveAirflow
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1

    @property
    def path(self) -> str:
        run = f"/api/v2/dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"
        return f"{run}/taskInstances/{self.task_id}/{self.map_index}/hitlDetails"

    def read(self) -> dict[str, Any] | None:
        """Return the request with its task instance, or None before it has been asked."""
        response = self.live.api.http.get(self.path)
        return None if response.status_code == 404 else response.raise_for_status().json()

    def wait(self, state: str) -> Self:
        """Wait until the question has been asked and its task is in this state."""
        self.live.wait_until(
            f"{self.task_id} of {self.dag_id} to have asked, and be {state}",
            lambda: (request := self.read()) and request["task_instance"]["state"] == state,
        )
        return self

    def answer(self, *chosen: str, user: str = "admin", **params_input: Any) -> httpx.Response:
        body = {"chosen_options": chosen, "params_input": params_input}
        return self.live.login(user).http.patch(self.path, json=body)

"""Addresses of our pages and of Airflow's, under any ``base_url``."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote, urlencode

from airflow_webhooks.core.compat import LoopPass
from airflow_webhooks.core.ui.views import BROWSE_ROUTE, URL_PREFIX
from airflow_webhooks.shared.features import TASK_TAB


@dataclass(frozen=True)
class Links:
    root: str
    """The path at which our application is mounted."""
    in_tab: bool = False

    @property
    def airflow(self) -> str:
        return self.root.removesuffix(URL_PREFIX)

    @property
    def browse(self) -> str:
        """Where the menu item leads."""
        return f"{self.airflow}/plugin/{BROWSE_ROUTE}"

    @property
    def target(self) -> str:
        """Of links to ``page``. From a tab they open under Browse, whose address Airflow keeps."""
        return "_top" if self.in_tab else "_self"

    def page(self, path: str, /, **parameters: object) -> str:
        # Keys and run ids go in the query: Airflow's router would decode them in a path.
        query = urlencode({name: value for name, value in parameters.items() if value}, quote_via=quote)
        own = f"{self.root}/{path}?{query}".removesuffix("?")
        return f"{self.browse}{own}" if self.in_tab else own

    def dag(self, dag_id: str) -> str:
        return f"{self.airflow}/dags/{_segment(dag_id)}"

    def run(self, dag_id: str, run_id: str) -> str:
        return f"{self.dag(dag_id)}/runs/{_segment(run_id)}"

    def task(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        map_index: int | None = None,
        loop_pass: LoopPass | None = None,
        tab: str = "",
    ) -> str:
        mapped = f"/mapped/{map_index}" if map_index is not None and map_index >= 0 else ""
        page = f"{self.run(dag_id, run_id)}/tasks/{_segment(task_id)}{mapped}/{tab}"
        return page.removesuffix("/") + _region(loop_pass)

    def task_tab(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, loop_pass: LoopPass | None
    ) -> str:
        return self.task(dag_id, run_id, task_id, map_index, loop_pass, TASK_TAB)

    def response(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, loop_pass: LoopPass | None
    ) -> str:
        """Airflow's REST route for answering a Human-in-the-loop request."""
        run = f"{self.airflow}/api/v2/dags/{_segment(dag_id)}/dagRuns/{_segment(run_id)}"
        return f"{run}/taskInstances/{_segment(task_id)}/{map_index}/hitlDetails{_region(loop_pass)}"


def _region(of: LoopPass | None) -> str:
    return f"?region_id={of.region_id}&region_index={of.region_index}" if of else ""


def _segment(name: str) -> str:
    return quote(name, safe="")

import asyncio
import html
import re

import httpx
import pytest
from airflow import settings
from airflow.models.hitl import HITLDetail
from airflow.sdk import DAG

from airflow_webhooks.core.ui import answers
from airflow_webhooks.core.ui.answers import fields_of
from webhooks_devel.dags import Work


async def say_yes(client, path):
    transport = httpx.ASGITransport(client.app)
    async with httpx.AsyncClient(transport=transport, headers=client.headers) as http:
        sent = await http.patch(f"http://testserver{path}", json={"chosen_options": ["Yes"]})
    await settings.async_engine.dispose()  # Its connections belong to this event loop.
    return sent


@pytest.fixture
def answer_in_tab(login, session, monkeypatch):
    """Has a task instance ask, and sends an answer to wherever the form in its tab points."""
    monkeypatch.setattr(answers, "open_request", lambda ti, session: ti.hitl_detail)

    def answer(ti, **address):
        ti.state = "awaiting_input"
        session.add(HITLDetail(ti_id=ti.id, subject="Go on?", options=["Yes"]))
        session.commit()
        address |= {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id}
        [url] = re.findall(r'data-url="(.*?)"', login("admin").get("/task", params=address).text)
        sent = asyncio.run(say_yes(login("admin"), html.unescape(url)))
        assert sent.status_code == 200, sent.text
        session.rollback()
        return session.get_one(HITLDetail, ti.id).chosen_options

    return answer


def test_the_form_answers_its_own_map_index(answer_in_tab, sync_dags, trigger_run, stage, scheduler):
    with DAG("mapped") as dag:
        Work.partial(task_id="ask").expand(item=[1, 2, 3])
    sync_dags(dag)
    run = trigger_run("mapped")
    scheduler.step()
    assert answer_in_tab(stage.task_instances(run)[1], map_index=1) == ["Yes"]


@pytest.mark.airflow("3.4")
def test_the_form_answers_the_pass_of_a_loop_that_asks(
    answer_in_tab, sync_dags, trigger_run, stage, scheduler
):
    from webhooks_devel.loops import GO_ON, LoopingRun, looping_dag

    sync_dags(looping_dag())
    loop = LoopingRun(trigger_run("looping"), stage, scheduler)
    loop.report(loop.reach_gate(), **GO_ON)
    assert answer_in_tab(loop.instances("work")[1], map_index="{MAP_INDEX}") == ["Yes"]


@pytest.mark.parametrize(
    ("param", "control", "text"),
    [
        ("a bare value", "string", "a bare value"),
        ({"a": 1}, "json", '{"a": 1}'),
        ({"value": False, "description": None, "schema": {}}, "boolean", "false"),
        ({"value": None, "description": None, "schema": {"type": ["null", "boolean"]}}, "choice", ""),
        ({"value": None, "description": None, "schema": {"type": ["null", "integer"]}}, "integer", ""),
        ({"value": "1", "description": None, "schema": {"type": ["string", "integer"]}}, "json", '"1"'),
        ({"value": 2, "description": None, "schema": {"enum": [1, 2]}}, "choice", "2"),
    ],
)
def test_a_param_gets_a_control_that_keeps_its_type(param, control, text):
    [field] = fields_of(HITLDetail(params={"name": param}))
    assert (field.control, field.text) == (control, text)

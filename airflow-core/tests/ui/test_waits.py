import html

import pytest
from airflow._shared.timezones import timezone
from airflow.sdk import DAG, task

from airflow_webhooks.core.connections.refusals import Bucket, Cause, Tally, add_refusals, hour_of
from airflow_webhooks.core.waits.callbacks import take_call
from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch
from webhooks_devel import dags, github
from webhooks_devel.waits import Try


@pytest.fixture
def waiting(sync_dags, trigger_run, scheduler, make_wait, stage):
    """Two runs of ``preview`` and one of ``hush_dag`` wait. A delivery resumes all but the second."""
    sync_dags(*(dags.preview(dag_id, schedule=None, cancel_on=None) for dag_id in ("preview", "hush_dag")))
    runs = [trigger_run(dag_id) for dag_id in ("preview", "preview", "hush_dag")]
    scheduler.step()
    for run, number in zip(runs, (7, 8, 7), strict=True):
        make_wait(run, match={"number": number})
    receipt = stage.send(github.pull_request("closed", 7), delivery_id="guid-closed")
    return [run.run_id for run in runs], receipt.inbound_delivery_id


def test_waits_are_listed_to_those_who_may_read_their_tasks(login, waiting):
    def listed(user, **filters):
        page = login(user).get("/api/waits", params=filters).raise_for_status().json()
        return [(w["dag_id"], w["state"], w["inbound_delivery_id"]) for w in page["waits"]], page[
            "next_cursor"
        ]

    _, delivery = waiting
    everything = [
        ("preview", "registered", None),
        ("hush_dag", "resumed", delivery),
        ("preview", "resumed", delivery),
    ]
    assert listed("admin") == (everything, None)
    for limit in (1, 2):
        first, cursor = listed("admin", limit=limit)
        assert first + listed("admin", cursor=cursor)[0] == everything
    assert listed("admin", state="registered", webhook="github")[0] == everything[:1]
    assert listed("integrator") == (everything[::2], None)
    assert listed("author")[0] == [("preview", "registered", None), ("preview", "resumed", None)]
    assert listed("author", dag_id="hush_dag") == listed("no_tasks") == ([], None)


def test_a_delivery_shows_only_the_waits_that_its_reader_may_read(login, waiting):
    _, delivery = waiting
    for path in (f"/api/deliveries/{delivery}", "/deliveries", "/timeline?correlation_key=my-org/web%237"):
        assert "hush_dag" in login("admin").get(path).text
        limited = login("integrator").get(path).text
        assert ("preview" in limited, "hush_dag" in limited) == (True, False)
    [effect] = login("integrator").get(f"/api/deliveries/{delivery}").json()["effects"]
    assert (effect["kind"], effect["task_id"]) == ("resumed", "deploy")


def test_tabs_show_the_wait_and_keep_its_delivery_to_readers_of_the_connection(login, waiting):
    (resumed, still_waiting, _), _ = waiting

    def tab(user, name, **address):
        return login(user).get(f"/{name}", params={"dag_id": "preview", **address}).raise_for_status().text

    for name in ("run", "task"):
        assert "number = <b>8</b>" in tab("author", name, run_id=still_waiting, task_id="deploy")
        limited, whole = (tab(user, name, run_id=resumed, task_id="deploy") for user in ("author", "admin"))
        assert ("Resumed" in limited, "my-org/web#7" in limited, "my-org/web#7" in whole) == (
            True,
            False,
            True,
        )
    assert ("<b>8</b>" in tab("author", "dag"), "<b>7</b>" in tab("author", "dag")) == (True, False)


def test_a_gate_shows_what_it_has_and_lacks(login, make_wait, stage):
    until = WebhookMatch("github", match={"review_state": "approved"}, correlation_key_conf="pr")
    run = make_wait(parked=False)
    run.conf = {"pr": "my-org/web#7"}
    task, address = Try(stage.task_instances(run, "deploy")[0].id), {"dag_id": "waiter", "run_id": run.run_id}
    stage.send(github.review("approved", 7, sender="ana"))
    task.register_gate(until=until, for_each={"sender": ["ana", "ben"]}).park()
    gate = login("admin").get("/api/waits").raise_for_status().json()["waits"][0]["gate"]
    assert (gate["has"], gate["lacks"], gate["needs"]) == (["ana"], ["ben"], 1)
    tab = login("admin").get("/task", params=address | {"task_id": "deploy"}).raise_for_status().text
    assert "the gate has 'ana' and lacks 'ben'" in html.unescape(tab)


def test_a_gate_keeps_what_senders_wrote_to_readers_of_the_connection(login, waiting, stage):
    run = stage.runs("preview")[1]
    run.conf = {"pr": "my-org/web#9"}
    task = Try(stage.task_instances(run, "deploy")[0].id)
    stage.send(github.review("approved", 9, sender="hush-reviewer"))
    task.start().register_gate(
        until=WebhookMatch("github", correlation_key_conf="pr"), for_each={"sender": 2}
    )
    limited, whole = (login(user).get("/api/waits").raise_for_status().text for user in ("author", "admin"))
    assert "has 1 of 2 values" in limited
    for secret in ("hush-reviewer", "my-org/web#9"):
        assert (secret in limited, secret in whole) == (False, True)


def test_callbacks_and_gates_with_about_show_where_their_kin_do(
    login, sync_dags, trigger_run, stage, settings, monkeypatch
):
    settings(names="github", public_url="https://hooks.test/webhooks/")
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", "inbound-webhook://:secret@")
    closed = WebhookMatch("github", events=["pull_request"])
    with DAG("preview") as dag:
        task.webhook_callback(task_id="job", match={"$.status": "done"})(lambda callback_url: None)()
        WaitForWebhookOperator(task_id="gate", until=closed, about="my-org/web#{{ params.pr }}")
    sync_dags(dag)
    stage.put(run := trigger_run("preview"), {"job": "running", "gate": "running"})
    gate, job = (Try(ti.id) for ti in stage.task_instances(run))
    add_refusals(
        {Bucket("_callback", hour_of(run.queued_at), Cause.UNKNOWN_TOKEN): Tally(3, run.queued_at)},
        session=stage.session,
    )
    stage.session.commit()
    gate.register_gate(until=closed, about="my-org/web#8").park()
    take_call(job.register_callback({"$.status": "done"}).park().wait, {"status": "hush"}, timezone.utcnow())

    def page(path, user="admin"):
        return html.unescape(login(user).get(path).raise_for_status().text)

    callback, about = login("admin").get("/api/waits").json()["waits"]
    assert (callback["webhook"], callback["match"]) == ("_callback", {"$.status": ["done"]})
    assert (about["gate"]["has_own_key"], about["gate"]["conditions"][0]["about"]) == (True, "'my-org/web#8'")
    for words in (
        "at its own callback URL",
        "my-org/web#{{ params.pr }}",
        "about 'my-org/web#8'",
        ">its callback URL<",
    ):
        assert words in page("/dag?dag_id=preview")
    [call] = login("admin").get("/api/deliveries", params={"webhook": "_callback"}).json()["deliveries"]
    shown = page(f"/deliveries/{call['inbound_delivery_id']}")
    assert ("the delivery has 'hush'" in shown, "Replay…" in shown) == (True, False)
    assert f"/deliveries/{call['inbound_delivery_id']}" in page("/deliveries")
    assert login("author").get(f"/api/deliveries/{call['inbound_delivery_id']}").status_code == 404
    assert "No such callback" in page("/webhooks")
    assert "https://hooks.test/webhooks/github" in page("/webhooks")

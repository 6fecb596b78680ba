import pytest

from webhooks_devel import dags, github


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
        ("hush_dag", "resumed", delivery),
        ("preview", "registered", None),
        ("preview", "resumed", delivery),
    ]
    assert listed("admin") == (everything, None)
    first, cursor = listed("admin", limit=2)
    assert first + listed("admin", cursor=cursor)[0] == everything
    assert listed("admin", state="registered", webhook="github")[0] == everything[1:2]
    assert listed("integrator") == (everything[1:], None)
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

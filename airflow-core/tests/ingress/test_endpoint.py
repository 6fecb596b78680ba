"""The endpoint inside the test process, on a real database."""

import asyncio
import gc
import json
import weakref
from urllib.parse import urlencode

import httpx
import hypothesis
import pytest
from airflow.models import Connection, DagRun
from airflow.models.asset import AssetEvent
from airflow.sdk import DAG, BaseOperator
from hypothesis import strategies as st
from sqlalchemy import func, select, update
from starlette.responses import PlainTextResponse
from structlog.testing import capture_logs

from airflow_webhooks.core import telemetry
from airflow_webhooks.core.connections import cache
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.deliveries.payloads import payload_of
from airflow_webhooks.core.ingress import bodies, endpoint, refusals
from airflow_webhooks.core.ingress.endpoint import Endpoint
from airflow_webhooks.core.sources.base import Fields
from airflow_webhooks.core.sources.payloads import MAX_DEPTH
from airflow_webhooks.core.sources.registry import BUILT_IN
from airflow_webhooks.core.sources.request import MalformedError
from airflow_webhooks.sdk import WebhookMatch, WebhookTopic
from webhooks_devel import github, senders
from webhooks_devel.mangling import mangled
from webhooks_devel.senders import EXTRAS, TYPICAL, WITH_SECRET, make_webhook, secret_of

LABELED = github.pull_request("labeled", label="preview")
MIB = 1024 * 1024


@pytest.fixture
def serve(session, settings, monkeypatch):
    """Serves a webhook for every source, and ``broken``, which has no connection."""
    monkeypatch.setattr(refusals, "WRITE_INTERVAL_SECONDS", 3600)
    for source in BUILT_IN:
        extra = json.dumps(EXTRAS.get(source, {}))
        session.add(
            Connection(f"webhook_{source}", "inbound_webhook", password=secret_of(source), extra=extra)
        )
    session.commit()

    def serve(root_path="", **options):
        settings(names=",".join([*BUILT_IN, "broken"]), **options)
        transport = httpx.ASGITransport(Endpoint(PlainTextResponse("Airflow")), root_path=root_path)
        return httpx.AsyncClient(transport=transport, base_url="http://airflow.test")

    return serve


@pytest.fixture
def client(serve):
    return serve()


def post(client, payload=LABELED, event="pull_request", path="/webhooks/github", **signing):
    body, headers = github.sign(payload, event, **signing)
    return client.post(path, content=body, headers=headers)


def post_as(client, source, body, event=None, **options):
    request = make_webhook(source).signed_request(body, event=event, **options)
    return client.post(f"/webhooks/{source}", content=request.body, headers=request.headers)


def count(session, model=inbound_delivery):
    session.rollback()
    return session.scalar(select(func.count()).select_from(model))


@pytest.fixture
def subscriber(sync_dags):
    with DAG("preview", schedule=WebhookTopic("github/my-org/web/pull_request")) as dag:
        BaseOperator(task_id="deploy")
    sync_dags(dag)


async def test_every_source_is_recorded_once(serve, session):
    client = serve()
    for source in WITH_SECRET:
        payload, event = TYPICAL[source]
        given = (
            {} if isinstance(make_webhook(source).source.delivery_id_at, Fields) else {"delivery_id": "d1"}
        )
        expected = senders.read(source, payload, event, **given).description.delivery_id
        for _ in range(2):
            answer = await post_as(client, source, json.dumps(payload).encode(), event, **given)
            assert answer.status_code == (200 if source in ("slack", "linear") else 202)
            [entry] = answer.json().get("deliveries", [answer.json()])
            assert entry["delivery_id"] == given.get("delivery_id", expected)
    assert count(session) == len(WITH_SECRET)


async def test_an_ignored_delivery_is_told_why_and_does_nothing(client, sync_dags, session):
    from airflow_webhooks.core.diagnostics.explain import explain_dry_run

    with DAG("billing", schedule=WebhookTopic("stripe/payment_intent.succeeded")) as dag:
        BaseOperator(task_id="bill")
    sync_dags(dag)
    payload = TYPICAL["stripe"].payload | {"account": "acct_1"}
    answer = await post_as(client, "stripe", json.dumps(payload).encode())
    assert (answer.status_code, answer.json()["outcome"]) == (200, "ignored")
    assert "accept_test_events" in answer.json()["detail"]
    assert (count(session), count(session, AssetEvent)) == (0, 0)
    prediction = explain_dry_run(senders.read("stripe", payload), session=session)
    assert (prediction.outcome, prediction.findings[0].message) == ("ignored", answer.json()["detail"])
    await post_as(client, "stripe", json.dumps(payload | {"livemode": True}).encode())
    assert count(session, AssetEvent) == 1


@hypothesis.settings(max_examples=150, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(data=st.data())
async def test_any_signed_json_is_recorded_or_refused_as_malformed(client, subscriber, data):
    source = data.draw(st.sampled_from(WITH_SECRET))
    body, event = data.draw(mangled(source))
    try:
        request = make_webhook(source).signed_request(body, event=event)
    except MalformedError:  # No sender would make it.
        hypothesis.reject()
    headers = {name: value.encode(errors="surrogatepass") for name, value in request.headers.items()}
    answer = await client.post(f"/webhooks/{source}", content=request.body, headers=headers)
    assert answer.status_code in (200, 202, 400)


async def test_a_captured_delivery_does_nothing_under_a_new_id(serve, session, subscriber):
    client = serve()
    first, replay = [await post(client, delivery_id=id) for id in ("first", "replay")]
    assert (first.status_code, first.json()) == (202, {"delivery_id": "first", "outcome": "accepted"})
    assert (replay.status_code, replay.json()["outcome"]) == (200, "duplicate")
    assert count(session, AssetEvent) == 1


async def test_twenty_concurrent_copies_act_once(serve, session, subscriber):
    client = serve()
    answers = await asyncio.gather(*(post(client, delivery_id="one") for _ in range(20)))
    assert sorted(answer.status_code for answer in answers) == [200] * 19 + [202]
    assert (count(session), count(session, AssetEvent)) == (1, 1)


async def test_a_refused_body_is_freed_without_the_garbage_collector(serve, monkeypatch):
    client, requests, make = serve(), weakref.WeakSet(), endpoint.Request
    monkeypatch.setattr(endpoint, "Request", lambda *parts: requests.add(made := make(*parts)) or made)
    gc.disable()
    try:
        assert [(await post(client, b"{")).status_code for _ in range(5)] == [400] * 5
        assert len(requests) <= 1  # The last may still be on its way out of the recorder.
    finally:
        gc.enable()


async def test_ids_that_differ_in_letter_case_stay_distinct(serve, session):
    client = serve()
    for id in ("evt_a", "evt_A"):
        await post_as(client, "stripe", b"{}", "invoice.paid", delivery_id=id)
    assert count(session) == 2


async def test_an_awkward_payload_comes_back_from_the_database_as_it_was_mended(serve, session, subscriber):
    awkward = rb'{"nul\u0000": "\ud83d \ud83d\ude00", "n": [NaN, 1e999, 1e30, 18446744073709551615, 1e18]}'
    body = json.dumps(LABELED | {"x": "HERE"}).encode().replace(b'"HERE"', awkward)
    assert (await post(serve(), body)).status_code == 202
    mended = {"nul\ufffd": "\ufffd 😀", "n": ["NaN", "1e999", "1e30", 2**64 - 1, 1e18]}
    assert session.scalar(select(AssetEvent)).extra["payload"]["x"] == mended
    assert payload_of(session.execute(select(inbound_delivery)).one())["x"] == mended


@pytest.mark.parametrize(
    ("sent", "status", "detail"),
    [
        ({"secret": "another"}, 401, "not verified"),
        ({"path": "/webhooks/nobody"}, 404, "No such webhook"),
        ({"path": "/webhooks/github/more"}, 404, "No such webhook"),
        ({"path": "/webhooks/_health"}, 405, "GET"),
        ({"path": "/webhooks/broken"}, 503, "log names the cause"),
        ({"payload": b'{"action": '}, 400, "not valid JSON"),
        ({"payload": b"[" * 200_000}, 400, f"more than {MAX_DEPTH} levels"),
        ({"event": "issues"}, 400, "signed body is that of 'pull_request'"),
        ({"payload": b" " * (MIB + 1)}, 413, f"max_body_bytes, {MIB}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_has_its_status_and_records_nothing(serve, session, sent, status, detail):
    answer = await post(serve(max_body_bytes=MIB), **sent)
    assert answer.status_code == status
    assert detail in answer.json()["detail"]
    assert ("Retry-After" in answer.headers) == (status == 503)
    assert count(session) == 0


@pytest.mark.parametrize("path", ["/airflow/webhooks/github", "/webhooks/github", "/webhooks/github/"])
async def test_paths_under_a_base_url_with_a_path(serve, path):
    assert (await post(serve(root_path="/airflow"), path=path)).status_code == 202


async def test_other_paths_and_methods(serve):
    client = serve()
    assert (await client.get("/webhooks/_health")).json() == {"status": "healthy"}
    assert (await client.get("/webhooks-and-more")).text == "Airflow"
    answer = await client.get("/webhooks/github")
    assert (answer.status_code, answer.headers["Allow"]) == (405, "POST")


async def test_slacks_handshake_is_answered_only_when_signed(serve, session):
    client, body = serve(), b'{"type": "url_verification", "challenge": "abc"}'
    answer = await post_as(client, "slack", body)
    assert (answer.status_code, answer.json()) == (200, {"challenge": "abc"})
    assert (await client.post("/webhooks/slack", content=body)).status_code == 401
    assert count(session) == 0


async def test_a_slack_modal_gets_the_empty_answer_that_closes_it(serve, session):
    answer = await post_as(serve(), "slack", urlencode({"payload": '{"type": "view_submission"}'}).encode())
    assert (answer.status_code, answer.content, count(session)) == (200, b"", 1)


async def test_a_new_secret_works_at_once_and_the_previous_one_still_does(serve, session):
    client = serve()
    assert (await post(client)).status_code == 202
    connection = session.scalar(select(Connection).filter_by(conn_id="webhook_github"))
    connection.password, connection.extra = "new", json.dumps({"previous_secret": github.SECRET})
    session.commit()
    statuses = [(await post(client, secret=secret)).status_code for secret in ("new", github.SECRET, "wrong")]
    assert statuses == [202, 202, 401]


async def test_extras_that_do_nothing_are_logged_once(serve, session):
    session.execute(
        update(Connection).values({Connection._extra: '{"path_field": "a"}', "is_extra_encrypted": False})
    )
    session.commit()
    client = serve(connection_cache_ttl=0)
    with capture_logs() as logs:
        assert [(await post(client)).status_code for _ in range(2)] == [202, 202]
    assert [entry["extras"] for entry in logs if "extras" in entry] == [("path_field",)]


async def test_a_flood_of_refusals_reads_nothing_and_logs_each_cause_once(serve, statements, monkeypatch):
    monkeypatch.setattr(cache, "SWITCH_SECONDS", 3600)
    client = serve()
    with capture_logs() as logs:
        await post(client, secret="wrong")
        with statements() as sent:
            for n in range(5):
                await post(client, secret="wrong")
                await post(client, path=f"/webhooks/nobody{n}")
                await post(client, b" " * n + b"{")
    assert len(sent) == 0
    logged = [(entry["webhook"], entry["status"]) for entry in logs if "status" in entry]
    assert logged == [("github", 401), ("other", 404), ("github", 400)]


async def test_the_rate_limit_counts_only_verified_deliveries_of_one_webhook(serve, session):
    client = serve(rate_limit_per_minute=2)
    await post(client, secret="wrong")
    answers = [await post(client, github.pull_request(number=number)) for number in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 429]
    assert 0 < int(answers[2].headers["Retry-After"]) <= 60
    assert (await post_as(client, "stripe", b"{}", "invoice.paid")).status_code == 202
    assert count(session) == 3


async def test_metrics_name_only_listed_webhooks(serve, monkeypatch):
    sent = []
    for method in ("incr", "timing"):
        monkeypatch.setattr(telemetry.stats, method, lambda name, *_, tags=None: sent.append((name, tags)))
    client = serve()
    await post(client, {}, "ping")
    await post(client, path="/webhooks/nobody")
    assert sent == [
        ("webhooks.deliveries", {"webhook": "github", "outcome": "no_subscribers"}),
        ("webhooks.delivery_duration", {"webhook": "github"}),
        ("webhooks.rejections", {"webhook": "other", "status": "404"}),
    ]


async def test_a_fault_gets_a_503_and_its_text_goes_nowhere(serve, monkeypatch):
    def fail(delivery):
        raise KeyError(github.SECRET)

    monkeypatch.setattr(endpoint, "process_deliveries", fail)
    with capture_logs() as logs:
        answer = await post(serve())
    assert answer.status_code == 503
    assert "Unexpected KeyError" in str(logs)
    assert github.SECRET not in f"{logs}{answer.text}"


async def test_an_endless_body_is_cut_off_at_the_limit(serve):
    chunks = 0

    async def endless():
        nonlocal chunks
        while True:
            chunks += 1
            yield bytes(MIB // 16)

    answer = await serve(max_body_bytes=MIB).post("/webhooks/github", content=endless())
    assert (answer.status_code, answer.headers["Connection"], chunks) == (413, "close", 17)


async def test_a_body_that_stalls_is_given_up(serve, monkeypatch):
    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    monkeypatch.setattr(bodies, "ARRIVAL_SECONDS", 0.01)
    assert (await serve().post("/webhooks/github", content=stalling())).status_code == 408


async def test_large_bodies_wait_for_room_while_small_ones_pass(serve, monkeypatch):
    client, finish = serve(max_body_bytes=MIB), asyncio.Event()
    holding = asyncio.Barrier(bodies.LARGE_BODIES_AT_ONCE + 1)
    large = github.pull_request(title="x" * (MIB // 2))

    async def slow():
        yield bytes(MIB // 2)
        await holding.wait()
        await finish.wait()

    holders = asyncio.gather(
        *(client.post("/webhooks/github", content=slow()) for _ in range(holding.parties - 1))
    )
    await holding.wait()
    with monkeypatch.context() as patch:
        patch.setattr(bodies, "WAIT_SECONDS", 0.01)
        assert (await post(client, large)).status_code == 503
    waiting = asyncio.create_task(post(client, large))
    assert (await post(client)).status_code == 202
    assert not waiting.done()
    finish.set()
    assert {answer.status_code for answer in await holders} == {401}
    assert (await waiting).status_code == 202


@pytest.fixture
def run_states(session, sync_dags, scheduler):
    """Writes a Dag that a source's topic starts and its ``closed`` cancels, and gives its runs' states."""

    def write_dag(source, topic):
        closed = WebhookMatch(source, match={"action": "closed"})
        with DAG("preview", schedule=WebhookTopic(f"{source}/{topic}"), cancel_on=closed) as dag:
            BaseOperator(task_id="deploy")
        sync_dags(dag)

        def states():
            scheduler.step(2, timers=True)
            return session.scalars(select(DagRun.state).order_by(DagRun.id)).all()

        return states

    return write_dag


@pytest.mark.parametrize(
    ("source", "topic", "make", "opened", "closed"),
    [
        (
            "gitlab",
            "my-group/*/merge_request/open",
            senders.gitlab_merge_request,
            ("open", None),
            ("close", None),
        ),
        (
            "gitea",
            "my-org/web/pull_request/opened",
            senders.gitea_pull_request,
            ("opened", "pull_request"),
            ("closed", "pull_request"),
        ),
        (
            "bitbucket",
            "my-org/web/pullrequest/created",
            senders.bitbucket_pull_request,
            ("OPEN", "pullrequest:created"),
            ("DECLINED", "pullrequest:rejected"),
        ),
    ],
)
async def test_closing_a_pull_request_cancels_its_run_alone(
    serve, run_states, source, topic, make, opened, closed
):
    client, states = serve(), run_states(source, topic)
    for number, (change, event), expected in [
        (1, opened, ["running"]),
        (2, opened, ["running", "running"]),
        (1, closed, ["failed", "running"]),
    ]:
        await post_as(client, source, json.dumps(make(change, number)).encode(), event)
        assert states() == expected


async def test_githubs_published_samples_start_and_cancel_a_run(serve, run_states, shared_payloads):
    client, states = serve(), run_states("github", "codertocat/hello-world/pull_request/labeled/bug")
    for action, expected in [("labeled", ["running"]), ("closed", ["failed"])]:
        await post(client, (shared_payloads / f"github/pull_request/{action}.payload.json").read_bytes())
        assert states() == expected


@pytest.mark.parametrize("form", [False, True])
async def test_every_published_github_sample_is_recorded(serve, session, shared_payloads, form):
    client, files = serve(), sorted(shared_payloads.glob("github/*/*.json"))
    for file in files:
        assert (await post(client, file.read_bytes(), file.parent.name, form=form)).status_code == 202, file
    assert count(session) == len({(file.parent, file.read_bytes()) for file in files}) > 0

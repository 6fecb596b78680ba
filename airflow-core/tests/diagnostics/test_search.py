import pytest
from airflow.models import DagModel
from sqlalchemy import delete, update

from airflow_webhooks.core.background import configured_jobs
from airflow_webhooks.core.db.tables import inbound_delivery, inbound_search_term
from airflow_webhooks.core.deliveries import search
from airflow_webhooks.core.deliveries.search import has_unindexed_records, index_older_records
from airflow_webhooks.core.diagnostics.feed import list_deliveries
from webhooks_devel import dags, github
from webhooks_devel.records import WEEK_START, insert_deliveries

SHA = "c0ffee1234567890abcdef1234567890abcdef12"
TWIN = SHA[:7].ljust(40, "0")
EARLIER = "abcdef0123456789abcdef0123456789abcdef01"
LONG_ID = "8f1c6a20-4b7e-11f1-9d2a-3c5e0b7a41d6"

FOUND_BY = {
    "41": {"web", "api", "old-web"},
    " #41 ": {"web", "api", "old-web"},
    "Web#41": {"web"},
    "web #41": {"web"},
    "my-org/web#41": {"web"},
    "w_b#41": set(),
    "%#41": set(),
    "!41": set(),
    "4": set(),
    "9" * 30: set(),
    "https://github.com/My-Org/web/pull/41": {"web"},
    "github.com/my-org/web/pull/41/files?w=1#diff-9": {"web"},
    "https://github.com/other/web/pull/41": set(),
    "https://github.com/%00/pull/41": set(),
    SHA[:7]: {"web", "410"},
    SHA[:9].upper(): {"web"},
    SHA: {"web"},
    f"https://github.com/my-org/web/commit/{SHA}": {"web"},
    "my-org/web:main": {"push"},
    "PR 41": {"web", "api", "old-web"},
    "pr #41": {"web", "api", "old-web"},
    "web pull request 41": {"web"},
    "My-Org/Web": {"web", "410", "push"},
    "https://github.com/my-org/web.git": {"web", "410", "push"},
    "web": {"web", "410", "push", LONG_ID},
    "other/api": set(),
    "main": {"push"},
    "refs/heads/Fix/Search": {LONG_ID},
    "change-410": {"410"},
    EARLIER[:7]: {LONG_ID},
    EARLIER: {LONG_ID},
    EARLIER[:8] + "0": set(),
    LONG_ID[:8].upper(): {LONG_ID},
    f"{LONG_ID[:14]}…": {LONG_ID},
    LONG_ID[:3]: set(),
    "8f1c6a2%": set(),
    "API": {"api"},  # The delivery's id.
    "410": {"410"},  # Its id and its number.
}


def found(session, **filters):
    ids = [delivery.delivery_id for delivery in list_deliveries(session=session, **filters).deliveries]
    assert len(ids) == len(set(ids))
    return set(ids)


@pytest.fixture
def sent(stage):
    stage.send(github.pull_request("opened", 41, sha=SHA), delivery_id="web")
    stage.send(github.pull_request("opened", 410, sha=TWIN), delivery_id="410")
    for name in ("api", "old-web"):
        stage.send(github.pull_request("opened", 41, repository=f"my-org/{name}"), delivery_id=name)
    stage.send(github.push(), delivery_id="push")
    push = github.push("fix/search", repository="a-fork/web")
    push["commits"].insert(0, {"id": EARLIER})
    stage.send(push, delivery_id=LONG_ID)


def test_a_delivery_is_found_by_what_people_have_at_hand(sent, session):
    assert {typed: found(session, search=typed) for typed in FOUND_BY} == FOUND_BY
    assert found(session, search="41", correlation_key="my-org/api#41") == {"api"}
    assert found(session, search="web", correlation_key="my-org/web#41") == {"web"}
    assert found(session, search="41", webhooks=["other"]) == set()
    assert not has_unindexed_records(session=session)


def test_a_job_indexes_the_records_of_an_earlier_version(sent, session, monkeypatch):
    monkeypatch.setattr(search, "BATCH", 2)
    session.execute(update(inbound_delivery).values(repository_hash=None, branch_hash=None))
    session.execute(update(inbound_delivery).filter_by(delivery_id="api").values(key_number=None))
    session.execute(delete(inbound_search_term))
    session.commit()
    assert has_unindexed_records(session=session)
    assert found(session, search="my-org/web#41") == {"web"}
    session.commit()
    [job] = [job for job in configured_jobs() if job.name == "search"]
    job.run(lambda: None)
    assert not has_unindexed_records(session=session)
    assert {typed: found(session, search=typed) for typed in FOUND_BY} == FOUND_BY


def test_each_hosts_url_finds_its_key(session):
    urls = {
        "group/sub/app!7": "https://example.com/gitlab/group/sub/app/-/merge_requests/7/diffs",
        "group/sub/app#7": "https://gitlab.com/group/sub/app/-/issues/7",
        "team/tea#7": "http://gitea:3000/team/tea/pulls/7",
        "space/bit#7": "https://bitbucket.org/space/bit/pull-requests/7/overview",
        "PROJ/repo#7": "https://example.com/projects/PROJ/repos/repo/pull-requests/7/overview",
        "OPS-7": "https://example.atlassian.net/browse/OPS-7",
    }
    alike = {"webhook": "github", "outcome": "early", "received_at": WEEK_START}
    insert_deliveries([alike | {"delivery_id": key, "correlation_key": key} for key in urls], session=session)
    index_older_records(lambda: None)
    assert [found(session, search=url) for url in urls.values()] == [{key} for key in urls]
    assert found(session, search="app!7") == {"group/sub/app!7"}


def test_what_a_paused_dag_missed_is_found_so_until_it_is_sent_again(stage, sync_dags, session):
    sync_dags(dags.preview(is_paused_upon_creation=True))
    label = github.pull_request("labeled", label="preview")
    assert stage.send(label, delivery_id="missed").outcome == "early"  # A wait can still take it.
    stage.send(github.pull_request("opened"), delivery_id="other")
    assert (
        found(session, outcome="dag_paused") == found(session, outcome="dag_paused", search="1") == {"missed"}
    )
    session.execute(update(DagModel).values(is_paused=False))
    session.commit()
    stage.send(label, delivery_id="missed")
    assert found(session, outcome="dag_paused") == set()

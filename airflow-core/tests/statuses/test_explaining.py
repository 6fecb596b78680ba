from airflow_webhooks.core.diagnostics.explain import explain_dry_run
from webhooks_devel import github
from webhooks_devel.stage import github_delivery


def test_explain_says_what_was_written_or_why_not(hub, play, session, explain, webhooks):
    play.dag(webhook_status=None)
    before = play.send(commit="b")
    play.dag()
    assert list(explain(before)) == ["status_added_since"]
    predicted = explain_dry_run(github_delivery(github.pull_request("labeled", label="x")), session=session)
    assert [f.reason for f in predicted.findings if f.kind == "status"] == ["status_written"]
    first = play.send()
    assert list(explain(first)) == ["status_due"]
    play.go()
    message = explain(first)["status_written"]
    assert message.startswith("The status 'airflow/preview' on commit aaaaaaa of my-org/web was written at")
    assert message.endswith("as running: 'The run is in progress'.")
    assert "Commit statuses" in webhooks("explain", f"record:{first}").out
    play.start()
    assert list(explain(first)) == ["status_of_another"]

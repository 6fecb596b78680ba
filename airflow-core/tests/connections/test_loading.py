import json

import pytest
from airflow.models import Connection, Variable
from airflow.secrets.environment_variables import EnvironmentVariablesBackend
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_webhooks.core.connections import loading
from airflow_webhooks.core.connections.connection_type import FORM_FIELDS
from airflow_webhooks.core.connections.loading import WebhookOptions, build_webhook, load_webhook
from airflow_webhooks.core.deliveries.delivery import AssetRoute
from airflow_webhooks.core.sources.registry import BUILT_IN, source_class

SECRET = "never to be shown"
HMAC = {"source_type": "hmac_json", "signature_header": "X-Signature"}


def test_a_connection_in_the_database_is_read_beside_the_callers_open_transaction(session):
    session.add(Connection("webhook_github", "inbound_webhook", password=f"{SECRET}\n"))
    session.commit()
    with create_session() as callers:
        callers.add(Variable("uncommitted", "1"))
        callers.flush()
        webhook = load_webhook("github")
        callers.rollback()
    assert webhook.secrets == (SECRET,)
    assert SECRET not in repr(webhook)
    assert session.scalars(select(Variable.key)).all() == []


def test_a_connection_uri_gives_the_same_as_json(monkeypatch):
    routes = [{"topic": "github/My-Org/wéb/push/", "asset": "s3://b/k"}]
    extra = {"max_body_bytes": "100", "previous_secret": "123", "asset_routes": json.dumps(routes)}
    uri = Connection("c", "inbound_webhook", password="a/b+c", extra=json.dumps(extra)).get_uri()
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", uri)
    for webhook in (load_webhook("github"), build_webhook("github", "a/b+c", extra)):
        assert (webhook.secrets, webhook.max_body_bytes) == (("a/b+c", "123"), 100)
        assert webhook.asset_routes == (AssetRoute("github/My-Org/w%C3%A9b/push", "s3://b/k"),)


def test_an_unlisted_name_and_a_missing_connection_say_what_to_do(session):
    with pytest.raises(loading.NotListedError, match="airflow webhooks enable gitlab"):
        load_webhook("gitlab")
    with pytest.raises(loading.NoConnectionError, match="airflow webhooks add github"):
        load_webhook("github")


def test_a_backend_that_fails_is_not_taken_for_a_missing_connection(session, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError(SECRET)

    monkeypatch.setattr(EnvironmentVariablesBackend, "get_connection", fail)
    with pytest.raises(loading.BackendError, match=r"EnvironmentVariablesBackend raised ConnectionError\. "):
        load_webhook("github")


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"conn_type": "http"}, loading.WrongConnectionTypeError, "Change it to 'inbound_webhook'"),
        ({"password": " \n"}, loading.BadSecretError, "the password is empty"),
        ({"extra": {"source_type": "standard_webhooks"}}, loading.BadSecretError, "must be base64"),
        ({"extra": {"previous_secret": "***"}}, loading.BadSecretError, "previous_secret .* is the mask"),
        ({"extra": {"source_type": "os:system"}}, loading.UnknownSourceError, "one of airbyte, alertmanager"),
        ({"extra": {"store_payload": "all"}}, loading.BadOptionError, "store_payload: .*'full', 'summary'"),
        ({"extra": {"max_body_bytes": "1 MB"}}, loading.BadOptionError, "max_body_bytes: .* integer"),
        ({"extra": {"previous_secret": [SECRET]}}, loading.BadOptionError, "previous_secret: .* string"),
        ({"extra": {"previous-secret": SECRET}}, loading.BadOptionError, "Did you mean 'previous_secret'"),
        ({"extra": {"asset_routes": "[{"}}, loading.BadOptionError, "asset_routes: .*line 1"),
        (
            {"extra": {"asset_routes": [{"topic": "github/*/push"}]}},
            loading.BadOptionError,
            "0.asset: Field req",
        ),
        (
            {"extra": {"asset_routes": [{"topic": "github/*", "asset": "a"}]}},
            loading.BadOptionError,
            "No deliv",
        ),
        (
            {"extra": {"asset_routes": [{"topic": "jira/x", "asset": "a"}]}},
            loading.BadOptionError,
            "never offers",
        ),
        ({"extra": {"source_type": "hmac_json"}}, loading.BadOptionError, "signature_header: Field required"),
        ({"extra": HMAC}, loading.BadOptionError, "set event_field or event_header"),
        ({"extra": HMAC | {"event_field": "a", "event_header": "b"}}, loading.BadOptionError, "not both"),
        (
            {"extra": HMAC | {"attribute_paths": {"path": "a"}}},
            loading.BadOptionError,
            "comes from path_field",
        ),
    ],
)
def test_a_broken_connection_names_its_cause_and_not_its_secret(monkeypatch, fields, error, cause):
    connection = {"conn_type": "inbound_webhook", "password": SECRET} | fields
    monkeypatch.setenv("AIRFLOW_CONN_WEBHOOK_GITHUB", json.dumps(connection))
    with pytest.raises(error, match=cause) as raised:
        load_webhook("github")
    assert "webhook_github" in str(raised.value)
    assert SECRET not in str(raised.value)


def test_empty_form_fields_notes_and_other_sources_options_do_no_harm():
    extra = dict.fromkeys(FORM_FIELDS) | {"source_type": "", "signature_encoding": "hex", "team_name": "web"}
    webhook = build_webhook("github", SECRET, extra)
    assert (webhook.source_type, webhook.store_payload) == ("github", "full")
    assert webhook.ignored_options == ("signature_encoding", "team_name")


def test_the_form_has_every_option_and_airflow_knows_the_type():
    from airflow.sdk.providers_manager_runtime import ProvidersManagerTaskRuntime

    models = [WebhookOptions, *(source_class(name).options_model for name in BUILT_IN)]
    assert FORM_FIELDS.keys() == {name for model in models for name in model.model_fields}
    assert ProvidersManagerTaskRuntime().hooks["inbound_webhook"].hook_name == "Inbound Webhook"

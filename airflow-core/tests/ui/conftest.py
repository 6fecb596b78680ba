import functools
import json
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from webhooks_devel import dags, github
from webhooks_devel.auth import GRANTS
from webhooks_devel.browser import chromium
from webhooks_devel.environment import config_variables

ROLES = {"admin": "admin", "viewer": "viewer", **dict.fromkeys(GRANTS, "viewer")}


@functools.cache
def application():
    """Building it takes seconds, so the modules share it."""
    from airflow.api_fastapi.app import create_app

    return create_app("core")


@pytest.fixture(scope="module")
def login(database, tmp_path_factory):
    """``login(user)`` gives a client of Airflow's whole application, whose paths start at ours."""
    from airflow.api_fastapi.app import init_auth_manager, purge_cached_app
    from airflow.configuration import conf

    passwords = tmp_path_factory.mktemp("auth") / "passwords.json"
    passwords.write_text(json.dumps(dict.fromkeys(ROLES, "password")))
    config = {
        ("core", "auth_manager"): "webhooks_devel.auth.LimitedAuthManager",
        ("core", "simple_auth_manager_users"): ",".join(f"{user}:{role}" for user, role in ROLES.items()),
        ("core", "simple_auth_manager_passwords_file"): passwords,
    }

    @functools.cache
    def client_of(user):
        client = TestClient(app, base_url="http://testserver/inbound-webhooks", follow_redirects=False)
        if user:
            answer = client.post(
                "http://testserver/auth/token", json={"username": user, "password": "password"}
            )
            client.headers["Authorization"] = f"Bearer {answer.raise_for_status().json()['access_token']}"
        return client

    with pytest.MonkeyPatch.context() as patch:
        for name, value in config_variables(config).items():
            patch.setenv(name, value)
        conf.invalidate_cache()
        app = application()
        app.state.auth_manager = init_auth_manager()
        yield client_of
    conf.invalidate_cache()
    purge_cached_app()


@pytest.fixture
def story(stage, sync_dags, scheduler, settings):
    """A pull request is labelled, pushed to and closed. ``preview`` and ``hush_dag`` each get a run."""
    settings(names="github,hush-hook")
    tasks = {
        "deploy": {"cancel_on": [dags.PUSHED], "cancel_state": "skipped"},
        "default_args": {"trigger_rule": "all_done"},
    }
    sync_dags(
        dags.preview(**tasks),
        dags.preview("hush_dag", schedule=dags.WebhookTopic("github/my-org/*/pull_request/labeled"), **tasks),
        dags.preview("hush_paused", is_paused_upon_creation=True),
    )
    ids = {}
    for action, fields in {"labeled": {"label": "ship-it"}, "synchronize": {}, "closed": {}}.items():
        payload = github.pull_request(action, 7, **fields)
        ids[action] = stage.send(payload, delivery_id=f"guid-{action}").inbound_delivery_id
        scheduler.step(timers=True)
    other = stage.send(github.pull_request("opened", 7), webhook="hush-hook", delivery_id="hush-guid")
    assert stage.run_states() == ["failed", "failed"]
    return SimpleNamespace(
        **ids,
        of_other_webhook=other.inbound_delivery_id,
        key="my-org/web#7",
        run_id=stage.runs("preview")[0].run_id,
        hidden_run_id=stage.runs("hush_dag")[0].run_id,
    )


@pytest.fixture(scope="module")
def tab(login, request):
    """A browser's page of the test module's ``VIEWPORT``, whose requests are answered in this process."""

    def answer(route):
        response = login("admin").get(route.request.url)
        route.fulfill(status=response.status_code, headers=dict(response.headers), body=response.content)

    with chromium() as browser:
        page = browser.new_page(viewport=request.module.VIEWPORT, timezone_id="UTC")
        page.route("**/*", answer)
        yield page


@pytest.fixture
def send(stage, scheduler):
    def send(action, **fields):
        receipt = stage.send(github.pull_request(action, **fields))
        scheduler.step()
        return receipt

    return send

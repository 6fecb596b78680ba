from unittest import mock

import httpx
import pytest
from airflow.exceptions import AirflowConfigException
from fastapi import FastAPI

from airflow_webhooks.core.ingress import warming
from airflow_webhooks.core.ingress.serving import serve_webhooks


async def statuses(apps, *paths):
    from airflow.api_fastapi.app import create_app

    app = create_app(apps)
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://airflow.test"
    ) as client:
        return app, [(await client.get(path)).status_code for path in paths]


async def test_apps_webhooks_serves_nothing_else(settings):
    settings(names="")
    others = ("/", "/docs", "/redoc", "/openapi.json", "/api/v2/version", "/execution/health", "/auth/login")
    _, found = await statuses("webhooks", "/webhooks/_health", *others, "/inbound-webhooks/api/webhooks")
    assert found == [200] + [404] * 8


async def test_the_core_app_serves_the_endpoint_once_and_ahead_of_its_middleware(database):
    app, found = await statuses("core,webhooks", "/webhooks/github", "/api/v2/version")
    assert found == [405, 200]
    assert [n for n, middleware in enumerate(app.user_middleware) if middleware.cls is serve_webhooks] == [0]


async def test_other_apps_do_not_serve_it():
    assert (await statuses("none", "/webhooks/_health"))[1] == [404]


async def test_bad_settings_stop_the_server_at_its_start(settings):
    settings(max_body_bytes="1 MB")
    with pytest.raises(AirflowConfigException, match="max_body_bytes"):
        await statuses("webhooks")


async def test_the_execution_api_is_built_before_the_server_listens(monkeypatch):
    calls = []

    async def execution_api(scope, receive, send):
        calls.append(scope["path"])
        raise RuntimeError("A fault in Airflow's app must not keep the endpoint from starting.")

    app = FastAPI()
    app.mount("/execution", execution_api)
    monkeypatch.setattr(warming, "gc", mock.Mock())
    warming.warm_up_at_start(app)
    async with app.router.lifespan_context(app):
        assert calls == ["/health"]

"""Airflow's FAB auth manager, with real users and roles. ``test_fab.py`` runs this, with FAB on the path."""

import pytest
from fastapi.testclient import TestClient

from webhooks_devel import github

from .test_access import everything_seen

READS = {("can_read", name) for name in ("DAG:preview", "DAG Runs", "Task Instances", "Assets")}
CONNECTIONS = {("can_read", "Connections")}
OWN_ROLES = {
    "author": READS,
    "integrator": READS | CONNECTIONS,
    "no_runs": {("can_read", "DAG:preview")} | CONNECTIONS,
    "deployer": READS | CONNECTIONS | {("can_edit", "DAG:preview"), ("can_edit", "DAG Run:preview")},
}


@pytest.fixture
def login(story, session, conf_vars):
    from airflow.api_fastapi.app import create_app, get_auth_manager

    conf_vars(
        {("core", "auth_manager"): "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"}
    )
    session.commit()
    app, manager, clients = create_app("core"), get_auth_manager(), {}
    with manager.flask_app.app_context():
        security = manager.security_manager
        for name, permissions in OWN_ROLES.items():
            role = security.add_role(name)
            for action, resource in permissions:
                security.add_permission_to_role(role, security.create_permission(action, resource))
        for name in (*OWN_ROLES, "Viewer", "Op"):
            user = security.add_user(
                name, name, name, f"{name}@example.com", security.find_role(name), "word"
            )
            headers = {"Authorization": f"Bearer {manager.generate_jwt(user)}"}
            clients[name] = TestClient(app, "http://testserver/inbound-webhooks", headers=headers)
    return clients.get


def test_each_role_sees_and_does_what_it_may(login, story, stage, scheduler):
    """It is one test, as building the application takes seconds."""
    run, hidden_run = story.run_id[-8:], story.hidden_run_id[-8:]
    of_deliveries = {"guid-labeled", "guid-closed", "ship-it", story.key, "hush-guid"}
    words = {"preview", run, "hush_dag", "hush_paused", hidden_run, *of_deliveries}
    for user, visible in {
        "Op": words,
        "Viewer": {"preview", run, "hush_dag", "hush_paused", story.key},
        "author": {"preview", run, story.key},
        "integrator": {"preview", run, *of_deliveries},  # FAB grants all connections or none.
        "no_runs": {"preview", *of_deliveries},
    }.items():
        text = everything_seen(login(user), story)
        assert {word for word in words if word in text} == visible, user

    labeled = stage.send(github.pull_request("labeled", 8)).inbound_delivery_id
    scheduler.step()

    def post(user, path, **body):
        return login(user).post(f"/api/{path}", json=body).status_code

    again = {"inbound_delivery_id": labeled, "dag_id": "preview", "again": True, "dry_run": True}
    assert [post(user, "replays", **again) for user in ("Viewer", "deployer", "Op")] == [404, 403, 200]
    key = {"webhook": "github", "key": "my-org/web#8"}
    assert [post(user, "cancels", **key) for user in ("Viewer", "integrator", "deployer")] == [404, 403, 403]
    assert [post("deployer", "cancels", **key, dag_id=one) for one in ("hush_dag", "preview")] == [404, 200]
    scheduler.step()
    assert [stage.run_states(dag_id)[-1] for dag_id in ("hush_dag", "preview")] == ["running", "failed"]

"""Reading a hook's address and credential from the connection. Nothing in here makes a request."""

import pytest

from airflow_webhooks.core.connections.loading import BadOptionError, build_webhook
from airflow_webhooks.core.recovery.hooks import hooks_of


def hooks(name, **extras):
    return hooks_of(build_webhook(name, "secret", {"hook_token": " t0ken\n", **extras}))


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        (
            "https://github.com/o/web.js/settings/hooks/7?tab=deliveries",
            "api.github.com/repos/o/web.js/hooks/7",
        ),
        (" GitHub.com/organizations/o/settings/hooks/7/ ", "api.github.com/orgs/o/hooks/7"),
        ("http://api.github.com/repos/o/r/hooks/7/deliveries", "api.github.com/repos/o/r/hooks/7"),
        ("https://acme.ghe.com/o/r/settings/hooks/7", "api.acme.ghe.com/repos/o/r/hooks/7"),
        ("https://git.test:8443/o/r/settings/hooks/7", "git.test:8443/api/v3/repos/o/r/hooks/7"),
        ("https://api.git.test/api/v3/orgs/o/hooks/7", "api.git.test/api/v3/orgs/o/hooks/7"),
    ],
)
def test_github_addresses(typed, url):
    assert [(hook.url, hook.token()) for hook in hooks("github", hook_url=typed)] == [
        (f"https://{url}", "t0ken")
    ]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("https://git.test/g/sub/web/-/hooks/7/edit", "git.test/api/v4/projects/g%2Fsub%2Fweb/hooks/7"),
        ("git.test/groups/g/sub/-/hooks/7/edit#events", "git.test/api/v4/groups/g%2Fsub/hooks/7"),
        ("https://git.test/lab/api/v4/projects/42/hooks/7", "git.test/lab/api/v4/projects/42/hooks/7"),
        ("https://git.test/api/v4/projects/g/web/hooks/7/events", "git.test/api/v4/projects/g%2Fweb/hooks/7"),
        ("https://git.test/api/v4/projects/g%2Fweb/hooks/7", "git.test/api/v4/projects/g%2Fweb/hooks/7"),
    ],
)
def test_gitlab_addresses(typed, url):
    assert [hook.url for hook in hooks("gitlab", hook_url=typed)] == [f"https://{url}"]


def test_several_hooks_can_feed_one_webhook():
    urls = [f"https://git.test/api/v3/orgs/o/hooks/{number}" for number in (1, 2, 1)]
    for given in (urls, ", ".join(urls)):
        assert [hook.url for hook in hooks("github", hook_url=given)] == urls[:2]
    assert hooks("github", hook_token=None) == hooks("gitea") == []


HOOK = "https://git.test/o/r/settings/hooks/7"
APP = "https://git.test/settings/apps/bot/advanced"


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ({}, "hook_url is empty"),
        ({"hook_url": 7}, "must be an address"),
        ({"hook_url": "https://git.test/o/r"}, "settings page"),
        ({"hook_url": "https://me:t0ken@git.test/o/r/settings/hooks/7"}, "settings page"),
        ({"hook_url": "ftp://git.test/o/r/settings/hooks/7"}, "settings page"),
        ({"hook_url": "https://git.test:99999/o/r/settings/hooks/7"}, "settings page"),
        ({"hook_url": HOOK, "hook_token": "***"}, "hook_token is empty"),
        ({"hook_url": HOOK, "hook_token": "t0ken\r\nHost: x"}, "token alone"),
        ({"hook_url": APP}, "takes app_id and app_private_key"),
        (
            {"hook_url": APP, "app_id": 1, "app_private_key": "-----BEGIN X-----t0ken-----END X-----"},
            ".pem file",
        ),
    ],
)
def test_a_mistake_is_named_and_leaves_the_webhook_usable(extras, cause):
    webhook = build_webhook("github", "secret", {"hook_token": "t0ken", **extras})
    with pytest.raises(BadOptionError, match=cause) as raised:
        hooks_of(webhook)
    assert "t0ken" not in f"{raised.value} {webhook!r} {webhook.source.options!r}"

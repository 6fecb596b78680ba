"""GitLab resends the copy in its log, which has no e-mail addresses."""

import json

import pytest

from webhooks_devel.senders import gitlab_merge_request, make_webhook, read

SSH_URL = "git@gitlab.example.com:group/web.git"


def merge_request(address, **fields):
    return gitlab_merge_request(description=f"Signed-off-by:\n{address} <{address}>", **fields) | {
        "user": {"username": "ada", "email": address},
        "repository": {"url": SSH_URL},
    }


def push(address):
    return {"object_kind": "push", "ref": "refs/heads/main", "commits": [{"author": {"email": address}}]}


def repeat_key(payload):
    # Rails escapes the angle brackets.
    body = json.dumps(payload).replace("<", "\\u003c").replace(">", "\\u003e").encode()
    return read(make_webhook("gitlab", "a secret token"), body, delivery_id="the same").repeat_key


@pytest.mark.parametrize("event", [merge_request, push])
def test_a_resend_is_a_repeat(event):
    assert repeat_key(event("ada+ci@mail.example.com")) == repeat_key(event("[REDACTED]"))


def test_a_resend_is_a_repeat_if_only_whole_values_were_redacted():
    first = merge_request("ada@example.com")
    assert repeat_key(first) == repeat_key(first | {"user": {"username": "ada", "email": "[REDACTED]"}})
    assert repeat_key(push("o'neil@localhost")) == repeat_key(push("[REDACTED]"))


def test_another_event_is_no_repeat():
    assert repeat_key(merge_request("ada@example.com")) != repeat_key(merge_request("[REDACTED]", number=8))


def test_a_body_without_addresses_keeps_the_digest_that_is_on_record():
    body = json.dumps(merge_request("[REDACTED]", title="Bump left-pad@1 for @ada")).encode()
    assert make_webhook("gitlab").source.as_resent(body) == body

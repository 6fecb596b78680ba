"""A whole commit hash and its first 12 characters find each other."""

import pytest

from webhooks_devel.github import pull_request

SHA = "0123456789" * 4


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(("wanted", "sent"), [(SHA, SHA[:12]), (SHA[:12], SHA)])
def test_a_wait_takes_a_hash_of_the_other_length(gate, stage, wanted, sent, is_early):
    if is_early:
        stage.send(pull_request("closed", sha=sent))
    gate.register(match={"head_sha": wanted}).park()
    if not is_early:
        stage.send(pull_request("closed", sha=sent))
    assert gate.state == "scheduled"

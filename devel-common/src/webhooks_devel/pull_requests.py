"""What each code host sends about the checks, reviews and labels of one pull request, by the second."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from webhooks_devel import github
from webhooks_devel.github import REPOSITORY, Json
from webhooks_devel.senders import bitbucket_pull_request, gitlab_merge_request

START = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=2)
FIRST, SECOND = "1a" * 20, "2b" * 20
"""The pull request's commits."""


class Sent(NamedTuple):
    source: str
    event: str | None
    payload: Json


def at(second: int | None) -> str | None:
    return None if second is None else (START + timedelta(seconds=second)).isoformat()


def _about_commit(**fields: Any) -> Json:
    shared = github.pull_request()
    return {"repository": shared["repository"], "sender": shared["sender"], **fields}


def _action(conclusion: str | None) -> str:
    return "completed" if conclusion else "in_progress"


class GitHub:
    source = "github"

    def pull(self, action: str, second: int, sha: str = FIRST, **fields: Any) -> Sent:
        payload = github.pull_request(action, 7, sha=sha, updated_at=at(second), **fields)
        return Sent(self.source, "pull_request", payload)

    def opened(self) -> Sent:
        return self.pull("opened", 0)

    def new_commit(self, second: int) -> Sent:
        return self.pull("synchronize", second, SECOND)

    def review(self, who: str, state: str, second: int, sha: str = FIRST, **fields: Any) -> Sent:
        payload = github.review(state, 7, sha=sha, sender=who, submitted_at=at(second), **fields)
        payload["review"]["id"] = second
        return Sent(self.source, "pull_request_review", payload)

    def withdrawal(self, who: str, state: str, given: int, second: int) -> Sent:
        """Somebody else dismisses the review that was given in that second."""
        sent = self.review(who, "dismissed", given)
        sent.payload.update(action="dismissed", sender={"login": "admin"})
        sent.payload["pull_request"]["updated_at"] = at(second)
        return sent

    def labels(self, before: str, after: str, second: int) -> Sent:
        """Each letter is a label."""
        [label] = set(before) ^ set(after)
        return self.pull("labeled" if label in after else "unlabeled", second, label=label, labels=after)

    def check(
        self, name: str, conclusion: str | None, second: int, id: int, suite: int = 1, **fields: Any
    ) -> Sent:
        """``set_off`` is the second in which its suite was created."""
        created_at, action = at(fields.pop("set_off", 1)), fields.pop("action", None)
        payload = github.check_run(name, conclusion, 7, completed_at=at(second), **{"sha": FIRST} | fields)
        payload["check_run"] |= {"id": id, "check_suite": {"id": suite, "created_at": created_at}}
        return Sent(self.source, "check_run", payload | ({"action": action} if action else {}))

    def workflow(
        self, conclusion: str | None, second: int, id: int, attempt: int = 1, set_off: int = 1, **fields: Any
    ) -> Sent:
        run = {"id": id, "name": "test", "workflow_id": 1, "run_attempt": attempt, "conclusion": conclusion}
        run |= {"head_sha": FIRST, "head_branch": "main", "created_at": at(set_off), "updated_at": at(second)}
        return Sent(
            self.source, "workflow_run", _about_commit(action=_action(conclusion), workflow_run=run | fields)
        )

    def status(self, state: str, second: int) -> Sent:
        times = dict.fromkeys(("created_at", "updated_at"), at(second))
        return Sent(self.source, "status", _about_commit(sha=FIRST, context="test", state=state, **times))


class Gitea(GitHub):
    source = "gitea"

    def new_commit(self, second: int) -> Sent:
        return self.pull("synchronized", second, SECOND)

    def review(self, who: str, state: str, second: int, sha: str = FIRST, **fields: Any) -> Sent:
        word = "approved" if state == "approved" else "rejected"
        payload = self.pull("reviewed", second, sha, sender=who).payload
        return Sent(self.source, f"pull_request_{word}", payload | {"review": {"type": f"review_{word}"}})

    def withdrawal(self, who: str, state: str, given: int, second: int) -> Sent:
        """Gitea sends no dismissal, so the reviewer gives the opposite verdict."""
        return self.review(who, "rejected" if state == "approved" else "approved", second)

    def labels(self, before: str, after: str, second: int) -> Sent:
        return self.pull("label_updated" if after else "label_cleared", second, labels=after)

    def job(self, conclusion: str | None, began: int, ended: int | None = None) -> Sent:
        """A rerun keeps the job's id."""
        job = {"id": 1, "run_id": 1, "name": "test", "head_sha": FIRST, "conclusion": conclusion}
        job |= {"started_at": at(began), "completed_at": at(ended)}
        return Sent(self.source, "workflow_job", _about_commit(action=_action(conclusion), workflow_job=job))


class GitLab:
    source = "gitlab"

    def pull(self, action: str, second: int, sha: str = FIRST, who: str = "ada", **fields: Any) -> Sent:
        payload = gitlab_merge_request(action, time=str(at(second)), last_commit={"id": sha}, **fields)
        return Sent(self.source, None, payload | {"user": {"username": who}})

    def opened(self) -> Sent:
        return self.pull("open", 0)

    def new_commit(self, second: int) -> Sent:
        return self.pull("update", second, SECOND, oldrev=FIRST)

    def review(self, who: str, state: str, second: int, sha: str = FIRST) -> Sent:
        return self.pull("approval", second, sha, who)

    def withdrawal(self, who: str, state: str, given: int, second: int) -> Sent:
        return self.pull("unapproval", second, who=who)

    def reset(self, second: int) -> Sent:
        return self.pull("unapproved", second, SECOND, system=True, system_action="approvals_reset_on_push")

    def labels(self, before: str, after: str, second: int) -> Sent:
        previous, current = ([{"title": label} for label in labels] for labels in (before, after))
        sent = self.pull("update", second)
        sent.payload.update(labels=current, changes={"labels": {"previous": previous, "current": current}})
        return sent

    def pipeline(
        self, status: str, second: int, id: int, job: int = 1, set_off: int = 1, sha: str = FIRST
    ) -> Sent:
        """``job`` is the id of its newest job, which a retry raises."""
        pipeline = {"id": id, "name": "test", "sha": sha, "ref": "main", "status": status}
        pipeline |= {"created_at": at(set_off), "finished_at": None if status == "running" else at(second)}
        payload = {"object_kind": "pipeline", "object_attributes": pipeline, "builds": [{"id": job}]}
        return Sent(self.source, None, payload | {"project": gitlab_merge_request()["project"]})

    def job(self, status: str, second: int, id: int, pipeline: int = 1, set_off: int = 1) -> Sent:
        payload = {"object_kind": "build", "sha": FIRST, "ref": "main", "pipeline_id": pipeline}
        payload |= {"build_id": id, "build_name": "test", "build_status": status}
        payload |= {"build_created_at": at(set_off), "project": gitlab_merge_request()["project"]}
        return Sent(
            self.source, None, payload | {"build_finished_at": at(None if status == "running" else second)}
        )


class Bitbucket:
    source = "bitbucket"

    def pull(self, action: str, second: int, sha: str = FIRST, who: str = "ada", **fields: Any) -> Sent:
        payload = bitbucket_pull_request(time=str(at(second)))
        payload.update(actor={"nickname": who}, **fields)
        payload["pullrequest"]["source"]["commit"]["hash"] = sha[:12]
        return Sent(self.source, f"pullrequest:{action}", payload)

    def opened(self) -> Sent:
        return self.pull("created", 0)

    def new_commit(self, second: int) -> Sent:
        return self.pull("updated", second, SECOND)

    def review(self, who: str, state: str, second: int, sha: str = FIRST) -> Sent:
        given = {"date": at(second), "user": {"nickname": who}}
        if state == "approved":
            return self.pull("approved", second, sha, who, approval=given)
        return self.pull("changes_request_created", second, sha, who, changes_request=given)

    def withdrawal(self, who: str, state: str, given: int, second: int) -> Sent:
        taken = {"date": at(second), "user": {"nickname": who}}
        if state == "approved":
            return self.pull("unapproved", second, who=who, approval=taken)
        return self.pull("changes_request_removed", second, who=who, changes_request=taken)

    def status(self, state: str, second: int, set_off: int = 1, sha: str = FIRST) -> Sent:
        status: Json = {"key": "test", "state": state, "commit": {"hash": sha}, "refname": "main"}
        status |= {"created_on": at(set_off), "updated_on": at(second)}
        payload = {"repository": {"uuid": "{1}", "full_name": REPOSITORY}, "commit_status": status}
        return Sent(
            self.source, f"repo:commit_status_{'created' if second == set_off else 'updated'}", payload
        )


class BitbucketServer:
    source = "bitbucket_server"

    def pull(self, action: str, second: int, sha: str = FIRST, who: str = "ada", **fields: Any) -> Sent:
        repository = {"id": 1, "slug": "web", "project": {"key": "OPS"}}
        ref = {"displayId": "search", "latestCommit": sha, "repository": repository}
        payload = {"eventKey": f"pr:{action}", "date": at(second), "actor": {"name": who}, **fields}
        return Sent(self.source, None, payload | {"pullRequest": {"id": 7, "fromRef": ref, "toRef": ref}})

    def opened(self) -> Sent:
        return self.pull("opened", 0)

    def new_commit(self, second: int) -> Sent:
        return self.pull("from_ref_updated", second, SECOND)

    def review(self, who: str, state: str, second: int, sha: str = FIRST) -> Sent:
        participant = {"user": {"name": who}, "lastReviewedCommit": sha}
        action = "reviewer:approved" if state == "approved" else "reviewer:needs_work"
        return self.pull(action, second, sha, who, participant=participant)

    def withdrawal(self, who: str, state: str, given: int, second: int) -> Sent:
        return self.pull("reviewer:unapproved", second, who=who, participant={"user": {"name": who}})


GITHUB, GITEA, GITLAB, BITBUCKET, BITBUCKET_SERVER = (
    GitHub(),
    Gitea(),
    GitLab(),
    Bitbucket(),
    BitbucketServer(),
)

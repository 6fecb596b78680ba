"""
Reading reports from the code hosts' deliveries. No two hosts use an event's name for different things, so the
event alone picks the reader.

A record from before reports were stored is read in the same way. If its payload was not stored either, the
reports hold only what its attributes say.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import list_at, text_at, time_at
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.questions import family_of
from airflow_webhooks.core.sources.reports import (
    CheckReport,
    CommitReport,
    LabelReport,
    Rank,
    Report,
    ReviewReport,
    Stage,
)
from airflow_webhooks.shared.checks import check_mark
from airflow_webhooks.shared.digests import digest
from airflow_webhooks.shared.limits import TEXT_LENGTH
from airflow_webhooks.shared.matching import values_of

_STOPPED = frozenset({"cancelled", "canceled", "timed_out", "stale"})
_PENDING = frozenset({"pending", "INPROGRESS"})
_BITBUCKET_REVIEWS = {"pullrequest:approved": "approval", "pullrequest:unapproved": "approval"}
_BITBUCKET_REVIEWS |= {
    f"pullrequest:changes_request_{end}": "changes_request" for end in ("created", "removed")
}
_MOST_LABELS = 100
_HASH_LENGTH = 64


def with_reports(about: Description, payload: Payload) -> Description:
    return replace(about, reports=_read(about, lambda: payload))


def reports_of(about: Description) -> tuple[Report, ...]:
    """Return what the source stated, or else what can be told from the delivery."""
    if about.reports is not None:
        return about.reports
    is_of_code_host = "review_state" in about.caseless_attributes
    return _read(about, about.read_payload if is_of_code_host else dict)


def check_mark_of(about: Description) -> str | None:
    """Return what orders a check's delivery among those of other checks."""
    for report in about.reports or ():
        if isinstance(report, CheckReport) and report.created_at and report.commit:
            return check_mark(report.created_at, _short(report.name), _short(report.commit))
    return None


def thing_of(about: Description) -> str | None:
    """Return the id by which reports name the delivery's pull request or issue."""
    key = about.correlation_key
    return _short(key.stable or key.text.lower()) if key else None


def _read(about: Description, read_payload: Callable[[], Any]) -> tuple[Report, ...]:
    found: list[Report] = []
    if (read_attempt := _ATTEMPTS.get(about.event)) and (payload := read_payload()):
        found.append(_check(about, read_attempt(payload)))
    elif "workflow" in about.attributes:
        found.append(CheckReport(_check_name(about)))
    if pull := thing_of(about):
        found += _labels(about, pull)
        if _attribute(about, "review_state") not in (None, "commented"):
            found += _review(about, pull, read_payload())
        elif about.event == "pullrequest:updated" or "synchronize" in values_of(about.attributes, "action"):
            found += _head(about, pull, _changed_at(about, read_payload()))
    return tuple(found)


def _attribute(about: Description, name: str) -> str | None:
    return text_at(about.attributes, name)


def _commit(given: str | None) -> str | None:
    return given and given[:_HASH_LENGTH]


def _short(*parts: object) -> str:
    return digest(*parts)[:20]


def _milliseconds(time: datetime | None) -> int:
    return int(time.timestamp() * 1000) if time else 0


def _number(payload: object, path: str) -> int:
    text = text_at(payload, path) or ""
    return int(text) if text.isdecimal() and len(text) < 19 else 0


class _Attempt(NamedTuple):
    """One attempt at a check, as a payload shows it."""

    place: tuple[str | None, ...] | None
    """Tells checks of one name and commit apart."""
    numbers: Rank = ()
    """Numbers that rise with each attempt, such as the run's id and its attempt number."""
    created_at: datetime | None = None
    began_at: datetime | None = None
    ended_at: datetime | None = None
    name: str | None = None
    """The part of the check's name that the attribute ``workflow`` leaves out, such as a job's name."""
    has_own_place: bool = False
    """``place`` is one suite or pipeline, so a check that supersedes this one has a different ``place``."""


def _github_check_run(payload: Payload) -> _Attempt:
    # A name is unique only within its suite, and a rerun has a greater id.
    run = payload.get("check_run")
    suite = text_at(run, "check_suite.id")
    return _Attempt(
        (suite,) if suite else None,
        (_number(run, "id"),),
        time_at(run, "check_suite.created_at", "started_at"),
        ended_at=time_at(run, "completed_at"),
        has_own_place=True,
    )


def _github_check_suite(payload: Payload) -> _Attempt:
    suite = payload.get("check_suite")
    updated_at = time_at(suite, "updated_at")
    return _Attempt(
        (text_at(suite, "id"),),
        (_number(suite, "id"),),
        time_at(suite, "created_at"),
        updated_at,
        updated_at if text_at(suite, "conclusion") else None,
        name=text_at(suite, "app.id"),
        has_own_place=True,
    )


def _workflow_run(payload: Payload) -> _Attempt:
    run = payload.get("workflow_run")
    return _Attempt(
        tuple(text_at(run, name) for name in ("workflow_id", "path", "event", "head_branch")),
        (_number(run, "id"), _number(run, "run_attempt")),
        time_at(run, "created_at", "started_at"),
        time_at(run, "run_started_at", "started_at"),
        time_at(run, "completed_at", "updated_at") if text_at(run, "conclusion") else None,
    )


def _workflow_job(payload: Payload) -> _Attempt:
    job = payload.get("workflow_job")
    return _Attempt(
        (text_at(job, "workflow_name", "run_id"), text_at(job, "head_branch")),
        (_number(job, "id"), _number(job, "run_attempt")),
        time_at(job, "created_at"),
        time_at(job, "started_at"),
        time_at(job, "completed_at"),
        name=text_at(job, "name"),
        has_own_place=not text_at(job, "workflow_name"),
    )


def _commit_status(payload: Payload) -> _Attempt:
    return _Attempt((), (_number(payload, "id"),), began_at=time_at(payload, "updated_at", "created_at"))


def _bitbucket_status(payload: Payload) -> _Attempt:
    status = payload.get("commit_status")
    return _Attempt((), (), time_at(status, "created_on"), time_at(status, "updated_on"))


def _gitlab_pipeline(payload: Payload) -> _Attempt:
    # A retry keeps the pipeline's id, and adds a job with a higher id.
    pipeline, jobs = payload.get("object_attributes"), list_at(payload, "builds")
    source = text_at(pipeline, "source")
    is_child = source == "parent_pipeline"
    return _Attempt(
        (source, text_at(pipeline, "id" if is_child else "ref")),
        (_number(pipeline, "id"), max((_number(job, "id") for job in jobs), default=0)),
        time_at(pipeline, "created_at"),
        max(filter(None, (time_at(job, "started_at") for job in jobs)), default=None),
        time_at(pipeline, "finished_at"),
        has_own_place=is_child,
    )


def _gitlab_job(payload: Payload) -> _Attempt:
    return _Attempt(
        (text_at(payload, "pipeline_id"),),
        (_number(payload, "build_id"),),
        time_at(payload, "build_created_at"),
        time_at(payload, "build_started_at"),
        time_at(payload, "build_finished_at"),
        has_own_place=True,
    )


_ATTEMPTS: dict[str, Callable[[Payload], _Attempt]] = {
    "check_run": _github_check_run,
    "check_suite": _github_check_suite,
    "workflow_run": _workflow_run,
    "workflow_job": _workflow_job,
    "status": _commit_status,
    "pipeline": _gitlab_pipeline,
    "build": _gitlab_job,
    "repo:commit_status_created": _bitbucket_status,
    "repo:commit_status_updated": _bitbucket_status,
}


def _check_name(about: Description, rest: str | None = None) -> str:
    repository = text_at(about.attributes, "repository_id", "repository")
    return _short(min(family_of(about.event)), repository, _attribute(about, "workflow"), rest)


def _check(about: Description, attempt: _Attempt) -> CheckReport:
    action, conclusion = _attribute(about, "action"), _attribute(about, "conclusion")
    is_asked_again = action == "rerequested"
    is_under_way = is_asked_again or conclusion is None or conclusion in _PENDING
    time = max(_milliseconds(attempt.began_at), _milliseconds(attempt.ended_at))
    if is_under_way:  # A check that is under way but still shows an end time has begun again since that end.
        step = 3 if attempt.ended_at and _milliseconds(attempt.ended_at) == time else 0
    else:  # Actions other than "completed" can show the result too, and rank below it.
        step = 2 if action in (None, "completed") else 1
    commit = _commit(_attribute(about, "head_sha"))
    gives_way = attempt.has_own_place and conclusion in _STOPPED
    return CheckReport(
        name=_check_name(about, attempt.name),
        thing=None if attempt.place is None else _short(commit, attempt.place),
        stage=Stage.UNDER_WAY if is_under_way else Stage.STOPPED if gives_way else Stage.FINAL,
        commit=commit,
        created_at=_milliseconds(attempt.created_at) or None,
        withdrawn_by=("action", "rerequested") if is_asked_again else None,
        rank=() if attempt.place is None else (*attempt.numbers, time, step),
    )


def _changed_at(about: Description, payload: object) -> Rank:
    """Rank a payload by its event time, or else by its pull request's last change."""
    paths = ("pull_request.updated_at", "object_attributes.updated_at", "changes_request.date")
    time = about.occurred_at or time_at(payload, *paths)
    return (_milliseconds(time),) if time else ()


def _head(about: Description, pull: str, rank: Rank) -> Iterator[CommitReport]:
    if commit := _commit(_attribute(about, "head_sha")):
        yield CommitReport(pull, commit, rank=rank)


def _review(about: Description, pull: str, payload: object) -> Iterator[Report]:
    state, rank = _attribute(about, "review_state"), _changed_at(about, payload)
    if state == "dismissed" and text_at(payload, "object_attributes.system") == "true":
        # When a push resets all approvals, GitLab names the pusher and no reviewer.
        yield ReviewReport((pull,), withdraws=(pull,), rank=rank)
        return
    # The sender of a dismissal is whoever dismissed the review.
    named = ("review.user.login", "participant.user.name", "approval.user.nickname")
    reviewer = text_at(payload, *named, "changes_request.user.nickname") or _attribute(about, "sender")
    thing: tuple[str, ...] = (pull, _short((reviewer or "").lower()))
    withdraws = None
    if state != "dismissed":
        yield from _head(about, pull, rank)
    # A dismissal carries the time of the review that it dismisses.
    if submitted_at := time_at(payload, "review.submitted_at"):
        rank = (_milliseconds(submitted_at), _number(payload, "review.id"), state == "dismissed")
    elif part := _BITBUCKET_REVIEWS.get(about.event):
        given_at = time_at(payload, f"{part}.date")
        rank = (_milliseconds(given_at), state == "dismissed") if given_at else ()
        thing, withdraws = (*thing, part), None if state == "dismissed" else thing
    reviewed = text_at(payload, "review.commit_id", "commit_id", "participant.lastReviewedCommit")
    approves = _commit(reviewed or _attribute(about, "head_sha")) if state == "approved" else None
    yield ReviewReport(thing, withdraws, approves, rank=tuple(map(int, rank)))


def _labels(about: Description, pull: str) -> Iterator[LabelReport]:
    actions = values_of(about.attributes, "action")
    changed, removed, listed = (
        _bounded(values_of(about.attributes, name)) for name in ("label", "removed_label", "labels")
    )
    if "unlabeled" in actions:
        yield LabelReport(pull, removed=changed, withdrawn_by=("action", "unlabeled"))
    elif "label_updated" in actions or "label_cleared" in actions:  # Gitea only lists what there is now.
        yield LabelReport(pull, listed, is_whole=True)
    elif "labeled" in actions or removed:
        yield LabelReport(pull, changed, removed)


def _bounded(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(label for label in labels if len(label) <= TEXT_LENGTH)[:_MOST_LABELS]

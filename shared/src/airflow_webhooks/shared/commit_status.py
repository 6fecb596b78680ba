"""
``CommitStatus``, and its stored form, which takes a migration to change.

Under the Dag's ``webhook_status`` key::

    {"conn_id", "name"}
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_webhooks.shared.conditions import read_fields

SERIALIZED_KEY = "webhook_status"

NAME_LENGTH = 255
CONN_ID_LENGTH = 250


@dataclass(frozen=True)
class CommitStatus:
    """
    Shows a run's progress as a status on its delivery's commit. Give it to a Dag as ``webhook_status``.
    Experimental.

    :param conn_id: The connection to GitHub, GitLab or Gitea. Its password is the token, and its host the
        API's address. With the extras ``app_id`` and ``app_private_key``, check runs are written.
    :param name: What the host calls the status. The default is ``airflow/<dag_id>``.
    """

    conn_id: str
    name: str | None = None

    def __post_init__(self) -> None:
        _check_text("conn_id", self.conn_id, CONN_ID_LENGTH)
        if self.name is not None:
            _check_text("name", self.name, NAME_LENGTH)

    def name_in(self, dag_id: str) -> str:
        if len(name := self.name or f"airflow/{dag_id}") > NAME_LENGTH:
            raise ValueError(
                f"The id of Dag {dag_id!r} is too long to name a status. Give CommitStatus a name."
            )
        return name

    def to_json(self, dag_id: str) -> dict[str, Any]:
        return {"conn_id": self.conn_id, "name": self.name_in(dag_id)}

    @classmethod
    def from_json(cls, data: object) -> CommitStatus:
        """Raises ``ValueError``."""
        try:
            return cls(*read_fields(data, "conn_id", "name"))
        except TypeError as error:
            raise ValueError(f"The serialized webhook_status is malformed: {error}") from None


def as_commit_status(given: object, dag_id: str) -> CommitStatus:
    if not isinstance(given, CommitStatus):
        raise TypeError(
            f"webhook_status of Dag {dag_id!r} is {given!r}. Give a CommitStatus, such as "
            "CommitStatus(conn_id='github_default')."
        )
    given.name_in(dag_id)
    return given


def _check_text(argument: str, value: object, most: int) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{argument} of a CommitStatus must be a string, not {value!r}.")
    if not 0 < len(value) <= most or value != value.strip() or not value.isprintable():
        raise ValueError(
            f"{argument} of a CommitStatus is {value!r}. Give 1 to {most} printable characters, with no "
            "space at either end."
        )
    if "{{" in value:
        raise ValueError(
            f"{argument} of a CommitStatus is {value!r}, but it is not templated. Give plain text."
        )

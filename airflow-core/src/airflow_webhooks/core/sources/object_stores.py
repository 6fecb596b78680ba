"""What S3, Cloud Storage and Azure's Blob Storage have in common."""

from __future__ import annotations

import re
from datetime import datetime

from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_of_any_length
from airflow_webhooks.core.sources.known import BOOLEANS
from airflow_webhooks.shared.limits import PATH_SEGMENTS, TEXT_LENGTH

ATTRIBUTES = frozenset({"bucket", "object", "folder", "size", "is_folder"})
VALUES = {"is_folder": BOOLEANS}
PATH_LENGTHS = range(1, PATH_SEGMENTS + 1)
AFTER_ITS_VERSION = -1
"""The sequence number of an event that removes one version for good. See ``deliveries.versions``."""

_FOLDER_ENDS = ("/", "_$folder$")  # The second is Hadoop's.
_HEX = re.compile("[0-9A-Fa-f]{1,128}")


def describe_object(
    kind: tuple[str, ...],
    bucket: str | None,
    name: str | None,
    *,
    size: str | None,
    occurred_at: datetime | None,
    sequence: int | None,
    is_directory: bool = False,
    **others: str | bool | None,
) -> Description:
    """Describe an event about an object. ``kind[0]`` is the event, and ``name`` is already URL-decoded."""
    is_folder = is_directory or ((name or "").endswith(_FOLDER_ENDS) and size in (None, "0"))
    return Description(
        event=kind[0],
        attributes=attributes(
            bucket=bucket,
            object=name,
            folder=name and folder_of(name),
            size=size,
            is_folder=is_folder,
            **others,
        ),
        path=_path(bucket or "*", name or ""),
        path_is_folder=True,
        kinds=(kind,),
        correlation_key=key_of_any_length(bucket and name and f"{bucket}/{name}"),
        occurred_at=occurred_at,
        has_exact_time=True,
        sequence=sequence,
    )


def folder_of(name: str) -> str:
    return name.rpartition("/")[0] or "/"


def _path(bucket: str, name: str) -> str:
    """Return the bucket and folders as a path. If that is too deep or too long, ``*`` stands for the rest."""
    segments = [bucket, *filter(None, name.split("/")[:-1])]
    if len(segments) <= PATH_SEGMENTS and len(path := "/".join(segments)) <= TEXT_LENGTH:
        return path
    start = "/".join(segments[:PATH_SEGMENTS])[: TEXT_LENGTH - 1]
    return start[: start.rfind("/") + 1] + "*"


def from_hex(sequencer: str | None) -> int | None:
    return int(sequencer, 16) if sequencer and _HEX.fullmatch(sequencer) else None

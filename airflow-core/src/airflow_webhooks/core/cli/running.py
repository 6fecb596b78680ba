"""What the commands that use the database share."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from airflow.exceptions import AirflowConfigException
from airflow.utils.cli import action_cli
from airflow.utils.helpers import ask_yesno
from airflow.utils.platform import getuser
from airflow.utils.session import create_session
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from airflow_webhooks.core.cli.output import as_text
from airflow_webhooks.core.connections.validation import nearest
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.tables import inbound_delivery
from airflow_webhooks.core.db.transactions import NotRecordedError
from airflow_webhooks.core.diagnostics.feed import ListedDelivery, get_deliveries, recorded_webhooks
from airflow_webhooks.core.diagnostics.webhooks import existing_webhooks
from airflow_webhooks.core.sources.fields import MASK
from airflow_webhooks.core.sources.payloads import safe_text
from airflow_webhooks.core.steering.person import Person, SteeringError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_RECORD = re.compile(r"(?P<explicit>record:)?(?P<id>[0-9]{1,18})")
_SHARING_AN_ID = 10


def audited(command: Callable[..., None]) -> Any:
    """Have Airflow's audit log say who ran it, as ``cli_webhooks_<command>``."""
    command.__name__ = f"webhooks_{command.__name__}"
    logged = action_cli(command, check_db=False)

    @functools.wraps(command)
    def run(args: Namespace) -> None:
        # Airflow's audit log stores the command line. --extra can hold tokens, and many more people may read
        # that log than may read a connection.
        if extra := getattr(args, "extra", None):
            sys.argv = [word.replace(extra, MASK) for word in sys.argv]
        logged(args)

    return run


@contextlib.contextmanager
def database(*, needs_tables: bool = True) -> Iterator[Session]:
    """Give a session, and end the command with the cause if the database or the settings are unfit."""
    try:
        with create_session(scoped=False) as session:
            if needs_tables and not is_migrated(session=session):
                raise SystemExit(NOT_MIGRATED)
            yield session
    except OperationalError as error:
        cause = str(error.orig).strip().partition("\n")[0]
        raise SystemExit(f"The database failed: {cause}. Try `airflow db check`.") from None
    except (AirflowConfigException, NotRecordedError) as error:
        raise SystemExit(str(error)) from None


@contextlib.contextmanager
def steering() -> Iterator[tuple[Person, Session]]:
    """Give who is running the command, and a session. End the command with the cause of a refusal."""
    with database() as session:
        try:
            yield Person(getuser()), session
        except SteeringError as error:
            raise SystemExit(as_text(error)) from None


def known_webhook(typed: str, *, session: Session) -> str:
    """Take a webhook that exists, or has left deliveries."""
    names = sorted({*existing_webhooks(session=session), *recorded_webhooks(session=session)})
    session.rollback()  # On SQLite, a reader would hold up the write.
    if (name := typed.strip().lower()) not in names:
        hint = nearest(name, names, otherwise=" `airflow webhooks check` lists them.")
        raise SystemExit(f"There is no webhook {typed!r}.{hint}")
    return name


def dag_typed(typed: str | None) -> str | None:
    """An unset shell variable must not widen a command from one Dag to all."""
    if typed is not None and not typed.strip():
        raise SystemExit("--dag-id is empty. Give a Dag's id, or leave the option out.")
    return typed and typed.strip()


def confirm() -> None:
    try:
        is_wanted = ask_yesno("Go ahead? [y/N]", default=False)
    except EOFError:
        raise SystemExit("Nobody answered, so nothing was done. In a script, give --yes.") from None
    except KeyboardInterrupt:
        is_wanted = False
    if not is_wanted:
        raise SystemExit("Nothing was done.")


def deliveries_with_id(typed: str, *, session: Session) -> list[ListedDelivery]:
    """Take a sender's id, which several deliveries can share, and failing that a record's number."""
    typed, row = safe_text(typed.strip()), inbound_delivery.c
    number = _RECORD.fullmatch(typed)
    if not (number and number["explicit"]):
        query = select(row.id).where(row.delivery_id == typed).order_by(row.id.desc()).limit(_SHARING_AN_ID)
        if ids := session.scalars(query).all():
            return get_deliveries(ids, session=session)
    if number and (found := get_deliveries([int(number["id"])], session=session)):
        return found
    raise SystemExit(
        f"No delivery has the id {as_text(typed)}. `airflow webhooks deliveries` lists those that were "
        "recorded. One that was refused, or cleaned up, has no record: the sender shows the status that it "
        "got, and the API server's log the cause."
    )

"""From a name to a ``Webhook``, in any process that has the metadata database."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from airflow.utils.session import create_session
from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, field_validator
from sqlalchemy.exc import SQLAlchemyError

from airflow_webhooks.core.connections.connection_type import CONNECTION_TYPE, FORM_FIELDS
from airflow_webhooks.core.connections.switches import how_to_serve, is_known
from airflow_webhooks.core.connections.webhook import Webhook
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.core.deliveries.audience import Audience
from airflow_webhooks.core.deliveries.delivery import AssetRoute
from airflow_webhooks.core.settings import StorePayload, get_settings
from airflow_webhooks.core.sources.base import FieldPath, Name, Options, Source, from_json_text
from airflow_webhooks.core.sources.fields import MASK
from airflow_webhooks.core.sources.registry import SourceLookupError, source_class
from airflow_webhooks.shared.limits import OFFERED_TOPIC_LENGTH
from airflow_webhooks.shared.naming import connection_id, topic_from_name

if TYPE_CHECKING:
    from airflow.models import Connection

_O = TypeVar("_O", bound=Options)

TEAM_OPTIONS = ("team_name", "teams")
"""The extras that count only under ``[core] multi_team``."""


class WebhookError(Exception):
    """The base of the errors below."""


class NotListedError(WebhookError):
    """The name has no switch, and is not in ``[webhooks] names``."""


class BackendError(WebhookError):
    """A secrets backend failed, so the connection may well exist."""


class NoConnectionError(WebhookError):
    """No secrets backend has the connection."""


class WrongConnectionTypeError(WebhookError):
    """The connection is not of the type ``inbound_webhook``."""


class BadSecretError(WebhookError):
    """The secret is empty, or not one that the sender issues."""


class BadOptionError(WebhookError):
    """An extra of the connection is missing, misspelled or has a bad value."""


class UnknownSourceError(WebhookError):
    """No usable source has the name in ``source_type``."""


class RouteOptions(Options):
    model_config = ConfigDict(extra="forbid")

    topic: str
    asset: Name
    partition_key_field: FieldPath | None = None

    @field_validator("topic")
    @classmethod
    def _spell_topic(cls, topic: str) -> str:
        return topic_from_name(topic, OFFERED_TOPIC_LENGTH)  # A route's topic names no asset.


class WebhookOptions(Options):
    source_type: Name | None = None
    previous_secret: Annotated[str, StringConstraints(strip_whitespace=True)] = Field("", repr=False)
    max_body_bytes: int | None = Field(None, ge=1)
    store_payload: StorePayload | None = None
    readable_by_tasks: bool = False
    asset_routes: Annotated[tuple[RouteOptions, ...], BeforeValidator(from_json_text)] = ()


def load_webhook(name: str) -> Webhook:
    """Read a known webhook, even a disabled one, or raise ``WebhookError``. Leaves open sessions alone."""
    try:
        known = is_known(name)
    except SQLAlchemyError as error:
        raise _database_failed(error) from None
    if not known:
        raise NotListedError(f"The webhook {name!r} is not served. {how_to_serve(name)}")
    return read_webhook(name)


def read_webhook(name: str) -> Webhook:
    """Read the connection alone, whether or not its webhook is known."""
    connection, team = find_connection(name)
    if connection.conn_type != CONNECTION_TYPE:
        raise WrongConnectionTypeError(
            f"The connection {connection_id(name)} has the type {connection.conn_type!r}. "
            f"Change it to {CONNECTION_TYPE!r}."
        )
    if (extra := _extra_of(connection)) is None:
        raise BadOptionError(f"The extra of the connection {connection_id(name)} must be a JSON object.")
    return build_webhook(name, connection.password, extra, team)


def find_connection(name: str) -> tuple[Connection, str | None]:
    """Return a webhook's connection, and the team that Airflow keeps it for."""
    # Look for a connection without a team first, so that no team can take over a webhook's name by adding a
    # connection of its own.
    if connection := find_any_connection(conn_id := connection_id(name)):
        return connection, None
    of_teams = _connections_of_teams(conn_id) if has_teams() else {}
    if len(of_teams) > 1:
        raise BadOptionError(
            f"Several teams have a connection {conn_id}, and a webhook's name can have only one owner. "
            "Give all but one of those webhooks another name."
        )
    for team, connection in of_teams.items():
        return connection, team
    raise NoConnectionError(
        f"The webhook {name!r} has no connection {conn_id}. Create it with `airflow webhooks add {name}`."
    )


def _connections_of_teams(conn_id: str) -> dict[str, Connection]:
    """A secrets backend cannot say whose connection it has, so it is asked once for each team."""
    from airflow.models import Connection
    from airflow.models.team import Team

    try:
        with create_session(scoped=False) as session:
            teams = Team.get_all_team_names(session=session)
            in_database = Connection.get_team_name(conn_id, session=session)
    except SQLAlchemyError as error:
        raise _database_failed(error) from None
    found, failure = {}, None
    for team in sorted(teams):
        try:
            if connection := find_any_connection(conn_id, team, skip_database=team != in_database):
                found[team] = connection
        except BackendError as error:  # One team's locked secrets must not close another team's webhook.
            failure = error
    if failure and not found:
        raise failure
    return found


def _database_failed(error: SQLAlchemyError) -> BackendError:
    return BackendError(f"The database raised {type(error).__name__}. Try `airflow db check`.")


def find_any_connection(
    conn_id: str, team: str | None = None, *, skip_database: bool = False
) -> Connection | None:
    """Return the team's own connection, or else the one that belongs to no team. Raises ``BackendError``."""
    # Airflow's own lookup reports a backend that is down as a missing connection, and it would commit and
    # close the session that the scheduler or the Dag processor has open on this thread.
    from airflow.configuration import ensure_secrets_loaded
    from airflow.secrets.metastore import MetastoreBackend

    failure = None
    for backend in ensure_secrets_loaded():
        if skip_database and isinstance(backend, MetastoreBackend):
            continue
        try:
            if isinstance(backend, MetastoreBackend):
                with create_session(scoped=False) as session:
                    connection = backend.get_connection(conn_id, team, session=session)
            elif team and _takes_team(backend):
                connection = backend.get_connection(conn_id=conn_id, team_name=team)
            else:
                connection = backend.get_connection(conn_id=conn_id)
        except Exception as error:
            # Only the error's type is named, as its text may quote the connection.
            failure = failure or f"{type(backend).__name__} raised {type(error).__name__}"
            if isinstance(error, PermissionError):  # Airflow tries no further backend after a denial.
                break
        else:
            if connection:
                return connection
    if failure:
        raise BackendError(
            f"The connection {conn_id} could not be read: {failure}. "
            f"Check that the backend is up, and try `airflow connections get {conn_id}`."
        )
    return None


def _takes_team(backend: Any) -> bool:
    """Tell whether a backend takes ``team_name``. A backend from before Airflow had teams does not."""
    try:
        inspect.signature(backend.get_connection).bind(conn_id="", team_name="")
    except TypeError:
        return False
    return True


def owner_of(name: str) -> str | None:
    """Return the team that a webhook belongs to, even if its connection is unfit. Raises ``WebhookError``."""
    connection, team = find_connection(name)
    return team or team_in_extra(connection)


def team_in_extra(connection: Connection) -> str | None:
    """Return the team that a webhook's connection gives itself with the extra ``team_name``."""
    if not has_teams() or connection.conn_type != CONNECTION_TYPE:
        return None
    return str((_extra_of(connection) or {}).get("team_name") or "") or None


def _extra_of(connection: Connection) -> dict[str, Any] | None:
    try:
        extra = json.loads(connection.extra or "{}")
    except ValueError:
        return None
    return extra if isinstance(extra, dict) else None


def build_webhook(
    name: str, password: str | None, extra: Mapping[str, Any], team: str | None = None
) -> Webhook:
    """Check a connection's password and extras, or raise ``WebhookError``. ``team`` owns the connection."""
    where = f"In the connection {connection_id(name)}"
    # The connection form saves its empty fields too.
    given = {key: value for key, value in extra.items() if value not in (None, "", [], {})}
    audience = Audience()
    if has_teams():
        audience = _audience(team, *(given.pop(option, None) for option in TEAM_OPTIONS), where=where)
    options = _validate(WebhookOptions, given, where)
    source_type = options.source_type or name
    try:
        cls = source_class(source_type)
    except SourceLookupError as error:
        raise UnknownSourceError(f"{where}, {error}.") from None
    ignored = _ignored_options(given, {*WebhookOptions.model_fields, *cls.options_model.model_fields}, where)
    source = cls(_validate(cls.options_model, given, where))
    settings = get_settings()
    return Webhook(
        name=name,
        source_type=source_type,
        source=source,
        secrets=_secrets(source, (password or "").strip(), options.previous_secret, where),
        max_body_bytes=options.max_body_bytes or settings.max_body_bytes,
        store_payload=options.store_payload or settings.store_payload,
        asset_routes=_asset_routes(name, options, where),
        ignored_options=ignored,
        audience=audience,
    )


def _audience(team: str | None, team_name: object, teams: object, *, where: str) -> Audience:
    if team and team_name not in (None, team):
        raise BadOptionError(f"{where}, remove the extra team_name: the connection is the team {team!r}'s.")
    if isinstance(teams, str):  # A connection's URI has only text.
        with contextlib.suppress(ValueError):
            teams = json.loads(teams)
    try:
        return Audience.parse(team or team_name, teams)
    except ValueError as error:
        raise BadOptionError(f"{where}, mend its team settings: {error}") from None


def _validate(model: type[_O], given: Mapping[str, Any], where: str) -> _O:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        causes = []
        for e in error.errors():  # Never their input, which may be a secret.
            option = ".".join(map(str, e["loc"])) or "the extra"
            causes.append(f"{option}: {e['msg'].removeprefix('Value error, ').rstrip('.')}")
        raise BadOptionError(f"{where}, mend {'; '.join(causes)}.") from None


def _ignored_options(given: Mapping[str, Any], known: set[str], where: str) -> tuple[str, ...]:
    """Return the unknown extras, such as notes. Refuse any that looks like a misspelling of an option."""
    ignored = tuple(key for key in given if key not in known)
    for key in ignored:
        if key not in FORM_FIELDS and (meant := difflib.get_close_matches(key.lower(), known, 1, 0.85)):
            raise BadOptionError(f"{where}, the extra {key!r} is no option. Did you mean {meant[0]!r}?")
    return ignored


def _secrets(source: Source, current: str, previous: str, where: str) -> tuple[str, ...]:
    if source.signed_by:
        return ()
    if not current:
        raise BadSecretError(f"{where}, the password is empty. Set it to the webhook's secret.")
    secrets = {"the password": current} | ({"previous_secret": previous} if previous else {})
    for label, secret in secrets.items():
        try:
            if secret == MASK:  # Anybody could sign with it.
                raise ValueError("it is the mask that Airflow shows in a secret's place")
            source.check_secret(secret)
        except ValueError as error:
            raise BadSecretError(f"{where}, {label} is not a usable secret: {error}.") from None
    return tuple(secrets.values())


def _asset_routes(name: str, options: WebhookOptions, where: str) -> tuple[AssetRoute, ...]:
    for route in options.asset_routes:
        if not route.topic.startswith(f"{name}/"):
            raise BadOptionError(
                f"{where}, asset_routes has the topic {route.topic!r}, which this webhook never offers. "
                f"Start it with '{name}/'."
            )
    return tuple(dict.fromkeys(AssetRoute(**route.model_dump()) for route in options.asset_routes))

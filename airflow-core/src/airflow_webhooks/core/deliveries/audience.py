"""
Who hears a delivery under ``[core] multi_team``.

A webhook's ``Audience`` decides the ``Hearers`` of each delivery as it arrives, and those are stored with the
delivery. Every feature then asks ``db.teams.hears``, or in a query its clause ``is_heard_by``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_webhooks.core.db.teams import NO_TEAMS, Hearers, Team
from airflow_webhooks.shared.predicates import Glob, MatchError

if TYPE_CHECKING:
    from airflow_webhooks.core.sources.description import Description

_EVERY_PATH = Glob("**")
_EXAMPLE = '{"red": ["my-org/web", "my-org/data-*"], "blue": ["**"]}'


@dataclass(frozen=True)
class Audience:
    """By default, only Dags without a team hear a webhook."""

    owner: Team = None
    """The team whose Dags alone hear the webhook."""
    paths: tuple[tuple[str, tuple[Glob, ...]], ...] = ()
    """Each team that a webhook without an owner is shared with, and the paths which that team hears."""

    @classmethod
    def parse(cls, owner: object, teams: object) -> Audience:
        """Read a connection's team and its extra ``teams``. Either can be None. Raises ``ValueError``."""
        if owner is not None and not (isinstance(owner, str) and owner):
            raise ValueError(f"team_name must be the name of a team, not {owner!r:.80}.")
        if teams is None:
            return cls(owner)
        if owner is not None:
            raise ValueError(
                f"The webhook belongs to the team {owner!r}, so it cannot be shared through teams as well."
            )
        if not isinstance(teams, Mapping):
            raise ValueError(f"teams must give each team a list of paths, such as {_EXAMPLE}.")
        return cls(paths=tuple((team, _globs(team, teams[team])) for team in sorted(teams)))

    @property
    def teams(self) -> frozenset[str]:
        """Every team that can hear some of the webhook's deliveries."""
        return frozenset([self.owner] if self.owner else (team for team, _ in self.paths))

    @property
    def is_sealed(self) -> bool:
        """Whether the webhook's asset events have to hide their deliveries. See ``db.sealed``."""
        return bool(self.owner or self.paths)

    def includes(self, team: Team) -> bool:
        """Say whether the team can hear any delivery at all."""
        return self.owner is None if team is None else team in self.teams

    def hearers(self, about: Description) -> Hearers:
        """Decide who hears a delivery."""
        if self.owner:
            return frozenset([self.owner])
        if not self.paths:
            return NO_TEAMS
        return NO_TEAMS.union(team for team, globs in self.paths if _fits(globs, about))


def _globs(team: str, patterns: object) -> tuple[Glob, ...]:
    if not isinstance(patterns, list) or not patterns:
        raise ValueError(f"teams must give {team!r:.80} a list of one or more paths, as in {_EXAMPLE}.")
    try:
        return tuple(map(Glob, patterns))
    except MatchError as error:
        raise ValueError(f"teams has a bad path for {team!r:.80}: {error}") from None


def _fits(globs: tuple[Glob, ...], about: Description) -> bool:
    if not about.path:
        return _EVERY_PATH in globs
    path = about.path.lower() if about.caseless_path else about.path
    # So that ``lake/orders/**`` also takes the files that lie in ``lake/orders`` itself.
    forms = [path, f"{path}/"] if about.path_is_folder else [path]
    return any(glob.fits_any(forms, caseless=about.caseless_path) for glob in globs)

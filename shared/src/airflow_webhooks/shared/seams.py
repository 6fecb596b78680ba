"""Declaring changes to Airflow's own functions, and telling when one no longer fits."""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from wrapt import register_post_import_hook

SUPPORTED_LINES = ("3.3", "3.4")

OFF_SWITCH = "AIRFLOW_WEBHOOKS_DISABLE_SEAMS"
SWITCHED_OFF = (
    f"airflow-webhooks is switched off by {OFF_SWITCH}, so Dags cannot use it. Deliveries are recorded, and "
    "act once it is back. Unset the variable and restart every Airflow component."
)

log = logging.getLogger(__name__)

_F = TypeVar("_F", bound=Callable[..., Any])

Features = str | tuple[str, ...]
"""What cannot work without a seam: one feature, or several."""


class SeamError(RuntimeError):
    """A feature cannot work, because this Airflow is not shaped as its seams expect."""


def airflow_line() -> str:
    """Return the major and minor version of the Airflow that this process has imported."""
    return ".".join(sys.modules["airflow"].__version__.split(".")[:2])


def is_switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "").strip().lower() not in ("", "0", "f", "false", "no", "off")


class Seam:
    """
    One change to one ``module:qualified.name`` in Airflow.

    A seam without ``install`` changes nothing, and only checks that the name exists.
    """

    def __init__(
        self,
        target: str,
        feature: Features,
        reason: str,
        lines: tuple[str, ...],
        install: Callable[[Any, str], None] | None,
    ) -> None:
        self.target = target
        self.features = (feature,) if isinstance(feature, str) else feature
        self.reason = reason
        self.lines = lines
        self.attached = False
        self.problem: str | None = None
        self.changes_airflow = install is not None
        self._install = install or getattr

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def attach(self, module: ModuleType) -> None:
        if self.attached:
            return
        try:
            *owners, name = self.target.partition(":")[2].split(".")
            self._install(functools.reduce(getattr, owners, module), name)
        except Exception as error:  # Whatever went wrong, importing Airflow must go on.
            self.fail(f"{type(error).__name__}: {error}")
        else:
            self.attached = True

    def fail(self, cause: str) -> None:
        self.problem = (
            f"{' and '.join(self.features)} cannot work: airflow-webhooks could not attach to {self.target} "
            f"on Airflow {sys.modules['airflow'].__version__} ({cause}). Install versions of the two that go "
            "together."
        )
        log.error(self.problem)


_seams: list[Seam] = []


def _declare(seam: Seam, *, stays_on: bool = False) -> None:
    line = airflow_line()
    if is_switched_off() and not stays_on:
        _seams.append(seam)
        seam.problem = SWITCHED_OFF
    elif line not in SUPPORTED_LINES:
        _seams.append(seam)
        seam.fail(f"only {' and '.join(SUPPORTED_LINES)} are supported")
    elif line in seam.lines:
        _seams.append(seam)
        register_post_import_hook(seam.attach, seam.module)


def wrap(
    target: str,
    *,
    feature: Features,
    reason: str,
    lines: tuple[str, ...] = SUPPORTED_LINES,
    router: str | tuple[str, ...] = (),
    returns: int | None = None,
    stays_on: bool = False,
) -> Callable[[_F], _F]:
    """
    Declare that calls to ``target`` go to the decorated function, with the original as a first argument.

    The function's other parameters must match the signature of ``target``, ``self`` or ``cls`` included. If
    they do not, the seam fails to attach.

    :param router: If ``target`` is a route's handler: the name of the router in its module, which already
        holds the original. Where one router includes another, name both: only some versions of FastAPI copy
        the route.
    :param returns: The length of the tuple that ``target`` must return. Give it if the decorated function
        builds or unpacks that tuple.
    :param stays_on: Attach in spite of the off switch. Only for what the switch itself needs.
    """

    def declare(wrapper: _F) -> _F:
        def install(owner: Any, name: str) -> None:
            member = inspect.getattr_static(owner, name)
            if returns:
                _check_returned_tuple(member, returns)
            if isinstance(member, classmethod | staticmethod):
                setattr(owner, name, type(member)(wrapped(member.__func__, wrapper)))
                return
            stand_in = wrapped(member, wrapper)
            if router:
                routers = [getattr(owner, one) for one in ([router] if isinstance(router, str) else router)]
                routes = [r for one in routers for r in one.routes if getattr(r, "endpoint", None) is member]
                if not routes:
                    raise LookupError("no route has this handler")
                for route in routes:
                    route.endpoint = route.dependant.call = stand_in
            setattr(owner, name, stand_in)

        _declare(Seam(target, feature, reason, lines, install), stays_on=stays_on)
        return wrapper

    return declare


def extend(
    target: str, *, feature: Features, reason: str, lines: tuple[str, ...] = SUPPORTED_LINES
) -> Callable[[_F], _F]:
    """Declare that the decorated function is called once with ``target``, to add something to it."""

    def declare(change: _F) -> _F:
        _declare(Seam(target, feature, reason, lines, lambda owner, name: change(getattr(owner, name))))
        return change

    return declare


def rely_on(*targets: str, feature: Features, reason: str, lines: tuple[str, ...] = SUPPORTED_LINES) -> None:
    """Declare private names of Airflow's that we use and do not change."""
    for target in targets:
        _declare(Seam(target, feature, reason, lines, None))


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for ``original`` that calls ``wrapper``, or raise if their signatures disagree."""
    _check_signature(original, wrapper)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    @functools.wraps(original)
    async def async_stand_in(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    return async_stand_in if inspect.iscoroutinefunction(original) else stand_in


def _check_signature(original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    actual = list(inspect.signature(original).parameters)
    expected = list(inspect.signature(wrapper).parameters.values())[1:]
    positional = [p.name for p in expected if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = positional + [p.name for p in expected if p.kind is p.KEYWORD_ONLY]
    passes_on_the_rest = len(named) < len(expected)
    fits = set(named) <= set(actual) if passes_on_the_rest else set(named) == set(actual)
    if not fits or actual[: len(positional)] != positional:
        raise TypeError(f"it takes ({', '.join(actual)}), not ({', '.join(named)})")


def _check_returned_tuple(original: Callable[..., Any], length: int) -> None:
    annotation = str(inspect.get_annotations(inspect.unwrap(original)).get("return"))
    match ast.parse(annotation, mode="eval").body:
        case ast.Subscript(ast.Name("tuple"), ast.Tuple(items)) if len(items) == length:
            return
    raise TypeError(f"it returns {annotation}, not a tuple of {length}")


def declared() -> list[Seam]:
    """Return the seams of this Airflow line, and the private names that we rely on."""
    return list(_seams)


def problems(feature: str | None = None) -> list[str]:
    """Import the targets of a feature, or of all features, and return what did not attach."""
    seams = [seam for seam in _seams if feature is None or feature in seam.features]
    for seam in seams:
        if not seam.attached and not seam.problem:
            try:
                importlib.import_module(seam.module)
            except Exception as error:
                seam.fail(f"{type(error).__name__}: {error}")
    return list(dict.fromkeys(seam.problem for seam in seams if seam.problem))


def fits(feature: str) -> bool:
    """Tell whether no seam of this feature has failed to attach in this process. Imports nothing."""
    return not any(seam.problem and feature in seam.features for seam in _seams)


def require_switched_on() -> None:
    if is_switched_off():
        raise SeamError(SWITCHED_OFF)


def require(feature: str) -> None:
    """Raise if a seam of this feature has failed to attach in this process. Imports nothing."""
    for seam in _seams:
        if seam.problem and feature in seam.features:
            raise SeamError(seam.problem)

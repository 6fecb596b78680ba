"""Telling an argument that we add to Airflow's operators from an operator's own argument of that name."""

from __future__ import annotations

import functools
import inspect
from typing import Any


class Default:
    """A default on the class that yields to a mixin's attribute of the same name, even a later mixin's."""

    def __init__(self, owner: type, name: str, value: object) -> None:
        self._owner: Any = owner
        self._name = name
        self._value = value

    def __get__(self, instance: object, cls: type) -> Any:
        return getattr(super(self._owner, cls if instance is None else instance), self._name, self._value)


@functools.lru_cache(maxsize=1024)
def takes_itself(operator_class: type, name: str, *, added_to: str) -> bool:
    """Tell whether a class has a parameter ``name``, apart from the base class that we have added it to."""
    return any(
        name in getattr(vars(base).get("__init__"), "_BaseOperatorMeta__param_names", ())
        for base in inspect.getmro(operator_class)
        if not (base.__name__ == added_to and base.__module__.startswith("airflow."))
    )

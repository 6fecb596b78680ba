"""Times as people type them."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, tzinfo

from airflow._shared.timezones import timezone

_UNITS = {
    unit: spellings.split()
    for unit, spellings in {
        "weeks": "w week weeks",
        "days": "d day days",
        "hours": "h hr hrs hour hours",
        "minutes": "m min mins minute minutes",
        "seconds": "s sec secs second seconds",
    }.items()
}
_UNIT_OF = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings}
_AMOUNT = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) ?({'|'.join(_UNIT_OF)})(?![a-z]) ?")
_AGO = re.compile(rf"-?(?:{_AMOUNT.pattern})+(?:ago)?")
_DAYS_AGO = {"today": 0, "yesterday": 1}


def parse_time(typed: str, zone: tzinfo = UTC) -> datetime:
    """Raises ``ValueError``. A time without an offset is in ``zone``, and a date is its first moment."""
    text, now = " ".join(typed.lower().split()), timezone.utcnow()
    try:
        if text == "now":
            return now
        if text in _DAYS_AGO:
            text = str(now.astimezone(zone).date() - timedelta(days=_DAYS_AGO[text]))
        if _AGO.fullmatch(text):
            spans = (timedelta(**{_UNIT_OF[unit]: float(n)}) for n, unit in _AMOUNT.findall(text))
            time = now - sum(spans, timedelta())
        else:
            time = datetime.fromisoformat(re.sub(r" ?utc$", "z", text).upper())
        if 1970 <= time.year < 9999:
            return time.replace(tzinfo=time.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"{typed[:100]!r} is no time from 1970 on. Give one such as 2026-05-04T09:30, "
        "2026-05-04T09:30+02:00, 2026-05-04 or yesterday, or how long ago it was, such as 90m, 2h or 3d."
    )

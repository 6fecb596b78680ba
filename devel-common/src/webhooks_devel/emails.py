"""The live Airflow's email backend, which sends nothing."""

from webhooks_devel import marks


def leave_mark(to: str, subject: str, *_: object, **__: object) -> None:
    marks.leave(f"email to {to}", subject)

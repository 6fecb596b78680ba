from datetime import timedelta

import pytest
import time_machine
from airflow._shared.timezones import timezone


@pytest.fixture
def clock():
    """Starts in the past, as the database starts a run only once its own clock has reached it."""
    with time_machine.travel(timezone.utcnow().replace(microsecond=0) - timedelta(hours=12)) as traveller:
        yield traveller

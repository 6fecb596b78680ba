"""Windows on the live Airflow. ``--screenshots`` leaves pictures in pytest's temporary ``screenshots*/``."""

import functools

import pytest


@pytest.fixture(scope="module")
def log_in(live):
    from webhooks_devel.browser import Window, chromium

    with chromium() as browser:
        yield functools.cache(
            functools.partial(Window, browser, timezone_id="Asia/Tokyo", reduced_motion="reduce")
        )


@pytest.fixture(scope="module")
def shots(tmp_path_factory, pytestconfig):
    return tmp_path_factory.mktemp("screenshots") if pytestconfig.option.screenshots else None


@pytest.fixture
def open_window(live, log_in):
    opened = []

    def open_window(url=live.url, user="admin"):
        opened.append(log_in(url, user))
        opened[-1].faults.clear()
        return opened[-1]

    yield open_window
    for window in opened:
        window.page.goto("about:blank")  # Airflow's pages keep asking its API.
        assert window.faults == []

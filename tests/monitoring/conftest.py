import time

import pytest
from nightly import Plant
from plant import inbox


@pytest.fixture
def alerts(monkeypatch):
    """A server whose URL is in PLANT_ALERTS."""
    with inbox() as server:
        monkeypatch.setenv("PLANT_ALERTS", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


@pytest.fixture
def wait(monkeypatch):
    """A function that moves the system's clock on by some hours, or back if they are negative."""
    real, moved = time.time, [0.0]
    monkeypatch.setattr(time, "time", lambda: real() + sum(moved))
    return lambda hours: moved.append(3600 * hours)


@pytest.fixture
def plant(tmp_path, capsys):
    """Twenty healthy days, which a first run has learned and judged."""
    plant = Plant(tmp_path, capsys).days(20)
    assert plant.run() == 0, plant.printed
    return plant

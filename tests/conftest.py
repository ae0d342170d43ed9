import pytest

from tests.linear import LinearCase


@pytest.fixture
def case():
    return LinearCase.build()


@pytest.fixture
def small_units(monkeypatch):
    """Makes units of 10 of the linear case's images."""
    monkeypatch.setattr("sapper.image.audit._UNIT_PIXELS", {"cpu": 480})

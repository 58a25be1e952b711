import pytest

from tests.support.service import SERVING, Service


@pytest.fixture
def daemon(db, nats, start):
    return start(db, command=SERVING, NATS_URL=nats.url)


@pytest.fixture
def billing(db, client, daemon):
    service = Service(db, client, "billing")
    service.wait_until_served()
    return service

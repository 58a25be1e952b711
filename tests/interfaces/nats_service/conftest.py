import pytest

from tests.support.nats_client import NatsClient
from tests.support.service import SERVING, Service


@pytest.fixture
def client(nats):
    with NatsClient(nats) as client:
        yield client


@pytest.fixture
def daemon(db, nats, start):
    return start(db, command=SERVING, NATS_URL=nats.url)


@pytest.fixture
def billing(db, client, daemon):
    service = Service(db, client, "billing")
    service.wait_until_served()
    return service

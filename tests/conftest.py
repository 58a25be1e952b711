from contextlib import ExitStack, closing

import pytest

from tests.support.database import Database
from tests.support.nats_client import NatsClient
from tests.support.servers import Daemon, Nats, Postgres, wait_for


@pytest.fixture(scope="session")
def postgres():
    """Shared by the tests of one process. A test that harms a server starts its own."""
    with Postgres() as server:
        yield server


@pytest.fixture
def nats():
    with Nats() as server:
        yield server


@pytest.fixture
def client(nats):
    with NatsClient(nats) as client:
        yield client


@pytest.fixture
def db(postgres):
    """A new database with the schema installed."""
    with closing(Database(postgres)) as database:
        yield database
    postgres.admin(f"DROP DATABASE {database.name} WITH (FORCE)")


@pytest.fixture
def start():
    """start(db, SETTING=...) gives a daemon that is up. It is killed after the test."""
    with ExitStack() as stack:

        def start(db, url=None, wait=True, **options):
            daemon = stack.enter_context(Daemon(url or db.url, **options))
            stack.callback(lambda: print(daemon.log[-20_000:]))
            if wait:
                wait_for(lambda: db.has_daemon(daemon), what="the daemon's first heartbeat")
            return daemon

        yield start

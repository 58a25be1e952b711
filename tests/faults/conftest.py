from contextlib import closing

import pytest

from tests.faults.harm import ClockedPostgres
from tests.support.database import Database
from tests.support.proxy import Proxy
from tests.support.servers import Postgres


@pytest.fixture
def own_db():
    """A database on a server that the test may harm."""
    with Postgres() as server, closing(Database(server)) as database:
        yield database


@pytest.fixture
def clocked_db():
    with ClockedPostgres() as server, closing(Database(server)) as database:
        yield database


@pytest.fixture
def proxy(db):
    with Proxy(db.postgres.port) as proxy:
        yield proxy

import pytest

from sql import schema
from tests.cron.roles import Roles
from tests.support.servers import Postgres


@pytest.fixture(scope="session")
def server():
    """Its database `postgres` can have the real extension."""
    settings = {"shared_preload_libraries": "pg_cron", "cron.host": "127.0.0.1"}
    with Postgres(**settings) as server:
        yield server


@pytest.fixture
def roles(db):
    with Roles(db) as roles:
        yield roles


@pytest.fixture
def cron(db):
    """A database with our schema cron."""
    schema.migrate(db.conn, with_cron=True)
    return db

from contextlib import closing

import pytest

from tests.support.database import Database
from tests.upgrade.releases import RELEASES, Release, fill


@pytest.fixture(scope="session", params=RELEASES, ids=lambda release: release[0])
def release(request, tmp_path_factory):
    found = Release(*request.param, tmp_path_factory.mktemp("release"))
    found.unpack()
    return found


@pytest.fixture(scope="session")
def filled(release, postgres):
    """The name of a database that the release has filled, and of the role that owns its schema."""
    with closing(Database(postgres, install=False)) as db:
        fill(release, db)
    return db.name


@pytest.fixture
def old(filled, postgres):
    """A copy of that database. Its schema's owner, `old.owner`, has no right on the database."""
    with closing(Database(postgres, f"TEMPLATE {filled}", install=False)) as db:
        db.owner, db.url = filled, postgres.url(db.name, filled)
        postgres.admin(f"REVOKE TEMPORARY ON DATABASE {db.name} FROM PUBLIC")
        yield db
    postgres.admin(f"DROP DATABASE {db.name} WITH (FORCE)")

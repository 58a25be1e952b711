from datetime import UTC

import pytest

from tests.support.night import bad_night, minutes
from tests.support.staging import now


@pytest.fixture
def minute(db):
    return now(db).astimezone(UTC).replace(second=0, microsecond=0)


@pytest.fixture
def night(db, minute):
    """When the bad night began. The next one is within the usual 12 hours ahead."""
    bad_night(db, start := minute - minutes(17 * 60))
    return start

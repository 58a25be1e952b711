"""Schedules, zones and durations as people type or paste them."""

import errno
import os
import resource
import shutil
import zoneinfo
from datetime import datetime, timedelta
from importlib.resources import files
from itertools import islice

import pytest

from jobs.durations import parse_duration
from jobs.errors import BadInput
from jobs.schedule import schedule_note, schedule_spelling
from jobs.zones import forget_zones, parse_zone, zone_spelling
from scheduler import Schedule
from tests.jobs.spellings import TYPED
from tests.jobs.test_schedules import occurrences, seconds

NOON = seconds("2027-01-01T12:00Z")


@pytest.mark.parametrize("case", TYPED, ids=lambda case: f"{case['schedule']} {case['timezone']}")
def test_as_typed(case):
    kind, _, rest = case["result"].partition(" ")
    if kind == "!":
        with pytest.raises(BadInput) as refusal:
            Schedule(case["schedule"], case["timezone"]).first(NOON)
        assert all(word in str(refusal.value) for word in rest.split(", ")), refusal.value
        return
    found = list(islice(occurrences(Schedule(case["schedule"], case["timezone"]), NOON), 20))
    if kind == "=":
        plain, _, zone = rest.removesuffix(", and stored with that spelling").partition(" in ")
        assert zone_spelling(case["timezone"]) == (zone or "UTC")
        assert found == list(islice(occurrences(Schedule(plain, zone or "UTC"), NOON), len(found)))
        assert len(found) == 20
    else:
        assert found[0] == seconds(kind)


def test_only_lookalikes_change_when_stored():
    assert schedule_spelling(" 0\xa09  * * Mon\u2013Fri") == " 0 9  * * Mon-Fri"


def test_the_note_on_two_day_fields():
    for text in ("0 0 13 * fri", "0 0 0 LW * mon#1"):
        assert "either" in schedule_note(Schedule(text).form)
    for text in ("0 0 */2 * fri", "0 0 13 * *", "0 0 0 13 * ?", "0 0 ? * fri", "@weekly", "5m"):
        assert not schedule_note(Schedule(text).form)


def test_a_capital_m_is_unclear_in_any_duration():
    with pytest.raises(BadInput, match=r"^retention: .*minute or month.*6m.*30d"):
        parse_duration("retention", "6M")


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("berlin", "'Europe/Berlin'?"),
        ("America/New York", "'America/New_York'?"),
        ("US/Eastrn", "'US/Eastern'?"),
        ("Europe/Z\xfcrich", "'Europe/Zurich'?"),
        # What looks most like these is hours away.
        ("Asia/Mumbai", "IANA"),
        ("GMT+1", "IANA"),
        ("IST", "IANA"),
    ],
)
def test_the_closest_zone(typed, remedy):
    with pytest.raises(BadInput) as refusal:
        parse_zone(typed)
    assert remedy in refusal.value.remedy


@pytest.fixture
def zone_folder(tmp_path):
    zoneinfo.reset_tzpath([str(tmp_path)])
    forget_zones()
    yield tmp_path
    zoneinfo.reset_tzpath()
    forget_zones()


def test_new_zones_and_new_rules_are_seen(zone_folder):
    def install(source):
        shutil.copy(files("tzdata") / "zoneinfo" / "Etc" / source, zone_folder / "Atlantis")

    def offset():
        return parse_zone("atlantis").utcoffset(datetime(2027, 1, 1))

    with pytest.raises(BadInput):
        offset()
    install("GMT-1")
    assert offset() == timedelta(hours=1)
    install("GMT-2")
    forget_zones()
    assert offset() == timedelta(hours=2)
    (zone_folder / "Atlantis").write_bytes(b"")  # as in the middle of an update
    forget_zones()
    with pytest.raises(OSError, match="cannot load the zone Atlantis"):
        offset()


@pytest.mark.parametrize("listed", [False, True])
def test_a_shortage_of_file_descriptors_is_no_unknown_zone(listed):
    forget_zones()
    if listed:
        zone_spelling("Asia/Tokyo")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            parse_zone("Asia/Tokyo")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(parse_zone("Asia/Tokyo")) == "Asia/Tokyo"

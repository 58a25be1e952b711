"""The timeline in a terminal, in a browser, and from the daemon."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from interfaces.commands.output import width_of
from tests.docs.test_operator_pages import shell
from tests.interfaces.web.test_listen import Site
from tests.support.browser import dom, measure
from tests.support.command import in_terminal, scheduler
from tests.support.night import minutes, nightly, ran
from tests.support.servers import wait_for
from tests.support.staging import blocked, transaction

ODD_NAME = "<img src=x>\"'&amp;</title></svg>仓库仓库仓库仓库"
ODD_ERROR = "</title><script>alert(1)</script>\x1b[2J\u202e"
STORY = r"reindex took 2h30m from \w+ [\d:]+, 5x its usual 30m, and overlapped backup and export"


def test_the_terminal_tells_the_story_without_colour(db, night):
    printed = scheduler(db, "timeline", "--since", "18h", "--until", "13h").stdout
    assert re.search(STORY, printed) and "55P03: lock timeout" in printed
    rows = {line.split("  ")[0]: line for line in printed.splitlines()}
    failure = rows["export"].index("F")
    assert [rows[name][failure] for name in ("reindex", "backup", "at once")] == ["█", "━", "3"]
    assert rows["reindex"].count("█") == pytest.approx(rows["backup"].count("━") * 150 / 70, abs=3)


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_it_fits_a_terminal_and_odd_text_stays_text(db, night, columns):
    nightly(db, ODD_NAME, night, 1, status="failed", error=ODD_ERROR)
    plain = in_terminal(db, "timeline", columns=columns, NO_COLOR="1")
    lines = plain.splitlines()[1:]  # after the one about the daemon
    assert max(map(width_of, lines)) <= columns
    assert len({width_of(line.split("│")[0]) for line in lines if "│" in line}) == 1
    assert "\x1b" not in plain and r"\x1b[2J\u202e" in plain
    assert "\x1b[31mF\x1b[0m" in in_terminal(db, "timeline", columns=columns)


def test_with_no_jobs(db):
    assert "scheduler add" in scheduler(db, "timeline").stderr
    assert "0 jobs, 0 firings" in scheduler(db, "timeline", "--html", "-").stdout


def test_the_axis_follows_a_clock_change(db):
    db.put_sql("j", "SELECT 1")
    period = ("--since", "2020-10-25T00:30", "--until", "2020-10-25T04:30")
    printed = scheduler(db, "timeline", *period, TZ="Europe/Berlin", COLUMNS=90).stdout
    assert re.findall(r"╷(\d\d):00", printed) == ["01", "02", "02", "03", "04"]


@pytest.mark.parametrize(("width", "dark"), [(1200, False), (380, True)])
def test_the_page_in_a_browser(db, night, tmp_path, width, dark):
    nightly(db, ODD_NAME, night - minutes(99), 1, status="unknown", error=ODD_ERROR)
    scheduler(db, "timeline", "--html", page := tmp_path / "night.html")
    script = """{
        text: page.body.innerText, paper: style(page.body).backgroundColor,
        names: all(".name bdi").map(node => node.textContent),
        tips: all("g title").map(node => node.textContent),
        foreign: all("script, img, link, [src], [href]").length,
        width: page.documentElement.scrollWidth,
        slow: box(all("main .over")[0]), failed: box(all("main .failed rect")[0]),
        usual: box(all("main g.expected rect")[0])}"""
    seen = measure(page, script, width, dark)
    assert re.search(STORY, seen["text"])
    assert seen["names"] == ["reindex", "backup", "export", ODD_NAME]
    assert any(r"</title><script>alert(1)</script>\x1b[2J" in tip for tip in seen["tips"])
    assert seen["foreign"] == 0 and seen["width"] <= width
    assert seen["paper"] == ("rgb(18, 22, 28)" if dark else "rgb(255, 255, 255)")
    slow, failed = seen["slow"], seen["failed"]
    assert slow["left"] < failed["left"] < failed["right"] < slow["right"]
    assert slow["width"] == pytest.approx(4 * seen["usual"]["width"], rel=0.05)


@pytest.mark.parametrize(("name", "whole"), [("job-{}", True), ("{}" + '"' * 196, False)])
def test_a_page_stays_under_a_megabyte(db, minute, name, whole):
    starts = [minute - minutes(30 * n + 20) for n in range(47)]
    for n in range(500 - 200 * whole):
        db.put_sql(name.format(n), "SELECT 1", "*/30 * * * *")
        ran(db, name.format(n), starts, 10 + n / 100)
    ran(db, name.format(0), starts[:1], 0, "failed")
    page = scheduler(db, "timeline", "--html", "-", "-n", "500").stdout
    assert len(page.encode()) < 1_000_000
    drawn = page.count('class="name')
    assert drawn == 300 if whole else f"Left out: {500 - drawn} of 500 jobs" in page
    assert '<g class="failed">' in page.partition("<main>")[2]


def test_the_served_page_has_no_secret_and_takes_no_action(db, night, start, tmp_path):
    site = Site(db, start)
    shown = dom(f"http://127.0.0.1:{site.port}/", tmp_path)
    assert re.search(STORY, re.sub("<.*?>", "", shown))
    assert "lock timeout" not in shown and "secret payload" not in shown
    with closing(HTTPConnection("127.0.0.1", site.port)) as http:
        http.request("HEAD", "/")
        policy = http.getresponse().headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; style-src 'sha256-") and "unsafe" not in policy
    assert "took 2h30m" not in site.get("/?since=1h")[1]
    assert site.get("/?since=9999d")[0] == 400 and site.get("/", "POST")[0] == 501


def test_many_loads_share_one_query_and_hold_up_no_firing(db, night, start):
    site = Site(db, start)
    db.put_sql("j", "SELECT 1")
    db.rows("CREATE TABLE gate (); CREATE SEQUENCE asked")
    db.rows(
        "CREATE OR REPLACE FUNCTION scheduler.usual_seconds(name text, tenant_ids uuid[])"
        " RETURNS float8 LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM public.gate;"
        " RETURN CASE WHEN name = 'j' THEN nextval('public.asked') END; END $$"
    )
    with ThreadPoolExecutor(10) as pool:
        with transaction(db) as conn:
            conn.execute("LOCK gate")
            loads = [pool.submit(site.get, "/") for _ in range(30)]
            wait_for(lambda: blocked(db))
            assert db.outcome(db.fire("j")).status == "succeeded"
            assert site.get("/healthz")[0] == 200 and len(blocked(db)) == 1
        assert len({load.result() for load in loads}) == 1
    assert db.rows("SELECT last_value, is_called FROM asked") == [(1, True)]


def test_the_examples(db, night, tmp_path):
    shell(db, "timeline", tmp_path)
    assert "5x its usual 30m" in (tmp_path / "night.html").read_text()

"""What libpq reads besides the URL, and logins that need no password."""

import os
import pwd
from contextlib import closing

import pytest

from sql import connect
from tests.faults.test_postgres import standby_of
from tests.support.database import Database
from tests.support.roles import tenant_with_role
from tests.support.servers import Postgres


@pytest.fixture(scope="module")
def pair():
    with Postgres() as primary, standby_of(primary) as standby:
        yield primary, standby


@pytest.mark.parametrize("url", ["service=ours", ""])
@pytest.mark.parametrize("more", ["", "target_session_attrs=standby\nconnect_timeout=77\n"])
def test_a_service_with_several_hosts(pair, tmp_path, monkeypatch, url, more):
    primary, standby = pair
    hosts = f"host=127.0.0.1,127.0.0.1\nport={standby.port},{primary.port}\n"
    (tmp_path / "services").write_text(f"[ours]\nuser=postgres\n{hosts}{more}")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGHOST", str(tmp_path))  # a service comes before the environment
    if not url:
        monkeypatch.setenv("PGSERVICE", "ours")
    with connect(url) as conn:
        found = conn.info.port, conn.info.get_parameters()["connect_timeout"]
    assert found == ((standby.port, "77") if more else (primary.port, "5"))


def test_a_tenant_logs_in_by_a_peer_map(start):
    server = Postgres()
    server.settings["unix_socket_directories"] = server.dir
    with server, closing(Database(server)) as db:
        role, _ = tenant_with_role(db, "a"), tenant_with_role(db, "unmapped")
        account = pwd.getpwuid(os.geteuid()).pw_name
        mapped = "".join(f"ours {account} {each}\n" for each in (db.name, role))
        (server.data / "pg_ident.conf").write_text(mapped)
        rules = "host all all all trust\nlocal all all peer map=ours\n"
        (server.data / "pg_hba.conf").write_text(rules)
        server.admin("SELECT pg_reload_conf()")
        start(db, f"host={server.dir} port={server.port} user={db.name}")
        who = {"statement": "DO $$ BEGIN RAISE NOTICE '%', session_user; END $$"}
        assert f"NOTICE: {role}\n" in db.once("execute_sql", who, name="a/job").detail
        assert (
            "Peer authentication failed" in db.once("execute_sql", who, name="unmapped/job").error
        )

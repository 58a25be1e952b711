"""TLS to a real server, for an ordinary user whose home is closed or holds libpq's files."""

import shutil
import subprocess
import sys

import pytest

from tests.support.servers import ROOT, Postgres, clean_env

# Root may look anywhere, so it is dropped: after the imports, which may lie in root's home.
CONNECT = """
import os, sys, encodings.idna, sql
if not os.geteuid():
    os.setuid(os.stat(os.environ["HOME"]).st_uid)
with sql.connect(sys.argv[1]) as conn:
    print(*conn.execute("SELECT ssl, client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))
"""


@pytest.fixture(scope="module")
def server():
    server = Postgres(ssl="on")
    certificate, key = server.dir / "tls.crt", server.dir / "tls.key"
    server.run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=both"],
        *["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
    )
    server.settings |= {"ssl_cert_file": certificate, "ssl_key_file": key}
    server.settings["ssl_ca_file"] = certificate
    with server:
        yield server


@pytest.fixture
def home(server):
    """It holds a client certificate and the root to verify the server with."""
    home = server.dir / "home"
    server.run("mkdir", "-p", home / ".postgresql")
    files = {"root.crt": "tls.crt", "postgresql.crt": "tls.crt", "postgresql.key": "tls.key"}
    for name, source in files.items():
        server.run("cp", source, home / ".postgresql" / name)
    yield home
    home.chmod(0o700)
    shutil.rmtree(home)


def session(server, home, options, first=""):
    command = [sys.executable, "-c", first + CONNECT, f"{server.url()}?{options}"]
    env = clean_env(HOME=str(home))
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("options", ["", "sslmode=require"])
def test_a_closed_home_does_not_turn_tls_off(server, home, options):
    home.chmod(0)
    assert session(server, home, options) == "(True, None)"


def test_files_that_the_url_names_are_used_beside_a_closed_home(server, home):
    home.chmod(0)
    files = "sslcert={0}.crt&sslkey={0}.key&sslrootcert={0}.crt".format(server.dir / "tls")
    assert session(server, home, f"sslmode=verify-full&{files}") == "(True, '/CN=both')"


def test_the_files_in_an_open_home_are_used(server, home):
    assert session(server, home, "sslmode=verify-full") == "(True, '/CN=both')"


def test_an_older_libpq_is_judged_by_the_accounts_home_and_not_by_the_variable(server, home):
    """This libpq looks into the variable's, so its refusal shows that nothing was overridden."""
    home.chmod(0)
    older = "import psycopg; psycopg.pq.version = lambda: 140000"
    with pytest.raises(AssertionError, match="Permission denied"):
        session(server, home, "sslmode=require", first=older)

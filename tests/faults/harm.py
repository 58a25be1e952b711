"""Ways to harm the servers and daemons that a test has started."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from ctypes import c_int64
from mmap import mmap
from pathlib import Path

from tests.support.servers import Postgres, Server, wait_for

# What a proxy sees of the round trip that writes a claim and commits it.
CLAIM = b"EXECUTE claim("
PROBE = str(Path(__file__).with_name("probe.py"))
_CLOCK = Path(__file__).with_name("clock.c")


def _is_stopped(pid):
    try:
        threads = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
    except (FileNotFoundError, ProcessLookupError):  # a thread has just ended
        return False
    return all("(stopped)" in status for status in threads)


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        # On a busy machine, threads run on until the one that got the signal has its turn.
        wait_for(lambda: all(map(_is_stopped, pids)))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def terminate_backends(db):
    """Returns how many of the daemons' sessions it ended."""
    return db.postgres.admin(
        "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
        " WHERE usename = %s AND application_name <> 'test'",
        (db.name,),
    )[0][0]


def limit_connections(db, limit):
    db.postgres.admin(f"ALTER ROLE {db.name} CONNECTION LIMIT {limit}")


def promote(postgres):
    assert postgres.admin("SELECT pg_promote()") == [(True,)]


class ClockedPostgres(Postgres):
    """A server whose wall clock can be stepped, by whole seconds. The host's is left alone."""

    def __init__(self, **settings):
        super().__init__(**settings)
        library, skew_file = self.dir / "clock.so", self.dir / "skew"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, _CLOCK], check=True)
        skew_file.write_bytes(c_int64(0))
        with skew_file.open("r+b") as file:
            self._skew = c_int64.from_buffer(mmap(file.fileno(), 0))
        for path in (library, skew_file):
            path.chmod(0o755)  # the server may be another user's
        self.env = os.environ | {"LD_PRELOAD": str(library), "CLOCK_SKEW": str(skew_file)}

    @property
    def skew(self):
        return self._skew.value

    def step(self, seconds):
        self._skew.value += seconds

    def now(self):
        return time.time() + self.skew


class PgBouncer(Server):
    def __init__(self, db, roles=(), target="", **settings):
        """`roles` may log in beside the daemon's. `target` is added to the server's address."""
        super().__init__()
        self.db, self.roles, self.target, self.settings = db, [db.name, *roles], target, settings
        self.url = f"postgresql://{db.name}@127.0.0.1:{self.port}/{db.name}"

    def start(self):
        (self.dir / "users").write_text("".join(f'"{role}" ""\n' for role in self.roles))
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.db.postgres.port} {self.target}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
            + "".join(f"{name} = {value}\n" for name, value in self.settings.items())
        )
        self.launch("pgbouncer", "pgbouncer.ini")

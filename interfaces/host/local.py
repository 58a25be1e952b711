"""--local DIR: a private PostgreSQL and nats-server that live as long as the daemon.

Both listen on loopback, behind passwords that only DIR's owner can read. Three kinds of lock, which
the kernel drops even after kill -9, tell the state: the one on DIR that a daemon owns it, the one
on its settings that the servers are ready, and the one on a data folder that its server is alive.
"""

import ctypes
import fcntl
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psycopg

from interfaces.host.programs import find_program, server_account
from jobs.errors import BadInput
from sql import Unusable, connect, schema
from sql.store.local import setup_script

SETTINGS = "scheduler.env"
_START_SECONDS = 120  # crash recovery can be slow
_STOP_SECONDS = 30
_LOCK_SECONDS = 1
_POLL_SECONDS = 0.02
_LOG_LINES_QUOTED = 3
_ANY_PORT = 0
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
_PR_SET_PDEATHSIG = 1
_SETTINGS_TEXT = re.compile(
    r"PGPORT=(?P<pg_port>\d+)\n.*PGPASSWORD=(?P<pg_password>\w+)\n"
    r".*:(?P<nats_password>\w+)@127\.0\.0\.1:(?P<nats_port>\d+)\n",
    re.DOTALL,
)


class Access(NamedTuple):
    """Kept from run to run, so that a receiver finds NATS again after a restart."""

    pg_port: int
    pg_password: str
    nats_port: int
    nats_password: str

    @classmethod
    def new(cls) -> "Access":
        return cls(
            pg_port=_ANY_PORT,
            pg_password=secrets.token_hex(),
            nats_port=_ANY_PORT,
            nats_password=secrets.token_hex(),
        )

    @classmethod
    def read(cls, folder: Path) -> "Access | None":
        with suppress(FileNotFoundError):
            text = (folder / SETTINGS).read_text()
            if found := _SETTINGS_TEXT.search(text):
                return cls(
                    pg_port=int(found["pg_port"]),
                    pg_password=found["pg_password"],
                    nats_port=int(found["nats_port"]),
                    nats_password=found["nats_password"],
                )
        return None

    def script(self) -> str:
        """For a shell to read, so that psql and the nats tool get in too."""
        return (
            f"export PGHOST=127.0.0.1 PGPORT={self.pg_port}\n"
            f"export PGDATABASE=scheduler PGUSER=scheduler PGPASSWORD={self.pg_password}\n"
            f"export NATS_URL={self.variables()['NATS_URL']}\n"
        )

    def variables(self) -> dict[str, str]:
        """They leave nothing to the PG* and NATS_* variables that a user has for other servers."""
        return {
            "SCHEDULER_DATABASE_URL": (
                f"host=127.0.0.1 hostaddr=127.0.0.1 port={self.pg_port} dbname=scheduler "
                f"user=scheduler password={self.pg_password} options='' "
                "sslmode=disable gssencmode=disable channel_binding=disable"
            ),
            "NATS_URL": f"nats://scheduler:{self.nats_password}@127.0.0.1:{self.nats_port}",
            **{f"NATS_{name}": "" for name in ("USER", "PASSWORD", "TOKEN", "NKEY", "CREDS")},
            **{f"NATS_{name}": "" for name in ("CA", "CERT", "KEY", "TLS_FIRST", "INBOX_PREFIX")},
        }


def find(dir: str) -> dict[str, str]:
    """The variables that lead to the servers in `dir`. Waits if they are just starting."""
    folder = Path(os.path.expanduser(dir))

    def settled() -> bool:
        return not _is_locked(folder) or _is_locked(folder / SETTINGS)

    try:
        if _wait(settled) and _is_locked(folder / SETTINGS) and (access := Access.read(folder)):
            return access.variables()
    except OSError as error:
        raise BadInput(f"cannot read {dir}: {error.strerror}", field="--local") from None
    raise BadInput(f"no local servers run in {dir}", f"start them: scheduler run --local {dir}")


class Servers:
    """What `serve` has started."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self.stack = stack
        self.account = server_account()
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self.variables: dict[str, str] = {}

    def death(self) -> Unusable | None:
        """Why one of them is gone, if it is."""
        gone = [name for name, process in self.running.items() if process.poll() is not None]
        return self._trouble(gone[0], "has stopped") if gone else None

    def start(self, connections: int) -> None:
        # After a kill -9, the last daemon's servers may still be shutting down.
        for name in ("postgres", "nats"):
            if not _wait(lambda: not _is_locked(self.folder / name)):  # noqa: B023
                raise Unusable(
                    f"an earlier server still uses {self.folder / name}", field="--local"
                )
        old = Access.read(self.folder) or Access.new()
        with _reserve(old.pg_port) as pg_port, _reserve(old.nats_port) as nats_port:
            access = old._replace(pg_port=pg_port, nats_port=nats_port)
            settings = self._write(SETTINGS, access.script())
            self._prepare_postgres(access.pg_password)
        self.variables = access.variables()
        self._start_nats(access)
        self._start_postgres(access, connections)
        fcntl.flock(settings, fcntl.LOCK_EX)

    def _prepare_postgres(self, password: str) -> None:
        """A new cluster gets its name only when it is complete, so an interrupted one is redone."""
        new = not (self.folder / "postgres").exists()
        name = "postgres.new" if new else "postgres"
        if new:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        with ExitStack() as stack:
            data = self._data_folder(name, stack)
            if new:
                # The superuser gets no password, so nobody can log in as it.
                logins = "--auth-local=reject", "--auth-host=scram-sha-256", "--username=postgres"
                self._run("initdb", data, *logins, "--encoding=UTF8", "--no-locale")
            quiet = "--exit_on_error=on", "--log_min_error_statement=panic"
            self._run("postgres", data, *quiet, "postgres", script=setup_script(password, new=new))
        (self.folder / name).rename(self.folder / "postgres")

    def _start_postgres(self, access: Access, connections: int) -> None:
        data = self._data_folder("postgres", self.stack)
        self.running["postgres"] = self._launch(
            "postgres",
            [data],
            *("-D", _path(data), f"--port={access.pg_port}", f"--max_connections={connections}"),
            *("--listen_addresses=127.0.0.1", "--unix_socket_directories="),
            "--cluster_name=scheduler-local",
        )
        url = self.variables["SCHEDULER_DATABASE_URL"]

        def installs() -> bool:
            with suppress(psycopg.OperationalError), connect(url) as conn:
                schema.migrate(conn)
                return True
            return False

        self._await("postgres", installs)

    def _start_nats(self, access: Access) -> None:
        data = self._data_folder("nats", self.stack)
        config = self._write(
            "nats.conf",
            f'listen: "127.0.0.1:{access.nats_port}"\n'
            f'authorization {{ user: scheduler, password: "{access.nats_password}" }}\n'
            f'jetstream {{ store_dir: "{_path(data)}" }}\n',
        )
        self._hand_over(config)
        self.running["nats-server"] = self._launch(
            "nats-server", [data, config], "--config", _path(config)
        )

        def listens() -> bool:
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", access.nats_port))

        self._await("nats-server", listens)

    def _await(self, program: str, ready: Callable[[], bool]) -> None:
        if not _wait(lambda: bool(self.death()) or ready()) or self.death():
            raise self.death() or self._trouble(program, "does not answer")

    def _run(self, program: str, data: int, *options: str, script: str = "") -> None:
        mode = ["--single"] if script else []
        process = self._launch(program, [data], *mode, "-D", _path(data), *options)
        process.communicate(f"{script}\n".encode())
        if process.returncode:
            raise self._trouble(program, "failed")

    def _launch(self, program: str, fds: list[int], *options: str) -> subprocess.Popen[bytes]:
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def stop_with_parent() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if prctl(_PR_SET_PDEATHSIG, signal.SIGINT) or os.getppid() != parent:
                os._exit(1)

        with open(self.folder / f"{program}.log", "ab") as log:
            process = subprocess.Popen(
                [find_program(program), *options],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                env={k: v for k, v in os.environ.items() if k in ("PATH", "LD_LIBRARY_PATH", "TZ")},
                pass_fds=fds,
                preexec_fn=stop_with_parent,
                start_new_session=True,  # Ctrl-C is for the daemon, which needs them to drain
                **self.account,
            )
        self.stack.callback(_stop, process)
        return process

    def _trouble(self, program: str, what: str) -> Unusable:
        log = self.folder / f"{program}.log"
        last = log.read_text(errors="replace").strip().splitlines()[-_LOG_LINES_QUOTED:]
        where_to_look = "\n".join([f"the end of {log}:", *last])
        return Unusable(f"{program} {what}", where_to_look, field="--local")

    def _data_folder(self, name: str, stack: ExitStack) -> int:
        """Opened and locked. A server inherits the descriptor, and the lock with it."""
        (self.folder / name).mkdir(_PRIVATE_FOLDER, exist_ok=True)
        fd = stack.enter_context(_opened(self.folder / name))
        fcntl.flock(fd, fcntl.LOCK_EX)
        self._hand_over(fd)
        return fd

    def _hand_over(self, fd: int) -> None:
        if self.account:
            os.fchown(fd, self.account["user"], self.account["group"])

    def _write(self, name: str, text: str) -> int:
        path = self.folder / name
        path.touch(_PRIVATE_FILE)
        path.write_text(text)
        return self.stack.enter_context(_opened(path))


@contextmanager
def serve(dir: str, connections: int) -> Iterator[Servers]:
    """Run the servers, with the schema installed. Call it before any thread is started."""
    if sys.platform != "linux":
        raise BadInput("--local needs Linux", "name your servers with --database-url and --nats")
    for program in ("initdb", "postgres", "nats-server"):
        find_program(program)
    folder = Path(os.path.expanduser(dir)).absolute()
    with ExitStack() as stack:
        servers = Servers(folder, stack)
        try:
            folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
            _own(folder, stack.enter_context(_opened(folder)))
        except OSError as error:
            raise BadInput(
                f"cannot use {dir} as a folder: {error.strerror}", field="--local"
            ) from None
        servers.start(connections)
        yield servers


def _own(folder: Path, fd: int) -> None:
    if os.fstat(fd).st_uid != os.geteuid():
        raise BadInput(
            f"{folder} belongs to another user", "name a folder of your own", field="--local"
        )
    # It tries for a moment, since `find` takes the lock in passing.
    if not _wait(lambda: _lock(fd, fcntl.LOCK_EX), _LOCK_SECONDS):
        raise BadInput(
            f"a daemon already runs in {folder}", "stop it, or name another", field="--local"
        )
    if (names := os.listdir(fd)) and SETTINGS not in names:
        raise BadInput(f"{folder} holds other files", "name a new or empty folder", field="--local")
    os.fchmod(fd, _PRIVATE_FOLDER)


def _path(fd: int) -> str:
    """Under root the servers' account may not enter DIR, so they get their folders ready opened."""
    return f"/proc/self/fd/{fd}"


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def _lock(fd: int, kind: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        return True
    return False


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), _opened(path) as fd:
        return not _lock(fd, fcntl.LOCK_SH)
    return False


@contextmanager
def _reserve(wanted: int) -> Iterator[int]:
    """The port if it is free, or else another."""
    try:
        holder = socket.create_server(("127.0.0.1", wanted))
    except OSError:
        holder = socket.create_server(("127.0.0.1", _ANY_PORT))
    with holder:
        yield holder.getsockname()[1]


def _wait(condition: Callable[[], bool], seconds: float = _START_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    if not _wait(lambda: process.poll() is not None, _STOP_SECONDS):
        process.kill()
        process.wait()

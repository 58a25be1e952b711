"""Real PostgreSQL and nats-server on loopback, and the daemon as a process."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg

from interfaces.host.programs import find_program, server_account

ROOT = Path(__file__).parents[2]


def wait_for(condition, timeout=30, what=None):
    """The first true value of `condition()`. The timeout only bounds a test that is failing."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what or condition}"
        time.sleep(0.03)
    return value


def free_port():
    """Below the ephemeral range, so that no client takes it while its server is down."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2)) % 22000
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clean_env(**more):
    ours = ("SCHEDULER_", "NATS_", "PG", "NOTIFY_", "WATCHDOG_")
    return {k: v for k, v in os.environ.items() if not k.startswith(ours)} | more


class Server:
    """A process with a folder, a port and a log. Use it in a `with` block."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.account = server_account()
        self.dir = Path(tempfile.mkdtemp(prefix="scheduler-test-"))
        if self.account:
            os.chown(self.dir, self.account["user"], self.account["group"])
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.dir)

    def run(self, program, *args):
        command = [find_program(program), *map(str, args)]
        done = subprocess.run(command, cwd=self.dir, capture_output=True, text=True, **self.account)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def launch(self, program, *args, env=None):
        with open(self.dir / "log", "ab") as log:
            command = [find_program(program), *map(str, args)]
            self.process = subprocess.Popen(
                command, cwd=self.dir, stdout=log, stderr=log, env=env, **self.account
            )
        wait_for(lambda: self.process.poll() is not None or self.ready(), 120)
        assert self.process.poll() is None, (self.dir / "log").read_text()

    def ready(self):
        return listening(self.port)

    def stop(self, how=None):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(how or self.stop_signal)
            self.process.wait(120)


class Postgres(Server):
    """`settings` are those of postgresql.conf. Durability stays at its default."""

    stop_signal = signal.SIGINT

    def __init__(self, **settings):
        super().__init__()
        self.data = self.dir / "data"
        self.settings = {"max_connections": 300, "timezone": "Asia/Kathmandu", **settings}
        self.env = None
        self.databases = 0

    def start(self):
        if not self.data.exists():
            self.run(
                "initdb",
                "-N",
                "-A",
                "trust",
                "-U",
                "postgres",
                "-E",
                "UTF8",
                "--no-locale",
                self.data,
            )
        settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", **self.settings}
        options = [f"--{name}={value}" for name, value in settings.items()]
        self.launch("postgres", "-D", self.data, "-p", self.port, *options, env=self.env)

    def ready(self):
        return psycopg.pq.PGconn.ping(self.url().encode()) == psycopg.pq.Ping.OK

    def url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def admin(self, statement, params=None, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as conn:
            cursor = conn.execute(statement, params)
            return cursor.fetchall() if cursor.description is not None else None

    def new_database(self, options=""):
        """The name of a new database, and of the ordinary role that owns it."""
        self.databases += 1
        name = f"db{self.databases}"
        self.admin(f"CREATE ROLE {name} LOGIN")
        self.admin(f"CREATE DATABASE {name} OWNER {name} {options}")
        return name


class Nats(Server):
    """With JetStream. `config` is added to its configuration file."""

    def __init__(self, config="", domain=None):
        super().__init__()
        self.config, self.domain = config, domain
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self):
        self._write_config()
        self.launch("nats-server", "-c", self.dir / "nats.conf")

    def reload(self, config):
        done = self.log.count("Reloaded server configuration")
        self.config = config
        self._write_config()
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("Reloaded server configuration") > done)

    def enter_lame_duck_mode(self):
        self.process.send_signal(signal.SIGUSR2)

    @property
    def log(self):
        return (self.dir / "log").read_text()

    def _write_config(self):
        jetstream = f'store_dir: "{self.dir}"' + (f", domain: {self.domain}" if self.domain else "")
        base = f'listen: "127.0.0.1:{self.port}"\njetstream {{ {jetstream} }}\n'
        (self.dir / "nats.conf").write_text(base + self.config)


class Daemon:
    """`python scheduler.py`, or another `command`. Lower-case options are its Intervals."""

    def __init__(self, url, *, command=None, first="", **options):
        """`first` is Python that the process runs before it starts the daemon."""
        env = {name: value for name, value in options.items() if name.isupper()}
        intervals = {name: value for name, value in options.items() if name not in env}
        if intervals or first:
            code = f"import scheduler\n{first}\nscheduler.main(scheduler.Intervals(**{intervals}))"
            command = [sys.executable, "-c", code]
        self.output = tempfile.NamedTemporaryFile(prefix="scheduler-test-")  # noqa: SIM115
        self.process = subprocess.Popen(
            command or [sys.executable, "scheduler.py"],
            cwd=ROOT,
            env=clean_env(SCHEDULER_DATABASE_URL=url, **{k: str(v) for k, v in env.items()}),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.output.close()

    @property
    def log(self):
        return Path(self.output.name).read_text()

    def ask_to_stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        wait_for(lambda: "stopping" in self.log)

    def stop(self, timeout=60):
        self.process.terminate()
        return self.process.wait(timeout)

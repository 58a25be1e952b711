"""The `scheduler` command as a process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import termios
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path

from tests.support.servers import ROOT, clean_env

COMMAND = [sys.executable, "-m", "interfaces"]


def command_env(db=None, **env):
    """`db` is a Database or a URL. Without one, the command finds no server at all."""
    url = getattr(db, "url", db)
    found = {"SCHEDULER_DATABASE_URL": url} if url else {"PGHOST": str(ROOT / "tests")}
    return clean_env(**{"PYTHONPATH": str(ROOT), **found, **{k: str(v) for k, v in env.items()}})


def build_single(target, checkout=ROOT, **env):
    """Builds the single file, and returns its path."""
    command = [sys.executable, "-m", "interfaces.host.single", target]
    subprocess.run(command, cwd=checkout, env=clean_env(**env), check=True, stdout=subprocess.PIPE)
    return target


def scheduler(db, *args, code=0, input="", cwd=ROOT, **env):
    """Run it to its end, which must have exit code `code` (None: any) and no traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        cwd=cwd,
        env=command_env(db, **env),
        input=input,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert code in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
    return done


def scheduler_json(db, *args, **options):
    return json.loads(scheduler(db, *args, "--json", **options).stdout, parse_float=Decimal)


def in_terminal(db, *args, columns=80, **env):
    """What it writes to a terminal of that width, both streams together."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    env = command_env(db, **{"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "", **env})
    with subprocess.Popen([*COMMAND, *map(str, args)], env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        data = b""
        with suppress(OSError):  # how Linux tells that the other end is closed
            while chunk := os.read(ours, 65536):
                data += chunk
    os.close(ours)
    return data.decode().replace("\r\n", "\n")


def _hear_interrupts():
    """A shell starts its background jobs with SIGINT ignored, and every child inherits that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def in_background(db, *args):
    """The running process. Its `printed()` is both streams so far."""
    with tempfile.NamedTemporaryFile() as file:
        command = [*COMMAND, *map(str, args)]
        options = {"stdout": file, "stderr": file, "preexec_fn": _hear_interrupts}
        with subprocess.Popen(command, env=command_env(db), **options) as process:
            process.printed = Path(file.name).read_text
            try:
                yield process
            finally:
                process.kill()

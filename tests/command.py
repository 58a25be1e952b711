"""The `scheduler` command as a process."""

import json
import subprocess
import sys
from decimal import Decimal

from tests.servers import ROOT, clean_env

COMMAND = [sys.executable, "-m", "cli"]


def command_env(db=None, **env):
    """`db` is a Database or a URL. Without one, the command finds no server at all."""
    url = getattr(db, "url", db)
    found = {"SCHEDULER_DATABASE_URL": url} if url else {"PGHOST": str(ROOT / "tests")}
    return clean_env(**{"PYTHONPATH": str(ROOT), **found, **{k: str(v) for k, v in env.items()}})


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

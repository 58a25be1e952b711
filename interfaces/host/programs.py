"""Finding the host's server programs, and an account to run them under."""

import os
import pwd
import shutil
from glob import glob
from typing import Any

from jobs.errors import BadInput

_INSTALL = "on Debian: apt-get install postgresql nats-server"


def find_program(name: str) -> str:
    """Debian and Red Hat keep PostgreSQL's programs off the PATH; the newest is preferred."""
    folders = glob("/usr/lib/postgresql/*/bin") + glob("/usr/pgsql-*/bin")
    path = [os.environ.get("PATH", ""), *sorted(folders, key=lambda f: (len(f), f), reverse=True)]
    found = shutil.which(name, path=os.pathsep.join([*path, "/usr/sbin"]))
    if not found:
        raise BadInput(f"{name} is not installed", _INSTALL)
    return os.path.abspath(found)


def server_account() -> dict[str, Any]:
    """Arguments for subprocess that drop root, as which PostgreSQL refuses to run."""
    if os.geteuid():
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        raise BadInput(
            "PostgreSQL refuses to run as root, and there is no postgres account",
            f"run this as an ordinary user, or {_INSTALL}",
        ) from None
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

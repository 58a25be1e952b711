"""Keeping TLS when the user's home may not be looked into."""

import os
import pwd

from psycopg import pq

_CLIENT_CERTIFICATE = ".postgresql/postgresql.crt"
_FIRST_LIBPQ_TO_HEED_HOME = 150000
_NO_FILE = f"{os.devnull}/postgresql.crt"


def ignore_closed_home() -> None:
    """Have libpq take a client certificate that it may not look for as absent.

    Otherwise it gives up TLS: silently, under the default sslmode. The variable ranks below the
    URL and a service file, so a certificate that the user names is still used.
    """
    try:
        os.stat(os.path.join(_libpqs_home(), _CLIENT_CERTIFICATE))
    except PermissionError:
        os.environ.setdefault("PGSSLCERT", _NO_FILE)
    except (OSError, KeyError):
        pass  # libpq does without one that is missing, and without a home


def _libpqs_home() -> str:
    named = os.environ.get("HOME") if pq.version() >= _FIRST_LIBPQ_TO_HEED_HOME else None
    return named or pwd.getpwuid(os.geteuid()).pw_dir

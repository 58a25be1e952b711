"""Keeping TLS when the user's home may not be looked into."""

import os

_CLIENT_CERTIFICATE = "~/.postgresql/postgresql.crt"
_NO_FILE = f"{os.devnull}/postgresql.crt"


def ignore_closed_home() -> None:
    """Have libpq take a client certificate that it may not look for as absent.

    Otherwise it gives up TLS: silently, under the default sslmode. The variable ranks below the
    URL and a service file, so a certificate that the user names is still used.
    """
    try:
        os.stat(os.path.expanduser(_CLIENT_CERTIFICATE))
    except PermissionError:
        os.environ.setdefault("PGSSLCERT", _NO_FILE)
    except OSError:
        pass  # libpq does without one that is missing

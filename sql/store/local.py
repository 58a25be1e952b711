"""Setting up the private server of --local, before it takes connections."""

from psycopg.sql import quote

from sql import QUERIES


def setup_script(password: str, *, new: bool) -> str:
    """For single-user mode, where there is no client to bind a value."""
    set_password = QUERIES["local_password"] % {"password": quote(password)}
    return f"{QUERIES['local_create']}\n{set_password}" if new else set_password

"""The single file's __main__.py. Its syntax is kept old enough for any Python to say "too old"."""

import os
import sys


def pin():  # type: () -> None
    """Import from a copy in memory, so that the file may be replaced while we run."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        copy = os.memfd_create("scheduler.pyz")
        with open(sys.path[0], "rb") as source, open(copy, "wb", closefd=False) as target:
            target.write(source.read())
        sys.path[0] = "/proc/self/fd/" + str(copy)


def refuse(problem):  # type: (str) -> None
    sys.stderr.write("scheduler: " + problem + "\n")
    sys.exit(2)  # which monitoring takes for critical


def start():  # type: () -> None
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        refuse("needs Python 3.11 or newer, and this is " + sys.version.split()[0])
    pin()
    # A psycopg_binary or psycopg_c on the host belongs to another version of psycopg.
    os.environ["PSYCOPG_IMPL"] = "python"
    try:
        import psycopg  # noqa: F401
    except ImportError as error:
        if "libpq" not in str(error):
            raise
        refuse("needs PostgreSQL's client library, libpq; on Debian: apt-get install libpq5")
    from interfaces.commands.main import main

    main()


if __name__ == "__main__":
    start()

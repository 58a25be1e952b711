"""What commands share: their options, their settings and their way to the database."""

import argparse
import os
import sys
import textwrap
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg

import sql
from interfaces.commands import output
from jobs.errors import BadInput
from jobs.payload import loads
from sql import QUERIES, Unusable, schema

T = TypeVar("T")
Args = argparse.Namespace
Connection = psycopg.Connection[Any]
Row = dict[str, Any]
if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[Any]
else:
    Commands = argparse._SubParsersAction


def add_command(
    commands: Commands,
    name: str,
    run: Callable[[Args], int | None],
    summary: str,
    example: str,
    *,
    json: bool = False,
    servers: bool = True,
) -> argparse.ArgumentParser:
    """A subcommand. `run` returns its exit code, or None for 0."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", 79),
        epilog=f"example:\n{textwrap.indent(example, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=run, parser=parser)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    if servers:
        add_servers(parser)
    return parser


def add_setting(
    parser: argparse._ActionsContainer, option: str, metavar: str, help: str, variable: str = ""
) -> None:
    """An option that `environment` turns into a variable: --log-format, SCHEDULER_LOG_FORMAT."""
    variable = variable or f"SCHEDULER_{option[2:].upper().replace('-', '_')}"
    parser.add_argument(
        option,
        dest=variable,
        metavar=metavar,
        default=argparse.SUPPRESS,
        help=f"{help} [{variable}]",
    )


def add_servers(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("servers")
    add_setting(group, "--database-url", "URL", "libpq URL or conninfo; unset, PG* apply")
    add_setting(group, "--nats", "URL", "NATS servers, comma-separated", "NATS_URL")
    add_setting(group, "--local", "DIR", "the private servers that `run` keeps in DIR")


def count(text: str) -> int:
    """The type of an option that counts from 1."""
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def add_limit(parser: argparse.ArgumentParser) -> None:
    """Sets `limit`, to None for all."""
    parser.add_argument(
        "-n", "--limit", metavar="N", type=count, default=50, help="list at most N (50)"
    )
    parser.add_argument("--all", dest="limit", action="store_const", const=None, help="list all")


def add_unchecked(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unchecked", action="store_true", help="accept an action type that has no handler here"
    )


def environment(args: Args) -> dict[str, str]:
    """The process's variables, overlaid with the options that stand for variables."""
    given = {name: value for name, value in vars(args).items() if name.isupper()}
    env = dict(os.environ)
    rivals = {"SCHEDULER_DATABASE_URL", "SCHEDULER_LOCAL"}
    if rivals & given.keys():
        env = {name: value for name, value in env.items() if name not in rivals}
    env |= given
    if all(env.get(name) for name in rivals):
        raise BadInput(
            "--database-url (SCHEDULER_DATABASE_URL) and --local (SCHEDULER_LOCAL) "
            "name two databases; give one"
        )
    return env


def database_url(args: Args) -> str:
    env = environment(args)
    if folder := env.get("SCHEDULER_LOCAL"):
        from interfaces.host.local import find

        env |= find(folder)
    return env.get("SCHEDULER_DATABASE_URL", "").strip()


def reach(url: str, option: str = "--database-url or SCHEDULER_DATABASE_URL") -> Connection:
    try:
        return sql.connect(url, "scheduler command")
    except psycopg.OperationalError as error:
        cause = " ".join(str(error).split())
        raise Unusable(f"cannot reach the database: {cause}\nName it with {option}.") from None


def connect(args: Args) -> Connection:
    """An autocommit connection to a database whose schema is this program's."""
    conn = reach(database_url(args))
    try:
        version = schema.installed(conn)
    except psycopg.errors.InsufficientPrivilege:
        return conn  # a role with only `queue`; the server refuses what else it may not do
    require_schema(version, f"database {conn.info.dbname!r}")
    return conn


def require_schema(version: int, database: str = "the database") -> None:
    if problem := schema.too_new(version):
        raise Unusable(problem)
    if version < schema.VERSION:
        state = "an older schema" if version else "no scheduler schema"
        raise Unusable(f"{database} has {state}", "run `scheduler init`")


def rows(conn: Connection, query: str, /, **params: object) -> list[Row]:
    """The rows of a named query, by way of JSON: numbers stay unrounded, instants are ISO 8601."""
    text = QUERIES["as_json"].format(query=QUERIES[query].removesuffix(";"))
    cursor = psycopg.ClientCursor(conn).execute(text, params)
    while cursor.nextset():
        pass
    return [loads(row) for (row,) in cursor.fetchall()]


def poll(args: Args, conn: Connection, pause: float, ask: Callable[[Connection], T | None]) -> T:
    """Ask until there is an answer, through a restart of the database too."""
    while True:
        try:
            if (answer := ask(conn)) is not None:
                return answer
        except psycopg.OperationalError:
            if not conn.closed:
                raise
            output.say("Lost the database; waiting for it.")
        if not output.flush():  # --watch and --follow end with their reader
            sys.exit(0)
        time.sleep(pause)
        while conn.closed:
            try:
                conn = reach(database_url(args))
            except (Unusable, BadInput):  # --local finds no server while it is down
                time.sleep(1)

"""What commands share: their options, their settings and the database that these name."""

import argparse
import os
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psycopg

import sql
from jobs.errors import BadInput
from jobs.text import one_line
from sql import Unusable

_HELP_WIDTH = 79
_LARGEST_COUNT = 2**31 - 1  # PostgreSQL's integer
_USUAL_LIMIT = 50

Args = argparse.Namespace
if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[Any]
else:
    Commands = argparse._SubParsersAction


class Unreachable(Unusable):
    """libpq's own words end with a question, so the remedy gets a line of its own."""

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}"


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
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", _HELP_WIDTH),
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
    variable = variable or "SCHEDULER_" + option.removeprefix("--").upper().replace("-", "_")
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
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= _LARGEST_COUNT):
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def add_limit(parser: argparse.ArgumentParser) -> None:
    """Sets `limit`, to None for all."""
    parser.add_argument(
        "-n",
        "--limit",
        metavar="N",
        type=count,
        default=_USUAL_LIMIT,
        help="list at most N (%(default)s)",
    )
    parser.add_argument("--all", dest="limit", action="store_const", const=None, help="list all")


def add_pattern(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    """Sets `pattern`, for `select_jobs`."""
    help = f"only this job, or those that match: 'billing/*'{more_help}"
    parser.add_argument("pattern", metavar="PATTERN", nargs="?", help=help)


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
            "name two databases",
            "give one",
        )
    return env


def database_url(args: Args) -> str:
    env = environment(args)
    if folder := env.get("SCHEDULER_LOCAL"):
        from interfaces.host.local import find

        env |= find(folder)
    return env.get("SCHEDULER_DATABASE_URL", "").strip()


def reach(
    url: str, option: str = "--database-url or SCHEDULER_DATABASE_URL"
) -> psycopg.Connection[Any]:
    try:
        return sql.connect(url, "scheduler command")
    except psycopg.OperationalError as error:
        problem = f"cannot reach the database: {one_line(error)}"
        raise Unreachable(problem, f"Name it with {option}.") from None

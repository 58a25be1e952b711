"""The entry point: reads the command line, runs one command, and turns errors into exit codes."""

import argparse
import re
import signal
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

import psycopg

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_servers
from jobs.errors import BadInput, suggestion
from scheduler import VERSION
from sql import Unusable

# Each module has register(commands), which adds these commands. The order is that of --help.
_MODULES = {
    "run": ("run",),
    "defining": ("add", "edit"),
    "next": ("next",),
    "status": ("status",),
    "show": ("show",),
    "history": ("history",),
    "timeline": ("timeline",),
    "acting": ("pause", "resume", "remove", "fire", "cancel"),
    "backfill": ("backfill",),
    "freezing": ("freeze", "thaw"),
    "groups": ("group",),
    "apply": ("apply",),
    "export": ("export",),
    "pg_cron": ("import-pg-cron",),
    "init": ("init",),
    "tenants": ("tenant",),
    "queues": ("queue",),
    "admin": ("receiver-key", "grant", "revoke"),
    "check": ("check",),
}

_FAILED, _BAD_INPUT = 1, 2  # exit codes
_SIGNALLED = 128  # plus the signal, as in a shell
# SQLSTATEs with which our functions, or the server, refuse what the user typed.
_REFUSALS = ("22", "42704", "55000")
_OWNER_ONLY = {"init", "run", "grant", "revoke", "receiver-key"}
_OWNER_ONLY |= {"tenant put", "tenant remove", "tenant key", "queue drop"}
_FOR_ALL_JOBS = {"freeze", "thaw"}
# What argparse would quote: a password in a URL or a conninfo, and the KEY of --set=KEY.
_SECRET = re.compile(r"(?<=://).*(?=@)|(?<=password)\s*=.*|(?<=explicit argument ).*", re.DOTALL)
_HAS_PASSWORD = re.compile(r"\s*(\w+://.*:.*@|(\w+(://|\s*=).*)?password\s*=)", re.DOTALL)


class Parser(argparse.ArgumentParser):
    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        output.flush()  # of --help, whose reader may have left
        super().exit(status, message)

    def error(self, message: str) -> NoReturn:
        if wrong := re.match(r"(.*invalid choice: '(.*)') \(choose from (.*)\)", message):
            problem, word, choices = wrong.groups()
            if close := suggestion(word, re.findall(r"[\w-]+", choices)):
                message = f"{problem}; {close}"
        output.say(f"{self.prog}: {_SECRET.sub('...', message)}", f"See `{self.prog} --help`.")
        sys.exit(_BAD_INPUT)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="scheduler",
        description="Cron for PostgreSQL and NATS.",
        epilog="`scheduler COMMAND --help` has its options and an example. "
        "Exit codes: 0 done, 1 failed, 2 bad input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"scheduler {VERSION}")
    add_servers(parser)
    commands: Commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", dest="command", required=True
    )
    for module in _modules_for(argv):
        import_module(f"interfaces.commands.{module}").register(commands)
    args, extra = parser.parse_known_args(argv or ["--help"])
    for word in extra:
        _take_extra(args, word)
    _refuse_misplaced_password(args)
    return args


def _modules_for(argv: list[str]) -> list[str]:
    """A command that is named first starts without importing the others."""
    named = [module for module, commands in _MODULES.items() if argv and argv[0] in commands]
    return named or list(_MODULES)


def _take_extra(args: Args, word: str) -> None:
    """Only an option's name is quoted: any other stray word may be a secret."""
    if getattr(args, "set", False):
        args.parser.error("too many arguments; --set reads the key from standard input")
    if word.startswith("-"):
        option = word.partition("=")[0] if word.startswith("--") else word[: len("-x")]
        known = re.findall(r"--[\w-]+", args.parser.format_usage())
        if option in known:
            args.parser.error(f"put {option} after the command")
        args.parser.error(str(BadInput(f"unknown option {option}", suggestion(option, known))))
    if "words" not in args:
        args.parser.error("too many arguments; quote what has spaces or *")
    args.words = [*args.words, word]  # argparse ends a list of words at the first option


def _refuse_misplaced_password(args: Args) -> None:
    """Taken for a name or a file, a connection string would be quoted in the next message."""
    given = {k: v for k, v in vars(args).items() if k.islower()}
    if args.command in ("add", "edit", "tenant"):  # their words' values may hold one
        given["words"] = [word.partition("=")[0] for word in given.get("words", [])]
    for key in given.keys() - {"source", "description"}:
        words = given[key] if isinstance(given[key], list) else [given[key]]
        for word in words:
            if isinstance(word, str) and _HAS_PASSWORD.match(word):
                args.parser.error("an argument is a connection string; put its option before it")


def run(argv: list[str]) -> int:
    try:
        args = parse(argv)
        code: int = args.run(args) or 0
        output.flush()
        return code
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BadInput as error:
        return _fail(_BAD_INPUT, str(error))
    except UnicodeEncodeError:
        return _fail(_BAD_INPUT, "an argument is not valid UTF-8")
    except psycopg.errors.InsufficientPrivilege as error:
        return _fail(_FAILED, f"{error.diag.message_primary}; {_way_in(args)}")
    except psycopg.Error as error:
        message = error.diag.message_primary or str(error)
        if (error.sqlstate or "").startswith(_REFUSALS):
            return _fail(_BAD_INPUT, str(BadInput(message, error.diag.message_hint or "")))
        return _fail(_FAILED, message)
    except (Unusable, OSError) as error:
        return _fail(_FAILED, str(error))


def _way_in(args: Args) -> str:
    command = args.parser.prog.removeprefix("scheduler ")
    if command in _OWNER_ONLY:
        return "connect as the schema's owner"
    if command in _FOR_ALL_JOBS:
        return "it affects every job, so it needs `scheduler grant ROLE manage` with no --tenant"
    return "the schema's owner gives access with `scheduler grant ROLE read|manage|queue`"


def _fail(code: int, message: str) -> int:
    output.say(*f"scheduler: {message}".split("\n"))
    return code


def main() -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))

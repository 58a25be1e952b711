"""The entry point: reads the command line, runs one command, and turns errors into exit codes."""

import argparse
import os
import re
import signal
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

import psycopg

from cli import output
from cli.command import Commands, add_servers
from handlers.payload import did_you_mean
from scheduler import VERSION
from sql import BadInput, Unusable

# Each has register(commands). The order is that of --help.
GROUPS = ("run", "jobs", "watching", "history", "acting", "files", "pg_cron", "admin", "check")

# SQLSTATEs with which our functions, or the server, refuse what the user typed.
_REFUSALS = ("22", "42704", "55000")
_PASSWORD = re.compile(r"(?<=://)\S*(?=@)|(?<=password=)\S+")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if wrong := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            close = did_you_mean(wrong[1], re.findall(r"[\w-]+", wrong[2]))
            message = message[: wrong.end(1) + 1] + close if close else message
        output.say(f"{self.prog}: {_PASSWORD.sub('...', message)}", f"See `{self.prog} --help`.")
        sys.exit(2)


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
    for group in GROUPS:
        import_module(f"cli.{group}").register(commands)
    args, extra = parser.parse_known_args(argv or ["--help"])
    chosen = commands.choices[args.command]
    for word in extra:
        if word.startswith("-"):
            option = word.partition("=")[0]
            known = re.findall(r"--[\w-]+", chosen.format_usage())
            chosen.error(f"unknown option {option}{did_you_mean(option, known)}")
        if "words" not in args:
            chosen.error(f"too many arguments, from {word!r} on; quote what has spaces or *")
        args.words = [*args.words, word]  # argparse ends a list of words at the first option
    return args


def run(argv: list[str]) -> int:
    code = 0
    try:
        args = parse(argv)
        code = args.run(args) or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BadInput as error:
        return _fail(2, str(error))
    except UnicodeEncodeError:
        return _fail(2, "an argument is not valid UTF-8")
    except psycopg.errors.InsufficientPrivilege as error:
        remedy = "the schema's owner gives access with `scheduler grant ROLE read|manage|queue`"
        return _fail(1, f"{error.diag.message_primary}; {remedy}")
    except psycopg.Error as error:
        refused = (error.sqlstate or "").startswith(_REFUSALS)
        return _fail(2 if refused else 1, error.diag.message_primary or str(error))
    except (Unusable, OSError) as error:
        return _fail(1, str(error))


def _fail(code: int, message: str) -> int:
    output.say(*f"scheduler: {message}".split("\n"))
    return code


def main() -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))

"""`scheduler init`: installing and upgrading the schema."""

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, database_url, reach
from jobs.errors import Explained
from sql import schema


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "init",
        init,
        "create or upgrade the schema",
        "scheduler init --database-url postgresql://scheduler@localhost/app",
    )
    parser.add_argument(
        "--print",
        action="store_true",
        help="print the SQL that the database needs; with none found, that of a new install",
    )


def init(args: Args) -> None:
    if args.print:
        output.verbatim(schema.script(_version_found(args)))
        return
    with reach(database_url(args)) as conn:
        before = schema.migrate(conn, output.say)
        if before == schema.VERSION:
            done = "is up to date"
        elif before:
            done = "was upgraded"
        else:
            done = "is new"
        output.say(f"The schema in database {conn.info.dbname} {done}: version {schema.VERSION}.")


def _version_found(args: Args) -> int:
    """With no database, 0. That is safe: a script refuses any version but its own."""
    try:
        conn = reach(database_url(args))
    except Explained as error:
        output.say(*str(error).splitlines(), "Printing the SQL of a new install.")
        return 0
    with conn:
        return schema.installed(conn)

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
    parser.add_argument(
        "--pg-cron",
        action="store_true",
        help="also add the schema cron, for applications that were written for pg_cron",
    )


def init(args: Args) -> None:
    if args.print:
        output.verbatim(_script(args))
        return
    with reach(database_url(args)) as conn:
        had_cron = schema.has_cron(conn)
        before = schema.migrate(conn, output.say, with_cron=args.pg_cron)
        if before == schema.VERSION:
            done = "is up to date"
        elif before:
            done = "was upgraded"
        else:
            done = "is new"
        output.say(f"The schema in database {conn.info.dbname} {done}: version {schema.VERSION}.")
        if args.pg_cron:
            output.say(f"The schema cron {'is up to date' if had_cron else 'was added'}.")


def _script(args: Args) -> str:
    """With no database, for version 0. That is safe: a script refuses any version but its own."""
    try:
        conn = reach(database_url(args))
    except Explained as error:
        output.say(*str(error).splitlines(), "Printing the SQL of a new install.")
        return schema.script(adding_cron=args.pg_cron)
    with conn:
        adding_cron = args.pg_cron and not schema.has_cron(conn)
        return schema.script(schema.installed(conn), adding_cron=adding_cron)

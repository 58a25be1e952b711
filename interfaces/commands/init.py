"""`scheduler init`: installing and upgrading the schema."""

from interfaces.commands import output
from interfaces.commands.command import Args, Commands, add_command, database_url, reach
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
        "--print", action="store_true", help="print the SQL that creates it; needs no database"
    )


def init(args: Args) -> None:
    if args.print:
        output.verbatim(schema.script())
        return
    with reach(database_url(args)) as conn:
        before = schema.migrate(conn)
        done = (
            "is up to date" if before == schema.VERSION else "was upgraded" if before else "is new"
        )
        output.say(f"The schema in database {conn.info.dbname} {done}: version {schema.VERSION}.")

"""What is stored: the schema, the named queries, and the Python that connects and runs them."""

from jobs.errors import Explained
from sql.connecting import connect
from sql.files import QUERIES, QUERY_FILES, read_folder

__all__ = ["QUERIES", "QUERY_FILES", "Unusable", "connect", "read_folder"]


class Unusable(Explained):
    """The database answers but cannot be worked with, and waiting will not change that."""

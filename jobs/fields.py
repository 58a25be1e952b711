"""A job's fields. Commands, jobs files, export, show and --json all work from FIELDS.

A new field needs an entry here, a column in the tables job and job_versions, one in the view jobs,
an argument of put_job, and its place in the query put_jobs. A rule for it goes in broken_rules.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from jobs.durations import HOUR, format_duration, parse_duration
from jobs.errors import BadInput
from jobs.payload import body_text, check_storable

# A value for each field, by its name. Durations are seconds.
Definition = dict[str, Any]

NO_LIMIT = "none"  # how people write a duration that is lifted


class Kind:
    """A type of value. As it stands, one that people write just as it is stored."""

    def __init__(self, python_type: type, in_words: str) -> None:
        self._python_type, self._in_words = python_type, in_words

    def read(self, field: str, given: Any, default: Any) -> Any:
        if given is None:
            return default
        if not isinstance(given, self._python_type):
            raise BadInput(f"must be {self._in_words}", field=field)
        check_storable(field, given)
        return given

    def write(self, value: Any) -> Any:
        return value


class Duration(Kind):
    def read(self, field: str, given: Any, default: Any) -> float | None:
        if given is None or str(given).strip().lower() == NO_LIMIT:
            return None
        return parse_duration(field, str(given))

    def write(self, value: float | None) -> str:
        return NO_LIMIT if value is None else format_duration(value)


TEXT = Kind(str, "text in quotes")
FLAG = Kind(bool, "true or false")
TABLE = Kind(dict, "a table of keys")
DURATION = Duration(str, "a duration")


class Option(NamedTuple):
    """Of add and edit. A FLAG also gets its --no- form."""

    flag: str
    help: str
    metavar: str | None = None


class Place(Enum):
    """Where `show` prints a field."""

    ABOVE_STATE = auto()
    BELOW_STATE = auto()
    NOWHERE = auto()


class Field(NamedTuple):
    name: str
    kind: Kind
    default: Any = None
    required: bool = False  # and so an argument of add, not an option
    option: Option | None = None
    not_exported: tuple[Any, ...] = ()  # values for which export leaves the field out
    place: Place = Place.BELOW_STATE
    words: Mapping[Any, str] = {}  # what `show` prints in place of these values

    def read(self, given: Any) -> Any:
        """From a jobs file or an option."""
        if given is None and self.required:
            raise BadInput("is required", field=self.name)
        return self.kind.read(self.name, given, self.default)

    def shown(self, value: Any) -> Iterator[tuple[str, str]]:
        """Each label and text that `show` prints."""
        if self.kind is TABLE:
            for key, member in value.items():
                yield f"  {key}", body_text(member)
        elif (text := self.words.get(value, self.kind.write(value))) not in (None, ""):
            yield self.name, body_text(text)


_FIELDS = (
    Field(
        "schedule",
        TEXT,
        required=True,
        option=Option("--schedule", "such as '30 2 * * *' or '@every 90s'", "SCHEDULE"),
    ),
    Field("timezone", TEXT, default="UTC", option=Option("--timezone", "IANA name (UTC)", "ZONE")),
    Field(
        "action",
        TEXT,
        required=True,
        option=Option("--action", "the action type, such as execute_sql", "ACTION"),
    ),
    Field("payload", TABLE, default={}),
    # None means "as it is", so that a pause outlives a replacement. For the same reason export
    # leaves out true: applying the file would resume a job that was paused since.
    Field("active", FLAG, not_exported=(True,), place=Place.NOWHERE),
    Field(
        "timeout",
        DURATION,
        option=Option("--timeout", "longest the action may take; none: the handler's", "DURATION"),
        not_exported=(None,),
        words={None: "the handler's"},
    ),
    Field(
        "overlap",
        FLAG,
        default=False,
        option=Option("--overlap", "whether it may fire while its last firing still runs (no)"),
        words={True: "allowed", False: "no"},
    ),
    Field(
        "grace",
        DURATION,
        default=HOUR,
        option=Option("--grace", "how late it may start, or none (1h)", "DURATION"),
    ),
    Field(
        "description",
        TEXT,
        option=Option("--description", "what it is for", "TEXT"),
        not_exported=(None,),
        place=Place.ABOVE_STATE,
    ),
    Field(
        "concurrency_group",
        TEXT,
        option=Option("--group", "take turns with the group's other jobs; '' for none", "GROUP"),
        not_exported=(None,),
    ),
    Field(
        "spread",
        DURATION,
        option=Option("--spread", "start at a fixed offset of up to this, or none", "DURATION"),
        not_exported=(None,),
        words={None: ""},
    ),
    Field(
        "remove_when_done",
        FLAG,
        default=False,
        option=Option("--remove-when-done", "remove a one-time job after the retention (no)"),
        not_exported=(False,),
        words={True: "yes", False: ""},
    ),
)
FIELDS = {field.name: field for field in _FIELDS}
DEFAULTS: Definition = {field.name: field.default for field in _FIELDS}


def written(definition: Definition) -> dict[str, Any]:
    """Every field, as a jobs file has it."""
    return {name: field.kind.write(definition[name]) for name, field in FIELDS.items()}


def exported(definition: Definition) -> dict[str, Any]:
    return {
        name: value
        for name, value in written(definition).items()
        if definition[name] not in FIELDS[name].not_exported
    }

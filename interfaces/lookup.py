"""Finding the jobs that someone named, or else saying what they may have meant."""

from jobs.errors import QUOTED_NAME, BadInput, Faults, suggestion
from jobs.selection import EVERY_JOB, Selection, is_pattern
from sql.store.jobs import JobStore, StoredJob

_LONGEST_PATTERN = 1000
_FAULTS_LISTED = 10


def select_jobs(jobs: JobStore, word: str | None, *, removed_too: bool = False) -> Selection:
    """What a typed word means: the job of exactly that name, or else those that it matches.

    No word means every job. A word that means no job is an error.
    """
    if word is None:
        return EVERY_JOB
    name = jobs.full_name(word)
    exact = Selection.of_name(name)
    if jobs.has_any(exact, removed_too=removed_too):
        return exact
    if not is_pattern(name):
        raise no_such_job(jobs, name)
    if len(word) > _LONGEST_PATTERN:
        raise BadInput(f"a pattern may have {_LONGEST_PATTERN:,} characters")
    matching = jobs.matching(name)
    if not jobs.has_any(matching, removed_too=removed_too):
        raise BadInput(f"no job matches {name[:QUOTED_NAME]!r}", "`scheduler status` lists them")
    return matching


def select_names(jobs: JobStore, words: list[str], outcome: str = "") -> list[str]:
    """The jobs that these words mean, in order of name. `outcome` ends an error about several."""
    given = set(jobs.full_names(words))
    others = jobs.missing(sorted(given))
    names = given.difference(others)
    faults: list[BadInput] = []
    for word in others:
        try:
            names.update(jobs.names(select_jobs(jobs, word)))
        except BadInput as fault:
            faults.append(fault)
            if len(faults) == _FAULTS_LISTED:
                break
    if faults:
        raise Faults(faults, outcome if len(given) > 1 else "")
    return sorted(names)


def require_all(jobs: JobStore, names: list[str], outcome: str) -> None:
    """As `select_names`, where no word is a pattern."""
    if missing := jobs.missing(names):
        faults = [no_such_job(jobs, name) for name in missing[:_FAULTS_LISTED]]
        raise Faults(faults, outcome if len(names) > 1 else "")


def existing_job(jobs: JobStore, name: str) -> StoredJob:
    job = jobs.find(name)
    if job is None:
        raise no_such_job(jobs, name)
    return job


def require_known(jobs: JobStore, name: str) -> None:
    """A job of that name exists, or once did."""
    if not jobs.versions(name, limit=1):
        raise no_such_job(jobs, name)


def no_such_job(jobs: JobStore, name: str) -> BadInput:
    if latest := jobs.versions(name, limit=1):
        remedy = f"{latest[0].changed_by} removed it, and `scheduler history` still has it"
    else:
        remedy = suggestion(name, jobs.similar_names(name)) or "`scheduler status` lists them"
    return BadInput(f"no job named {name[:QUOTED_NAME]!r}", remedy)

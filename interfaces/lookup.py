"""Finding the job that someone named, or else saying what they may have meant."""

from jobs.errors import QUOTED_NAME, BadInput, suggestion
from sql.store.jobs import JobStore, StoredJob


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

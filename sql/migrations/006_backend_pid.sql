-- Its old name goes to a view, which shows a tenant's members only their own. This comes before any
-- write to it, so that a subscriber gets those under the name that its own upgrade gives the table.
ALTER TABLE scheduler.job_versions RENAME TO job_version;

-- The backend that runs the firing's statement. While it executes, the daemon is not declared dead.
ALTER TABLE scheduler.running ADD COLUMN backend_pid integer;

-- Until version 5 only the detail told it, and such a statement may be running now.
UPDATE scheduler.running SET backend_pid = substring(detail FROM '^backend pid ([0-9]{1,9})$')::integer;

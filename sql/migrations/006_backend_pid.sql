-- The backend that runs the firing's statement. While it executes, the daemon is not declared dead.
ALTER TABLE scheduler.running ADD COLUMN backend_pid integer;

-- Until version 5 only the detail told it, and such a statement may be running now.
UPDATE scheduler.running SET backend_pid = substring(detail FROM '^backend pid (\d{1,9})$')::integer;

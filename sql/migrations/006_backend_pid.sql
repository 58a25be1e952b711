-- The backend that runs the firing's statement. While it executes, the daemon is not declared dead.
ALTER TABLE scheduler.running ADD COLUMN backend_pid integer;

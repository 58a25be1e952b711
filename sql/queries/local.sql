-- Setting up the private server of --local. They run in single-user mode, one statement to a line.

-- name: local_create
CREATE ROLE scheduler LOGIN;
CREATE DATABASE scheduler OWNER scheduler;

-- name: local_password
ALTER ROLE scheduler PASSWORD %(password)s;

-- Groups, for the command line. A member's view has only its tenant's.

-- name: all_groups
SELECT name, tenant, max_running, jobs, running FROM scheduler.groups ORDER BY name;

-- name: put_groups
SELECT count(scheduler.put_group(name, max_running))
FROM json_to_recordset(%(groups)s) AS g (name text, max_running integer);

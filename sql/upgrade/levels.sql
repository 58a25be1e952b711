-- Who has which level, going by what the levels opened until now.

CREATE UNLOGGED TABLE scheduler.upgrade_old_level AS
SELECT level, opens FROM scheduler.access_level;

-- PostgreSQL keeps privileges right through renames, drops and restores, so they decide. A role has
-- a level if it holds all that the level opens, or was granted the level and still holds a part.
CREATE UNLOGGED TABLE scheduler.upgrade_holder AS
SELECT r.oid AS role_id, r.rolname AS role_name, l.level
FROM scheduler.access_level l
     JOIN scheduler.upgrade_old_grant g ON g.name = ANY (l.opens)
     JOIN pg_roles r ON r.oid = g.grantee
WHERE g.privilege_type IN ('SELECT', 'EXECUTE') AND g.column_name IS NULL
  AND r.rolname <> current_user
GROUP BY r.oid, r.rolname, l.level
HAVING array_agg(g.name COLLATE "default") @> l.opens
    OR (r.oid, r.rolname, l.level) IN (SELECT role_id, role_name, level FROM scheduler.access_grant);

DELETE FROM scheduler.access_grant;
INSERT INTO scheduler.access_grant (role_id, role_name, level)
SELECT role_id, role_name, level FROM scheduler.upgrade_holder;
DROP TABLE scheduler.upgrade_holder;

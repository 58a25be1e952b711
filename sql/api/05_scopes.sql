-- How far a role's grants reach: to everything, or only to some tenants or queues.

-- These do nothing. Each is granted with a level, so the right to call it marks a role through
-- inheritance, renames and restores. A member whose rows in "scoped_grant" are lost reaches nothing.
CREATE OR REPLACE FUNCTION scheduler.reads_all() RETURNS boolean LANGUAGE sql RETURN true;
CREATE OR REPLACE FUNCTION scheduler.manages_all() RETURNS boolean LANGUAGE sql RETURN true;
CREATE OR REPLACE FUNCTION scheduler.is_member() RETURNS boolean LANGUAGE sql RETURN true;
CREATE OR REPLACE FUNCTION scheduler_mq.uses_all() RETURNS boolean LANGUAGE sql RETURN true;
CREATE OR REPLACE FUNCTION scheduler_mq.is_member() RETURNS boolean LANGUAGE sql RETURN true;

-- Each role that has a mark in its own name.
CREATE OR REPLACE VIEW scheduler.marked_roles AS
SELECT g.grantee AS role_id, mark.level
FROM (VALUES ('read', 'scheduler.reads_all()'::regprocedure),
             ('manage', 'scheduler.manages_all()'),
             ('queue', 'scheduler_mq.uses_all()'),
             ('member', 'scheduler.is_member()')) AS mark (level, routine),
     LATERAL (SELECT proacl, proowner FROM pg_proc WHERE oid = mark.routine LIMIT 1) p,
     aclexplode(p.proacl) g
WHERE g.grantee <> p.proowner;

-- A restore keeps a role's name, and a rename its id. So a row speaks for the member of that name;
-- if there is none, for the member with that id, unless that one has rows under its own name.
CREATE OR REPLACE VIEW scheduler.scoped_grants AS
SELECT r.oid AS role_id, r.rolname AS role_name, g.level, g.tenant_id, g.queue, g.id
FROM pg_roles r,
     LATERAL (SELECT * FROM scheduler.scoped_grant WHERE role_name = r.rolname
              UNION ALL
              SELECT * FROM scheduler.scoped_grant WHERE role_id = r.oid AND role_name <> r.rolname
              OFFSET 0) g,
     LATERAL (SELECT CASE WHEN g.queue IS NULL THEN 'scheduler.is_member()'::regprocedure
                          ELSE 'scheduler_mq.is_member()' END) AS mark (routine)
WHERE has_function_privilege(r.oid, mark.routine, 'EXECUTE')
  AND (g.role_name = r.rolname
       OR (SELECT has_function_privilege(named.oid, mark.routine, 'EXECUTE')
           FROM pg_roles named WHERE named.rolname = g.role_name) IS NOT TRUE
          AND (SELECT true FROM scheduler.scoped_grant own
               WHERE own.role_name = r.rolname LIMIT 1) IS NULL);

-- The same with inheritance. It starts from the role, so that other roles cost nothing.
CREATE OR REPLACE VIEW scheduler.inherited_grants AS
SELECT r.rolname AS role_name, g.level, g.tenant_id, g.queue
FROM pg_roles r, unnest(ARRAY(
         WITH RECURSIVE parent (id) AS (
             SELECT r.oid
             UNION
             SELECT m.roleid FROM parent JOIN pg_auth_members m ON m.member = parent.id)
         SELECT id FROM parent WHERE pg_has_role(r.oid, id, 'USAGE'))) AS parent (id),
     LATERAL (SELECT * FROM scheduler.scoped_grants WHERE role_id = parent.id OFFSET 0) g;

-- One row: what the role that is reading may see. It calls no function of ours, which the reader
-- would need a privilege for.
CREATE OR REPLACE VIEW scheduler.reader AS
SELECT CASE
           WHEN has_function_privilege('scheduler.reads_all()'::regprocedure, 'EXECUTE') THEN true
           WHEN has_function_privilege('scheduler.is_member()'::regprocedure, 'EXECUTE') THEN false
           WHEN NOT EXISTS (SELECT FROM scheduler.marked_roles WHERE level = 'member') THEN true
           -- It was granted one of our views by hand.
           WHEN EXISTS (SELECT FROM scheduler.access_level l, unnest(l.opens) AS name
                        WHERE l.level = 'read' AND has_any_column_privilege(
                            (SELECT c.oid FROM pg_class c
                             WHERE c.relnamespace = 'scheduler'::regnamespace
                               AND c.relname = split_part(name, '.', 2)::name), 'SELECT')) THEN true
           -- It reads through someone's own view, which may be a member's. The cast raises this.
           ELSE format('role %s needs a grant of its own, since there are tenants: '
                       'see `scheduler grant`', current_user)::boolean
       END AS sees_all,
       ARRAY(SELECT tenant_id FROM scheduler.inherited_grants
             WHERE role_name = current_user AND tenant_id IS NOT NULL) AS tenant_ids;

-- Whether, at this level, it reaches only what "scoped_grant" gives it. A role with no mark was
-- granted the function by hand.
CREATE OR REPLACE FUNCTION scheduler.is_confined(caller text, level text) RETURNS boolean
LANGUAGE sql STABLE
RETURN (has_function_privilege(caller::name, CASE level
            WHEN 'queue' THEN 'scheduler_mq.is_member()'::regprocedure
            ELSE 'scheduler.is_member()' END, 'EXECUTE')
        AND NOT has_function_privilege(caller::name, CASE level
            WHEN 'read' THEN 'scheduler.reads_all()'::regprocedure
            WHEN 'manage' THEN 'scheduler.manages_all()'
            ELSE 'scheduler_mq.uses_all()' END, 'EXECUTE')) IS NOT FALSE;

-- Those that it may read, or manage, as a member.
CREATE OR REPLACE FUNCTION scheduler.tenants_of(caller text, level text) RETURNS uuid[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT g.tenant_id FROM scheduler.inherited_grants g
                 WHERE g.role_name = caller::name AND g.level IN ('manage', tenants_of.level));
END $$;

-- The tenants whose records it may read. Null if it may read all.
CREATE OR REPLACE FUNCTION scheduler.confined_to(caller text) RETURNS uuid[] LANGUAGE sql STABLE
RETURN CASE WHEN scheduler.is_confined(caller, 'read') THEN scheduler.tenants_of(caller, 'read') END;

-- Whether it may read, or manage, what has this tenant or none.
CREATE OR REPLACE FUNCTION scheduler.reaches(caller text, level text, tenant_id uuid) RETURNS boolean
LANGUAGE sql STABLE
RETURN NOT scheduler.is_confined(caller, level)
       OR (tenant_id = ANY (scheduler.tenants_of(caller, level))) IS TRUE;

-- False if it may not even read what has this tenant. If it may only read, it is told so.
CREATE OR REPLACE FUNCTION scheduler.may_manage(caller text, tenant_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF scheduler.reaches(caller, 'manage', tenant_id) THEN
        RETURN true;
    ELSIF scheduler.reaches(caller, 'read', tenant_id) THEN
        RAISE insufficient_privilege USING MESSAGE = format('role %s may only read that job', caller);
    END IF;
    RETURN false;
END $$;

-- What the caller means by a name: with no slash, a member of just one tenant means that tenant's.
CREATE OR REPLACE FUNCTION scheduler.meant_name(name text, caller text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tenant_ids uuid[];
BEGIN
    IF strpos(name, '/') = 0 AND name <> '' AND scheduler.is_confined(caller, 'read') THEN
        tenant_ids := scheduler.tenants_of(caller, 'read');
        IF cardinality(tenant_ids) = 1 THEN
            RETURN (SELECT t.name FROM scheduler.tenant t WHERE t.id = tenant_ids[1]) || '/' || name;
        END IF;
    END IF;
    RETURN name;
END $$;

CREATE OR REPLACE FUNCTION scheduler.full_name(name text, caller scheduler.caller DEFAULT current_user)
RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN scheduler.meant_name(name, caller);
END $$;

-- Who is named as having made a change. Only the owner's sessions may speak for someone else.
CREATE OR REPLACE FUNCTION scheduler.actor() RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN current_setting('scheduler.acting_for', true) <> ''
                 AND pg_has_role(session_user, current_user, 'MEMBER')
            THEN current_setting('scheduler.acting_for') ELSE session_user END;

-- The tenants to which the caller's managing is confined. None if it manages every job, or no job.
CREATE OR REPLACE FUNCTION scheduler.managed_tenants(caller scheduler.caller DEFAULT current_user)
RETURNS SETOF text LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT name FROM scheduler.tenant
    WHERE scheduler.is_confined(caller, 'manage')
      AND id = ANY ((SELECT scheduler.tenants_of(caller, 'manage'))::uuid[])
$$;

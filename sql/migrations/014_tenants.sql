-- Tenants, the limits on what runs at once, and grants that reach only one tenant or one queue.

-- What belongs to a tenant holds its id, so that a later one of the same name owns none of it.
CREATE TABLE scheduler.tenant (
    id         uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    name       text COLLATE "C" NOT NULL UNIQUE,
    allow      jsonb NOT NULL,
    max_jobs   integer NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);

-- No index on these, which every firing would pay for: a tenant's rows are a range of names.
ALTER TABLE scheduler.job ADD COLUMN tenant_id uuid;
ALTER TABLE scheduler.job_version ADD COLUMN tenant_id uuid;
ALTER TABLE scheduler.running ADD COLUMN tenant_id uuid;
ALTER TABLE scheduler.finished ADD COLUMN tenant_id uuid;

-- Never less than the number of a tenant's jobs: see count_new_job(). Step 0 is there to be locked.
CREATE TABLE scheduler.tenant_size (
    tenant_id uuid NOT NULL,
    step      bigint NOT NULL,
    jobs      integer NOT NULL,
    PRIMARY KEY (tenant_id, step)
);

-- What a tenant was allowed until it was changed or removed: cron.job_run_details names that role.
CREATE TABLE scheduler.former_allow (
    tenant_id uuid NOT NULL,
    ended_at  timestamptz NOT NULL DEFAULT clock_timestamp(),
    allow     jsonb NOT NULL,
    PRIMARY KEY (tenant_id, ended_at)
);

CREATE TABLE scheduler.tenant_key (
    tenant_id uuid PRIMARY KEY,
    key       text NOT NULL
);

-- A limit on firings that run at once, named as the line in which the others wait for a place.
CREATE TABLE scheduler.capacity (
    line        text COLLATE "C" PRIMARY KEY,
    max_running integer NOT NULL,
    tenant_id   uuid
);
CREATE INDEX capacity_tenant ON scheduler.capacity (tenant_id);

-- The lines of the limits that it counts towards. Null for none.
ALTER TABLE scheduler.running ADD COLUMN places text[] COLLATE "C";
CREATE INDEX running_placed ON scheduler.running (places) WHERE places IS NOT NULL;

-- For the jobs that a thaw found locked.
ALTER TABLE scheduler.installation ADD COLUMN thawed_at timestamptz;

-- A grant on one tenant or one queue. The view "scoped_grants" says whom a row speaks for.
CREATE TABLE scheduler.scoped_grant (
    id        uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    role_id   oid NOT NULL,
    role_name name NOT NULL,
    level     text COLLATE "C" NOT NULL,
    tenant_id uuid,
    queue     text COLLATE "C"
);
CREATE INDEX scoped_grant_role_id ON scheduler.scoped_grant (role_id);
CREATE INDEX scoped_grant_role_name ON scheduler.scoped_grant (role_name);

-- Tells a SECURITY DEFINER function who called it. An argument is checked before the function
-- becomes its owner, so nobody can pass another's name; nor, without USAGE, keep a value for later.
-- session_user would not do: a role's code also runs in others' sessions, autovacuum's included.
CREATE DOMAIN scheduler.caller AS text COLLATE "C" CHECK (VALUE = current_user::text);
REVOKE USAGE ON DOMAIN scheduler.caller FROM PUBLIC;

-- Firing by hand, cancelling and freezing. 20_definitions.sql says why some forbid sequential scans.

-- Withdraws a job's manual firings that no daemon has claimed, and returns how many. fire() handed
-- out their ids, so each still gets its record.
CREATE OR REPLACE FUNCTION scheduler.withdraw_requests(j scheduler.job, reason text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    withdrawn integer := 0;
BEGIN
    IF EXISTS (SELECT FROM scheduler.request WHERE job_name = j.name) THEN
        IF scheduler.copy_id() IS NOT NULL THEN
            PERFORM scheduler.withdraw_copied_requests();  -- these may have started, in the original
        END IF;
        WITH gone AS (
            DELETE FROM scheduler.request WHERE job_name = j.name
            RETURNING id, requested_at, scheduled_for
        )
        INSERT INTO scheduler.finished (id, scheduled_for, due_at, ended_at, job_version, manual,
                                        job_name, tenant_id, action, status, error)
        SELECT scheduler.announce(id), coalesce(scheduled_for, requested_at), requested_at,
               clock_timestamp(), j.version, true, j.name, j.tenant_id, j.action, 'failed',
               reason || ' before it started'
        FROM gone;
        GET DIAGNOSTICS withdrawn = ROW_COUNT;
    END IF;
    RETURN withdrawn;
END $$;

-- Requests are claimed oldest first, so one tenant's flood would hold up everyone. Each job may always
-- have one waiting, which max_jobs bounds. No lock: transactions that overlap may each reach the limit.
CREATE OR REPLACE FUNCTION scheduler.limit_requests(tenant_name text, of_job text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT integer := 1000;
BEGIN
    IF EXISTS (SELECT FROM scheduler.request WHERE job_name = of_job) AND EXISTS (
        SELECT FROM scheduler.request
        WHERE job_name >= tenant_name || '/' AND job_name < tenant_name || '0' OFFSET most - 1
    ) THEN
        RAISE object_not_in_prerequisite_state USING COLUMN = 'requests',
            MESSAGE = format('tenant %L has %s or more manual firings waiting, and job %L is among them',
                             tenant_name, most, of_job),
            HINT = 'wait until they have started, or cancel some';
    END IF;
END $$;

-- Returns the id that the firing's record will have. With scheduled_for it stands for that past instant.
CREATE OR REPLACE FUNCTION scheduler.fire(
    name text, scheduled_for timestamptz DEFAULT NULL, caller scheduler.caller DEFAULT current_user
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    j CONSTANT scheduler.job := scheduler.existing_job(name, caller, to_change => false);
    firing bigint;
BEGIN
    IF scheduled_for NOT BETWEEN 'epoch' AND clock_timestamp() THEN
        RAISE invalid_parameter_value USING COLUMN = 'scheduled_for',
            MESSAGE = 'scheduled_for: must be an instant that has passed, from 1970 on';
    ELSIF scheduled_for IS NOT NULL AND scheduler.is_alert(j.schedule) THEN
        RAISE invalid_parameter_value USING COLUMN = 'scheduled_for',
            MESSAGE = format('scheduled_for: job %L is an alert, which has no past occurrences', j.name),
            HINT = 'fire it with no instant to send a test';
    END IF;
    -- Holds off remove_job(), which must see this request, and does not hold off a claim.
    PERFORM FROM scheduler.job
    WHERE job.name = j.name AND tenant_id IS NOT DISTINCT FROM j.tenant_id FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN scheduler.fire(name, scheduled_for, caller);  -- it was removed meanwhile, and perhaps made again
    END IF;
    IF j.tenant_id IS NOT NULL THEN
        PERFORM scheduler.limit_requests(split_part(j.name, '/', 1), j.name);
    END IF;
    IF scheduler.copy_id() IS NOT NULL THEN
        PERFORM scheduler.skip_copied_ids();
    END IF;
    INSERT INTO scheduler.request (job_name, action, scheduled_for, line)
    VALUES (j.name, j.action, fire.scheduled_for,
            scheduler.home_line(j.concurrency_group IS NOT NULL, pace => ''))
    RETURNING id INTO firing;
    NOTIFY scheduler;
    RETURN firing;
END $$;

-- Returns how many firings it asked to stop. Those of a removed job can still be cancelled.
CREATE OR REPLACE FUNCTION scheduler.cancel(name text, caller scheduler.caller DEFAULT current_user)
RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    j CONSTANT scheduler.job := scheduler.find_job(name, caller, to_change => false);
    meant CONSTANT text := scheduler.meant_name(name, caller);
    withdrawn integer := 0;
    asked integer;
BEGIN
    IF j.name IS NOT NULL THEN
        withdrawn := scheduler.withdraw_requests(j, 'cancelled by operator ' || scheduler.actor());
    END IF;
    WITH at_work AS (
        SELECT id, job_name FROM scheduler.running
        WHERE job_name = meant AND scheduler.reaches(caller, 'manage', tenant_id)
          AND NOT scheduler.is_within_lead(started_at, clock_timestamp())  -- not due yet
    ), noted AS (
        -- Every cycle of every daemon reads this table, so asking again must add nothing.
        INSERT INTO scheduler.cancellation (firing_id, job_name, cancelled_by)
        SELECT id, job_name, scheduler.actor() FROM at_work
        WHERE id NOT IN (SELECT firing_id FROM scheduler.cancellation)
    )
    SELECT count(*) INTO asked FROM at_work;
    IF j.name IS NULL AND asked = 0 THEN
        PERFORM scheduler.existing_job(name, caller, to_change => false);  -- to raise its error
    END IF;
    NOTIFY scheduler;
    RETURN withdrawn + asked;
END $$;

CREATE OR REPLACE FUNCTION scheduler.freeze() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Waits for the claims under way (see may_claim), so none commits after the freeze does.
    LOCK scheduler.installation IN EXCLUSIVE MODE;
    PERFORM scheduler.outwait_all();
    UPDATE scheduler.installation SET frozen_at = clock_timestamp(), frozen_by = session_user
    WHERE frozen_at IS NULL;
    NOTIFY scheduler;
END $$;

-- Ends a freeze, and adopts a copy.
CREATE OR REPLACE FUNCTION scheduler.thaw() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_copy CONSTANT boolean := scheduler.copy_id() IS NOT NULL;
    moment timestamptz;
BEGIN
    IF is_copy THEN
        LOCK scheduler.installation IN EXCLUSIVE MODE;  -- see check_for_copy()
        -- Waits for those that others hold: once it is adopted, nothing would withdraw them.
        PERFORM FROM scheduler.request FOR UPDATE;
        PERFORM scheduler.skip_copied_ids();
        PERFORM scheduler.withdraw_copied_requests();
        PERFORM scheduler.adopt();
    END IF;
    moment := clock_timestamp();
    UPDATE scheduler.installation SET frozen_at = NULL, frozen_by = NULL, thawed_at = moment
    WHERE frozen_at IS NOT NULL OR is_copy;
    IF FOUND THEN
        -- One open transaction must not keep all frozen. The claim skips what its jobs have missed.
        UPDATE scheduler.job SET planned_from = moment, pending = true, next_at = NULL, line = ''
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM scheduler.job WHERE next_at <= moment OR pending
                                FOR NO KEY UPDATE SKIP LOCKED));
        NOTIFY scheduler;
    END IF;
END $$;

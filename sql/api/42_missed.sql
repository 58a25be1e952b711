-- One step of a backfill: an occurrence that has passed fires once, whoever else is after it.

-- The job's first request or record for the occurrence with an id above after_id. An occurrence
-- that the daemon has skipped is still to be fired.
CREATE OR REPLACE FUNCTION scheduler.firing_since(j scheduler.job, occurrence timestamptz, after_id bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(
        (SELECT r.id FROM scheduler.request r
         WHERE r.job_name = j.name AND r.scheduled_for = occurrence ORDER BY r.job_name, r.id LIMIT 1),
        (SELECT f.id FROM scheduler.all_firings f
         WHERE f.job_name BETWEEN j.name AND j.name AND (f.job_name, f.id) > (j.name, after_id)
           AND f.scheduled_for = occurrence AND (f.manual OR f.status <> 'skipped')
           AND f.tenant_id IS NOT DISTINCT FROM j.tenant_id
         ORDER BY f.job_name, f.id LIMIT 1));
END $$;

-- As fire(), for a caller that has judged the job's records up to the id after_id. If the occurrence
-- has got a firing since, it returns that one's id instead, so calling it again does no harm.
-- Null means "not yet": another firing of the job is under way, and this one might wait past its grace.
CREATE OR REPLACE FUNCTION scheduler.fire_missed(
    name text, scheduled_for timestamptz, after_id bigint, caller scheduler.caller DEFAULT current_user
) RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    -- Locked against claims and other backfills.
    j CONSTANT scheduler.job := scheduler.existing_job(name, caller, to_change => true);
    firing bigint;
BEGIN
    IF scheduled_for IS NULL OR after_id IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'scheduled_for and after_id must not be null';
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE object_not_in_prerequisite_state
        USING MESSAGE = 'fire_missed() must see the latest firings', HINT = 'call it at READ COMMITTED';
    END IF;
    firing := scheduler.firing_since(j, scheduled_for, after_id);
    IF firing IS NOT NULL THEN
        RETURN firing;
    END IF;
    IF NOT j.overlap AND (
        EXISTS (SELECT FROM scheduler.running r WHERE r.job_name = j.name)
        OR EXISTS (SELECT FROM scheduler.request r WHERE r.job_name = j.name)
        OR j.next_at <= clock_timestamp() AND (SELECT frozen_at IS NULL FROM scheduler.overview)
    ) THEN
        RETURN NULL;
    END IF;
    firing := scheduler.fire(j.name, scheduled_for, caller);
    -- The daemon has yet to come to this occurrence, and must now pass it over.
    IF j.pending AND j.planned_from - interval '1 second' < scheduled_for
       OR j.next_at <= scheduled_for + scheduler.start_offset(j.name, j.spread) THEN
        INSERT INTO scheduler.fired_early (scheduled_for, job_name)
        VALUES (fire_missed.scheduled_for, j.name) ON CONFLICT DO NOTHING;
    END IF;
    RETURN firing;
END $$;

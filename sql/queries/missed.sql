-- Occurrences that did not fire: for backfill and thaw. Instants travel as seconds since the epoch.

-- name: past_of_job
-- In one snapshot, and one pass over the job's records.
WITH records AS (
    SELECT max(id) AS newest_id,
           min(CASE WHEN manual THEN due_at ELSE scheduled_for END) AS oldest,
           array_agg(date_part('epoch', scheduled_for)) FILTER (
               WHERE scheduled_for = ANY (%(occurrences)s::timestamptz[])
                 AND status IN ('succeeded', 'unknown', 'running')) AS fired
    FROM scheduler.firings WHERE job_name = %(name)s
)
SELECT coalesce(fired, '{}') AS fired,
       -- A request's record will have the request's id.
       least(coalesce(newest_id, 0),
             (SELECT min(id) - 1 FROM scheduler.fire_requests WHERE job_name = %(name)s)) AS newest_id,
       -- A retention that was made longer brings nothing back. A job's latest record is never pruned.
       date_part('epoch', greatest(now() - retention, CASE
           WHEN oldest IS NOT NULL AND pruned_until >= (
               SELECT min(changed_at) FROM scheduler.job_versions WHERE name = %(name)s)
           THEN least(oldest, pruned_until + interval '1 millisecond') END)) AS whole_from
FROM records, scheduler.overview;

-- name: fire_missed
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT scheduler.fire_missed(%(name)s, to_timestamp(%(occurrence)s), %(after_id)s) AS id;

-- name: held_jobs
-- Those that a freeze may have held back, with some that come due before the thaw that follows this.
SELECT s.name, s.schedule, s.timezone, s.next_at IS NULL AS pending,
       date_part('epoch', coalesce(s.next_at, s.waiting_from)) AS since,
       date_part('epoch', scheduler.start_offset(s.name, j.spread)) AS start_offset
FROM scheduler.job_status s JOIN scheduler.jobs j USING (name)
WHERE coalesce(s.next_at, s.waiting_from) BETWEEN 'epoch' AND now() + interval '1 minute';

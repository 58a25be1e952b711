-- Stored schedules keep their meaning under a grammar that refuses two unclear forms and reads more.
-- Each job that this changes gets a new version.

-- A capital M in an interval meant minutes. With seconds first, a week of days beside one weekday
-- meant either. The occurrences are the same, so each job's plan stays.
WITH stored AS (
    SELECT name, btrim(regexp_replace(schedule, E'[\t-\r ]+', ' ', 'g')) AS schedule FROM scheduler.job
), week (span, listed) AS (
    VALUES ('1-7', '1,2,3,4,5,6,7'), ('8-14', '8,9,10,11,12,13,14'),
           ('15-21', '15,16,17,18,19,20,21'), ('22-28', '22,23,24,25,26,27,28')
), respelled AS (
    SELECT name, lower(schedule) AS schedule FROM stored
    WHERE schedule ~* '^@every ' AND schedule ~ '^[^ ]+ [0-9.]+ ?M(?![A-Za-z]| ?[0-9.]+ ?[Ss])'
    UNION ALL
    SELECT name, array_to_string(fields[1:3] || week.listed || fields[5:6], ' ')
    FROM stored, string_to_array(schedule, ' ') AS fields, week
    WHERE cardinality(fields) = 6 AND fields[4] = week.span AND fields[6] ~* '^[a-z0-9]+(?<!l)$'
), changed AS (
    UPDATE scheduler.job j SET schedule = r.schedule, version = j.version + 1
    FROM respelled r WHERE j.name = r.name RETURNING j.*
)
INSERT INTO scheduler.job_version (name, schedule, timezone, action, payload, active, timeout,
                                    overlap, grace, description, version, removed)
SELECT name, schedule, timezone, action, payload, active, timeout,
       overlap, grace, description, version, false
FROM changed;

-- These forms could be stored but never fired, and now have a meaning. They are no longer invalid,
-- and nobody expects them to start: so they are paused.
WITH stored AS (
    SELECT name, lower(btrim(regexp_replace(schedule, E'[\t-\r ]+', ' ', 'g'))) AS schedule,
           -- SQL_ASCII converts nothing: it holds the bytes that its clients sent.
           encode(convert_to(schedule, CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII'
                                                                  ELSE 'UTF8' END), 'hex') AS bytes
    FROM scheduler.job WHERE active
), readable AS (
    SELECT name FROM stored
    -- Pasted spaces and dashes, in UTF-8.
    WHERE bytes ~ '^(..)*(c2a0|e280(82|83|87|89|af|9[0-4])|e28892|e38080)'
       -- An interval without @every. Only "30 seconds" was one.
       OR schedule ~ '^(every )?([0-9.]+ ?[wdhms][a-z]* ?)+$' AND schedule !~ '^[0-9]+ seconds?$'
       -- 16W, LW or L-4 as the day of month, the third field from the end.
       OR schedule ~ '[ ,]([0-9]+w|lw|l-[0-9]+w?)(,[^ ]*)? [^ ]+ [^ ]+$' AND schedule NOT LIKE '@%'
), changed AS (
    UPDATE scheduler.job j
    SET active = false, pending = false, next_at = NULL, invalid = NULL, version = j.version + 1
    FROM readable r WHERE j.name = r.name RETURNING j.*
)
INSERT INTO scheduler.job_version (name, schedule, timezone, action, payload, active, timeout,
                                    overlap, grace, description, version, removed)
SELECT name, schedule, timezone, action, payload, active, timeout,
       overlap, grace, description, version, false
FROM changed;

-- For zone_spelling().
CREATE INDEX time_zone_lower ON scheduler.time_zone (lower(name));

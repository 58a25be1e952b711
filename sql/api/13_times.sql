-- Zones, instants and durations, as jobs/zones.py, jobs/instants.py and jobs/durations.py read them.

-- As it is stored: Europe/Berlin for europe/berlin. Null if there is no such zone.
CREATE OR REPLACE FUNCTION scheduler.zone_spelling(timezone text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    lowered CONSTANT text COLLATE "C" := lower(timezone COLLATE "C");
BEGIN
    IF lowered = 'utc' THEN
        RETURN 'UTC';
    END IF;
    RETURN coalesce(
        (SELECT z.name FROM scheduler.time_zone z WHERE lower(z.name) = lowered LIMIT 1),
        (SELECT z.name FROM pg_timezone_names z WHERE lower(z.name COLLATE "C") = lowered LIMIT 1));
END $$;

CREATE OR REPLACE FUNCTION scheduler.letter_pairs(word text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    padded CONSTANT text := ' ' || replace(lower(word COLLATE "C"), '_', ' ') || ' ';
    pairs text[] := '{}';
BEGIN
    FOR at IN 1..length(padded) - 1 LOOP
        pairs := array_remove(pairs, substr(padded, at, 2)) || substr(padded, at, 2);
    END LOOP;
    RETURN pairs;
END $$;

-- From 0 to 1, by the pairs of letters that they share.
CREATE OR REPLACE FUNCTION scheduler.likeness(one text, other text) RETURNS float8
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    ones CONSTANT text[] := scheduler.letter_pairs(one);
    others CONSTANT text[] := scheduler.letter_pairs(other);
BEGIN
    RETURN (SELECT 2 * count(*)::float8 FROM unnest(ones) AS pair WHERE pair = ANY (others))
           / (cardinality(ones) + cardinality(others));
END $$;

-- By its city first. Null if none is close, and for an offset. It has to read every name, and a
-- caller that forbids sequential scans would set off the JIT.
CREATE OR REPLACE FUNCTION scheduler.closest_zone(word text) RETURNS text
LANGUAGE plpgsql STABLE SET enable_seqscan = on AS $$
DECLARE
    least_likeness CONSTANT float8 := 0.55;
BEGIN
    RETURN (
        SELECT z.name
        FROM (SELECT name FROM scheduler.time_zone
              -- Those in lower case, such as posix/ and localtime, are the machine's own.
              WHERE name ~ '^[A-Z]' AND word !~ '[0-9]') z,
             scheduler.likeness(split_part(word, '/', -1), split_part(z.name, '/', -1)) AS of_city
        WHERE of_city >= least_likeness
        ORDER BY of_city DESC, scheduler.likeness(word, z.name) DESC, z.name LIMIT 1);
END $$;

-- One row if there is no such zone, and otherwise none.
CREATE OR REPLACE FUNCTION scheduler.zone_fault(timezone text)
RETURNS TABLE (problem text, remedy text) LANGUAGE plpgsql STABLE ROWS 1 AS $$
DECLARE
    plain text;
BEGIN
    IF scheduler.zone_spelling(timezone) IS NULL THEN
        plain := left(regexp_replace(coalesce(timezone, '') COLLATE "C", '[^ -~]+', '?', 'g'), 60);
        problem := 'unknown zone ' || scheduler.quoted(plain);
        remedy := coalesce('did you mean ' || scheduler.quoted(scheduler.closest_zone(plain)) || '?',
                           'use an IANA name such as Europe/Berlin');
        RETURN NEXT;
    END IF;
END $$;

-- The next two work in the session's zone, which their SET clause restores: AT TIME ZONE takes CET
-- and its like for abbreviations, which have no summer time. They read an unknown zone as UTC.

-- Whether the zone's clock shows any of these times on that day.
CREATE OR REPLACE FUNCTION scheduler.clock_shows(day date, hours integer[], minutes integer[], zone text)
RETURNS boolean LANGUAGE plpgsql STABLE SET timezone = 'UTC' AS $$
DECLARE
    hour integer;
    minute integer;
    wall timestamp;
BEGIN
    PERFORM set_config('timezone', coalesce(scheduler.zone_spelling(zone), 'UTC'), true);
    FOREACH hour IN ARRAY hours LOOP
        FOREACH minute IN ARRAY minutes LOOP
            wall := day + make_time(hour, minute, 0);
            IF wall::timestamptz::timestamp = wall THEN
                RETURN true;
            END IF;
        END LOOP;
    END LOOP;
    RETURN false;
END $$;

-- A time that the clock skips is the end of the gap, and one that it repeats is the first pass.
CREATE OR REPLACE FUNCTION scheduler.instant_of(wall timestamp, zone text) RETURNS timestamptz
LANGUAGE plpgsql STABLE SET timezone = 'UTC' AS $$
DECLARE
    as_utc CONSTANT timestamptz := wall AT TIME ZONE INTERVAL '0';
    by_old_offset timestamptz;
    instant timestamptz;
BEGIN
    PERFORM set_config('timezone', coalesce(scheduler.zone_spelling(zone), 'UTC'), true);
    by_old_offset := as_utc - make_interval(secs => extract(timezone FROM as_utc - interval '24 hours'));
    IF by_old_offset::timestamp = wall THEN
        RETURN by_old_offset;
    END IF;
    instant := wall::timestamptz;
    IF instant::timestamp <> wall THEN
        -- It lies as far after the change as the time lies in the gap. Clocks change on the minute.
        instant := date_trunc('minute', instant);
        WHILE (instant - interval '1 minute')::timestamp > wall LOOP
            instant := instant - interval '1 minute';
        END LOOP;
    END IF;
    RETURN instant;
END $$;

-- What follows @at, rounded up to a second. Null if it is no instant.
CREATE OR REPLACE FUNCTION scheduler.read_instant(written text, timezone text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    raised CONSTANT text COLLATE "C" := upper(written COLLATE "C");
    instant timestamptz;
BEGIN
    IF raised !~ ('^(?!9999)[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}([T ]([01][0-9]|2[0-3]):[0-5][0-9]'
                  '(:[0-5][0-9]([.][0-9]{1,6})?)?(Z|[-+](0[0-9]|1[0-4])(:?[0-5][0-9])?)?)?$') THEN
        RETURN NULL;
    ELSIF raised ~ ':.*[-+Z]' THEN
        instant := replace(raised, 'Z', '+00')::timestamptz;
    ELSE
        instant := scheduler.instant_of(raised::timestamp, timezone);
    END IF;
    RETURN to_timestamp(ceil(extract(epoch FROM instant)));
EXCEPTION WHEN datetime_field_overflow THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION scheduler.is_duration(written text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN lower(written COLLATE "C") ~ ('^(?:[0-9]{1,12}(?:[.][0-9]+)? *(?:ms|w(?:eeks?)?|d(?:ays?)?'
                                     '|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *)+$');

-- The seconds of what follows @every, or a refusal.
CREATE OR REPLACE FUNCTION scheduler.read_interval(written text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    units CONSTANT jsonb := '{"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}';
    century CONSTANT numeric := 36525 * 86400::numeric;
    half_a_microsecond CONSTANT numeric := 0.0000005;
    seconds numeric;
BEGIN
    IF length(written) > 100 OR NOT scheduler.is_duration(written) THEN
        PERFORM scheduler.refuse_schedule(scheduler.quoted(left(written, 40)) || ' is no duration',
                                          'write it like 90s, 1h30m or 7d');
    -- A capital M where months would stand: first, and not just before seconds.
    ELSIF written COLLATE "C" ~ '^[0-9.]+ *M(?![A-Za-z]| *[0-9.]+ *[Ss])' THEN
        PERFORM scheduler.refuse_schedule(
            'M could mean minute or month',
            format('for minutes, write %sm; for months, use @monthly or five fields',
                   rtrim(split_part(written, 'M', 1))));
    END IF;
    SELECT sum(part[1]::numeric * (units -> part[2])::numeric) INTO seconds
    FROM regexp_matches(lower(written COLLATE "C"), '([0-9.]+) *(ms|[wdhms])', 'g') AS part;
    IF abs(seconds - round(seconds)) <= half_a_microsecond THEN
        seconds := round(seconds);
    END IF;
    IF seconds > century THEN
        PERFORM scheduler.refuse_schedule('longer than 100 years');
    END IF;
    IF seconds < 1 OR seconds % 1 <> 0 THEN
        PERFORM scheduler.refuse_schedule('an interval must be whole seconds, 1 s at least');
    END IF;
    RETURN seconds;
END $$;

-- A cron schedule as a whole: its fields together, and whether it ever fires.

-- Whether a date is one of those that cron_days() gave.
CREATE OR REPLACE FUNCTION scheduler.is_cron_day(day date, fixed integer[], to_weekday integer[])
RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    number CONSTANT integer := extract(day FROM day);
    length CONSTANT integer := extract(day FROM day - number + 1 + interval '1 month - 1 day');
    weekday CONSTANT text := to_char(day::timestamp, 'dy');
    -- The days whose nearest weekday in the month this one is.
    nearest_to integer[] := ARRAY[number];
    source integer;
BEGIN
    IF fixed && ARRAY[number, number - length] THEN
        RETURN true;
    ELSIF weekday IN ('sat', 'sun') THEN
        RETURN false;
    ELSIF weekday = 'fri' THEN
        nearest_to := ARRAY[number, number + 1, CASE number + 2 WHEN length THEN length END];
    ELSIF weekday = 'mon' THEN
        nearest_to := ARRAY[number, number - 1, CASE number - 2 WHEN 1 THEN 1 END];
    END IF;
    FOREACH source IN ARRAY nearest_to LOOP
        IF source BETWEEN 1 AND length AND to_weekday && ARRAY[source, source - length] THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- Whether a date is one of those that cron_weekdays() gave.
CREATE OR REPLACE FUNCTION scheduler.is_cron_weekday(day date, weekly integer[], monthly text[])
RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    weekday CONSTANT integer := extract(dow FROM day);
    nth CONSTANT integer := ceil(extract(day FROM day) / 7);
    is_last CONSTANT boolean := extract(month FROM day + 7) <> extract(month FROM day);
BEGIN
    RETURN weekday = ANY (weekly) OR weekday || '#' || nth = ANY (monthly)
        OR is_last AND weekday || 'l' = ANY (monthly);
END $$;

-- Second, minute, hour, day, month and weekday, with * for ?.
CREATE OR REPLACE FUNCTION scheduler.six_fields(fields text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    day CONSTANT integer := 4;
    weekday CONSTANT integer := 6;
    year CONSTANT integer := 7;
BEGIN
    IF cardinality(fields) NOT IN (5, 6, 7) THEN
        PERFORM scheduler.refuse_schedule(
            cardinality(fields) || ' fields',
            'write five (minute hour day month weekday), or six with seconds first');
    ELSIF cardinality(fields) = 5 THEN
        fields := '0'::text || fields;
    END IF;
    IF fields[year] <> '*' THEN
        PERFORM scheduler.refuse_schedule('the seventh field is the year, which can only be *',
                                          'for one instant, use @at');
    ELSIF (fields[day] = '?' OR fields[year] IS NOT NULL) AND fields[weekday] ~ '(^|[,-])[0-9]' THEN
        PERFORM scheduler.refuse_schedule(
            'weekday is a number beside ? or a year, and Quartz numbers days differently', 'use a name');
    END IF;
    fields[day] := coalesce(nullif(fields[day], '?'), '*');
    fields[weekday] := coalesce(nullif(fields[weekday], '?'), '*');
    RETURN fields;
END $$;

-- With seconds first, 1-7 beside mon is how Spring says "the first Monday".
CREATE OR REPLACE FUNCTION scheduler.refuse_week_of_month(day text, weekday text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    nth CONSTANT integer := array_position('{1-7,8-14,15-21,22-28}'::text[], day);
BEGIN
    IF nth IS NOT NULL AND weekday ~ '^[a-z0-9]+(?<!l)$' THEN
        PERFORM scheduler.refuse_schedule(
            format('%s beside %s means both to Spring, and either to cron', day, weekday),
            format('for both, write * and %1$s#%2$s; for either, write %3$s and %1$s', weekday, nth,
                   array_to_string(scheduler.cron_values('day of month', day), ',')));
    END IF;
END $$;

-- Refuses fields that cannot be read. Returns whether they have any occurrence.
CREATE OR REPLACE FUNCTION scheduler.read_cron(written text[], timezone text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    years_searched CONSTANT integer := 50;  -- as by the daemon; a date's weekday recurs within 40
    fields CONSTANT text[] := scheduler.six_fields(written);
    second CONSTANT text := fields[1];
    minute CONSTANT text := fields[2];
    hour CONSTANT text := fields[3];
    day CONSTANT text := fields[4];
    month CONSTANT text := fields[5];
    weekday CONSTANT text := fields[6];
    seconds CONSTANT integer[] := scheduler.cron_values('second', second);
    minutes CONSTANT integer[] := scheduler.cron_values('minute', minute);
    hours CONSTANT integer[] := scheduler.cron_values('hour', hour);
    days CONSTANT record := scheduler.cron_days(day);
    months CONSTANT integer[] := scheduler.cron_values('month', month);
    weekdays CONSTANT record := scheduler.cron_weekdays(weekday);
    -- Debian's rule: both must match if either starts with *, and otherwise one is enough.
    either_day CONSTANT boolean := day NOT LIKE '*%' AND weekday NOT LIKE '*%';
    -- One that follows the wall clock loses what falls into a gap. No zone has a gap in every month.
    gaps_matter CONSTANT boolean :=
        (minute LIKE '*%' OR hour LIKE '*%') AND month <> '*' AND timezone <> 'UTC';
    candidate date := current_date + 2;  -- still to come, in any zone
    last_candidate CONSTANT date := candidate + make_interval(years => years_searched);
    by_day boolean;
    by_weekday boolean;
BEGIN
    IF cardinality(written) > 5 THEN
        PERFORM scheduler.refuse_week_of_month(day, weekday);
    END IF;
    -- Most need no search: sooner or later each month has any weekday, on any of its first 28 days.
    IF gaps_matter IS NOT TRUE AND (either_day OR day = '*' OR weekdays.weekly <> '{}'
                                    AND 0 < ALL (days.fixed) AND 28 >= ANY (days.fixed)) THEN
        RETURN true;
    END IF;
    WHILE candidate <= last_candidate LOOP
        IF extract(month FROM candidate)::integer <> ALL (months) THEN
            candidate := date_trunc('month', candidate::timestamp) + interval '1 month';
            CONTINUE;
        END IF;
        by_day := scheduler.is_cron_day(candidate, days.fixed, days.to_weekday);
        by_weekday := scheduler.is_cron_weekday(candidate, weekdays.weekly, weekdays.monthly);
        IF by_day AND by_weekday OR either_day AND (by_day OR by_weekday) THEN
            IF gaps_matter IS NOT TRUE OR scheduler.clock_shows(candidate, hours, minutes, timezone) THEN
                RETURN true;
            END IF;
        END IF;
        candidate := candidate + 1;
    END LOOP;
    RETURN false;
END $$;

-- pg_cron reads some schedules otherwise than we do. The import and ../cron/ both respell them here.

-- What pg_cron makes of one field, in our spelling: '' if it holds no value, and null if pg_cron
-- cannot read it.
CREATE OR REPLACE FUNCTION scheduler.pg_cron_field(label text, written text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field CONSTANT record := scheduler.cron_field(label);
    item text COLLATE "C";
    understood text;
    span text;
    step numeric;
    items text[] := '{}';
BEGIN
    FOREACH item IN ARRAY string_to_array(written, ',') LOOP
        understood := substring(item FROM '^(?:(?:[*]|[0-9a-z]+-[0-9a-z]+)(?:/[0-9]+)?|[0-9a-z]+|[$])');
        IF understood IS NULL OR understood ~ '[a-z]{4}' OR starts_with(item, understood || '/') THEN
            RETURN NULL;
        END IF;
        span := split_part(understood, '/', 1);
        step := nullif(split_part(understood, '/', 2), '');
        IF span <> '$' THEN
            PERFORM scheduler.cron_values(label, span);
        END IF;
        -- A backward range does not wrap around: it is empty.
        IF strpos(span, '-') = 0 OR scheduler.cron_value(label, split_part(span, '-', 1))
                                    <= scheduler.cron_value(label, split_part(span, '-', 2)) THEN
            items := items || CASE WHEN step > field.size THEN span || '/' || field.size ELSE understood END;
        END IF;
        EXIT WHEN understood <> item;  -- it passes over the rest of the field, such as the #2 of fri#2
    END LOOP;
    RETURN array_to_string(items, ',');
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN NULL;
END $$;

-- Fields that mean "on these days, if they are also these weekdays". Nulls if there are none.
CREATE OR REPLACE FUNCTION scheduler.days_and_weekdays(INOUT days text, INOUT weekdays text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    week CONSTANT integer := array_position('{1-7,8-14,15-21,22-28}', days);
    weekday_numbers CONSTANT integer[] := scheduler.cron_values('weekday', weekdays);
BEGIN
    IF week IS NOT NULL THEN
        days := '*';
        weekdays := (SELECT string_agg(DISTINCT n || '#' || week, ',') FROM unnest(weekday_numbers) n);
    -- Both must match once either starts with *. These two add only a value that is there already.
    ELSIF 1 = ANY ((scheduler.cron_days(days)).fixed) THEN
        days := '*/31,' || days;
    ELSIF 0 = ANY (weekday_numbers) THEN
        weekdays := '*/7,' || weekdays;
    ELSE
        days := NULL;
        weekdays := NULL;
    END IF;
END $$;

-- The schedule that means here what `written` means to pg_cron, or null if there is none. One that
-- pg_cron never runs stays as it is, and so does any form other than cron's fields.
CREATE OR REPLACE FUNCTION scheduler.from_pg_cron(
    written text, match_dom_and_dow boolean, OUT schedule text, OUT never_runs boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    words CONSTANT text[] := string_to_array(lower(scheduler.single_spaced(written) COLLATE "C"), ' ');
    minutes text;
    hours text;
    days text;
    months text;
    weekdays text;
BEGIN
    schedule := written;
    never_runs := false;
    IF cardinality(words) < 5 OR starts_with(words[1], '@') THEN
        RETURN;
    END IF;
    minutes := scheduler.pg_cron_field('minute', words[1]);
    hours := scheduler.pg_cron_field('hour', words[2]);
    days := scheduler.pg_cron_field('day of month', words[3]);
    months := scheduler.pg_cron_field('month', words[4]);
    weekdays := scheduler.pg_cron_field('weekday', words[5]);

    IF starts_with(days, '*') OR starts_with(weekdays, '*') THEN
        NULL;  -- both must match, here as there
    ELSIF match_dom_and_dow THEN
        IF days <> '' AND weekdays <> '' THEN
            SELECT * INTO days, weekdays FROM scheduler.days_and_weekdays(days, weekdays);
            IF days IS NULL THEN
                schedule := NULL;
                RETURN;
            END IF;
        END IF;
    -- Either is enough, so an empty one leaves it to the other.
    ELSIF days = '' THEN
        days := '*';
    ELSIF weekdays = '' THEN
        weekdays := '*';
    END IF;

    never_runs := ('' <> ALL (ARRAY[minutes, hours, days, months, weekdays])) IS NOT TRUE;
    IF NOT never_runs AND ARRAY[minutes, hours, days, months, weekdays] <> words THEN
        schedule := concat_ws(' ', minutes, hours, days, months, weekdays);
    END IF;
END $$;

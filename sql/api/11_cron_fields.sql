-- Reading the fields of a cron schedule, in lower case, as jobs/cron_fields.py does.

-- The size is how many different values there are: weekdays 0 and 7 are one.
CREATE OR REPLACE FUNCTION scheduler.cron_field(
    label text, OUT low integer, OUT high integer, OUT size integer, OUT unit text, OUT names text[]
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    CASE label
    WHEN 'second' THEN low := 0; high := 59; size := 60; unit := 's';
    WHEN 'minute' THEN low := 0; high := 59; size := 60; unit := 'm';
    WHEN 'hour' THEN low := 0; high := 23; size := 24; unit := 'h';
    WHEN 'day of month' THEN low := 1; high := 31; size := 31; unit := 'd';
    WHEN 'month' THEN low := 1; high := 12; size := 12;
        names := '{january,february,march,april,may,june,july,august,september,october,november,december}';
    WHEN 'weekday' THEN low := 0; high := 7; size := 7;
        names := '{sunday,monday,tuesday,wednesday,thursday,friday,saturday}';
    END CASE;
END $$;

CREATE OR REPLACE FUNCTION scheduler.is_digits(word text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN word <> '' AND ltrim(word, '0123456789') = '';

CREATE OR REPLACE FUNCTION scheduler.cron_value(label text, word text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field CONSTANT record := scheduler.cron_field(label);
BEGIN
    IF scheduler.is_digits(word) THEN
        IF word::numeric NOT BETWEEN field.low AND field.high THEN
            PERFORM scheduler.refuse_schedule(format('%s %s is out of range', label, left(word, 20)),
                                              format('use %s-%s', field.low, field.high));
        END IF;
        RETURN word::integer;
    END IF;
    FOR i IN 1..coalesce(cardinality(field.names), 0) LOOP
        IF word IN (field.names[i], left(field.names[i], 3)) THEN
            RETURN field.low + i - 1;
        END IF;
    END LOOP;
    IF word ~ '^[rh]([(]|$)|~' THEN
        PERFORM scheduler.refuse_schedule(label || ' is random, and random forms are not supported',
                                          'pick a value');
    END IF;
    PERFORM scheduler.refuse_schedule(
        format('%s %s is not understood', label, scheduler.quoted(left(word, 20))),
        'use numbers, names, *, lists, ranges, steps');
END $$;

-- The values of a list of values, ranges and steps. One may come twice.
CREATE OR REPLACE FUNCTION scheduler.cron_values(label text, list text) RETURNS integer[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field CONSTANT record := scheduler.cron_field(label);
    item text;
    span text;
    step text;
    first integer;
    last integer;
    result integer[] := '{}';
BEGIN
    -- string_to_array() makes no item of an empty text.
    FOREACH item IN ARRAY CASE list WHEN '' THEN ARRAY[''] ELSE string_to_array(list, ',') END LOOP
        span := split_part(item, '/', 1);
        step := CASE span WHEN item THEN '1' ELSE substr(item, length(span) + 2) END;
        IF NOT scheduler.is_digits(step) OR ltrim(step, '0') = '' THEN
            PERFORM scheduler.refuse_schedule(format('%s step %s must be a number, 1 or more',
                                                     label, scheduler.quoted(left(step, 20))));
        ELSIF step::numeric > field.size THEN
            PERFORM scheduler.refuse_schedule(
                format('%s step %s is larger than the field', label, left(step, 20)),
                coalesce('use @every ' || left(step, 20) || field.unit, 'use a list'));
        END IF;
        IF span = '*' THEN
            first := field.low;
            last := field.high;
        ELSIF strpos(span, '-') > 0 THEN
            first := scheduler.cron_value(label, split_part(span, '-', 1));
            last := scheduler.cron_value(label, substr(span, strpos(span, '-') + 1));
        ELSE
            first := scheduler.cron_value(label, span);
            last := CASE span WHEN item THEN first ELSE field.high END;
        END IF;
        IF last < first THEN  -- the range wraps
            last := last + field.size;
        END IF;
        FOR value IN first..last BY step::integer LOOP
            result := result || (value - field.low) % field.size + field.low;
        END LOOP;
    END LOOP;
    RETURN result;
END $$;

-- The days that stay where they are, and those that W moves to the nearest weekday. In both, 0 is
-- the last day, and -4 the fourth before it.
CREATE OR REPLACE FUNCTION scheduler.cron_days(list text, OUT fixed integer[], OUT to_weekday integer[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    item text COLLATE "C";
    back numeric;
BEGIN
    fixed := '{}';
    to_weekday := '{}';
    FOREACH item IN ARRAY string_to_array(list, ',') LOOP
        IF item = '$' OR item ~ '^l(-[0-9]+)?w?$' THEN
            back := '0' || btrim(item, '$l-w');
            IF back > 30 THEN
                PERFORM scheduler.refuse_schedule('day of month may have only L-1 to L-30');
            ELSIF item LIKE '%w' THEN
                to_weekday := to_weekday || -back::integer;
            ELSE
                fixed := fixed || -back::integer;
            END IF;
        ELSIF item LIKE '%w' AND scheduler.is_digits(left(item, -1)) THEN
            to_weekday := to_weekday || scheduler.cron_value('day of month', left(item, -1));
        ELSE
            fixed := fixed || scheduler.cron_values('day of month', item);
        END IF;
    END LOOP;
END $$;

-- The weekdays of every week, and those of one week in the month, such as '5#2' and '5l'.
CREATE OR REPLACE FUNCTION scheduler.cron_weekdays(list text, OUT weekly integer[], OUT monthly text[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    item text COLLATE "C";
    name text;
BEGIN
    weekly := '{}';
    monthly := '{}';
    FOREACH item IN ARRAY string_to_array(list, ',') LOOP
        IF item !~ '^[a-z0-9_]+(#|l$)' THEN
            weekly := weekly || scheduler.cron_values('weekday', item);
            CONTINUE;
        ELSIF strpos(item, '#') = 0 THEN
            name := left(item, -1);
        ELSIF item ~ '^[^#]+#[1-5]$' THEN
            name := split_part(item, '#', 1);
        ELSE
            PERFORM scheduler.refuse_schedule('weekday may have only #1 to #5');
        END IF;
        monthly := monthly || (scheduler.cron_value('weekday', name) % 7 || substr(item, length(name) + 1));
    END LOOP;
END $$;

-- What SQL can tell about a schedule.

-- What SQL can tell about a schedule. The daemon's evaluator has the last word.
CREATE OR REPLACE FUNCTION scheduler.schedule_fault(schedule text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    labels CONSTANT text[] := '{second,minute,hour,day of month,month,weekday}';
    lowest CONSTANT integer[] := '{0,0,0,1,1,0}';
    highest CONSTANT integer[] := '{59,59,23,31,12,7}';
    fields text[];
    number text;
BEGIN
    IF length(schedule) > 1000 THEN
        RETURN 'longer than 1,000 characters';
    ELSIF schedule ~* '^\s*(@|[0-9]+\s+seconds?\s*$)' THEN
        RETURN NULL;
    END IF;
    fields := array_remove(regexp_split_to_array(schedule, '[\s]+'), '');
    IF cardinality(fields) = 5 THEN
        fields := '*'::text || fields;
    ELSIF cardinality(fields) <> 6 THEN
        RETURN format('%s fields; write five (minute hour day month weekday), '
                      'or six with seconds first', cardinality(fields));
    END IF;
    FOR i IN 1..6 LOOP
        CONTINUE WHEN fields[i] = '*';
        FOREACH number IN ARRAY string_to_array(translate(fields[i], '-', ','), ',') LOOP
            number := rtrim(split_part(split_part(number, '/', 1), '#', 1), 'Ll');
            IF number ~ '^[0-9]+$' THEN
                IF number::numeric NOT BETWEEN lowest[i] AND highest[i] THEN
                    RETURN format('%s %s is out of range; use %s-%s',
                                  labels[i], number, lowest[i], highest[i]);
                END IF;
            END IF;
        END LOOP;
    END LOOP;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION scheduler.refuse_past(at_schedule text, timezone text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    written CONSTANT text := substring(at_schedule FROM '^\s*\S+\s+(\d{4}-\d\d-\d\d.*?)\s*$');
    instant timestamptz;
BEGIN
    BEGIN
        instant := CASE WHEN written ~* ':.*[-+z]' THEN written::timestamptz
                        ELSE written::timestamp AT TIME ZONE timezone END;
    EXCEPTION WHEN data_exception THEN
        instant := NULL;
    END;
    IF (instant > clock_timestamp()) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'schedule: ' || CASE
            WHEN instant IS NULL THEN 'write @at like @at 2030-03-01T03:00'
            ELSE written || ' is in the past; name an instant to come' END;
    END IF;
END $$;

-- Whether a schedule can be set. The verdicts and their words are those of jobs/schedule.py.
-- Text is compared in the "C" collation, where only ASCII has case, letters and digits.

-- Ends the reading of a schedule. schedule_fault() turns it into a row.
CREATE OR REPLACE FUNCTION scheduler.refuse_schedule(problem text, remedy text DEFAULT '')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = problem, HINT = remedy;
END $$;

-- Printable ASCII, quoted as Python quotes it.
CREATE OR REPLACE FUNCTION scheduler.quoted(word text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN strpos(word, '''') > 0 AND strpos(word, '"') = 0
            THEN '"' || replace(word, E'\\', E'\\\\') || '"'
            ELSE '''' || replace(replace(word, E'\\', E'\\\\'), '''', E'\\''') || '''' END;

-- As it is stored: as typed, but with plain spaces and dashes.
CREATE OR REPLACE FUNCTION scheduler.schedule_spelling(schedule text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- This file must load in any encoding, so it names characters by their bytes in UTF-8.
    -- SQL_ASCII converts nothing: it holds the bytes that its clients sent.
    encoding CONSTANT name := CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END;
    bytes text;
BEGIN
    IF schedule COLLATE "C" !~ '[^ -~]' THEN
        RETURN schedule;
    END IF;
    bytes := regexp_replace(encode(convert_to(schedule, encoding), 'hex'), '(..)', E'\\1 ', 'g');
    bytes := regexp_replace(bytes, 'c2 a0|e2 80 (82|83|87|89|af)|e3 80 80', '20', 'g');  -- spaces
    bytes := regexp_replace(bytes, 'e2 80 9[0-4]|e2 88 92', '2d', 'g');  -- dashes
    bytes := regexp_replace(bytes, 'e2 80 9[89]', '27', 'g');  -- single quotes
    bytes := regexp_replace(bytes, 'e2 80 9[cd]', '22', 'g');  -- double quotes
    RETURN convert_from(decode(bytes, 'hex'), encoding);
END $$;

-- With single spaces between its words, and none around them.
CREATE OR REPLACE FUNCTION scheduler.single_spaced(schedule text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN array_to_string(
    array_remove(string_to_array(translate(schedule, E'\t\n\x0b\f\r', '     '), ' '), ''), ' ');

-- Of a schedule that is stored. The index job_alerts has the same condition, and so have the views,
-- whose readers may call no function.
CREATE OR REPLACE FUNCTION scheduler.is_alert(schedule text) RETURNS boolean LANGUAGE sql IMMUTABLE
AS $$ SELECT schedule ILIKE '%@trouble%' $$;

-- Refuses a single-spaced schedule that cannot be read. Returns whether it has any occurrence.
CREATE OR REPLACE FUNCTION scheduler.read_schedule(schedule text, timezone text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    macros CONSTANT text[] := '{@hourly,@daily,@midnight,@weekly,@monthly,@yearly,@annually}';
    longest_pattern CONSTANT integer := 200;
    lowered CONSTANT text COLLATE "C" := lower(schedule COLLATE "C");
    word CONSTANT text COLLATE "C" := split_part(lowered, ' ', 1);
    rest CONSTANT text COLLATE "C" := substr(schedule, length(word) + 2);
BEGIN
    IF word = '@every' OR word = 'every' AND scheduler.is_duration(rest) THEN
        PERFORM scheduler.read_interval(rest);
    ELSIF scheduler.is_duration(schedule) THEN
        PERFORM scheduler.read_interval(schedule);
    ELSIF word = '@at' THEN
        IF scheduler.read_instant(rest, 'UTC') IS NULL THEN
            PERFORM scheduler.refuse_schedule('write @at like @at 2030-03-01T03:00');
        END IF;
    ELSIF word = '@trouble' THEN
        IF rest ~ ' |^[''"]' THEN
            PERFORM scheduler.refuse_schedule('@trouble takes one pattern, with no quotes',
                                              'write ? for a space in a name');
        ELSIF length(rest) > longest_pattern THEN
            PERFORM scheduler.refuse_schedule('the pattern is longer than 200 characters');
        END IF;
    ELSIF NOT starts_with(word, '@') THEN
        RETURN scheduler.read_cron(string_to_array(lowered, ' '), timezone);
    ELSIF lowered <> ALL (macros) THEN
        PERFORM scheduler.refuse_schedule(
            CASE word WHEN '@reboot' THEN '@reboot is not a time'
                      ELSE scheduler.quoted(left(lowered, 40)) || ' is no macro' END,
            format('use %s, @every, @at or @trouble', array_to_string(macros, ', ')));
    END IF;
    RETURN true;
END $$;

-- True of most schedules that are in use, and of none that schedule_fault() refuses, at a small part
-- of its cost. A caller need not ask that about these.
CREATE OR REPLACE FUNCTION scheduler.is_everyday_schedule(schedule text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    longest CONSTANT integer := 100;
BEGIN
    IF length(schedule) > longest THEN
        RETURN false;
    ELSIF starts_with(schedule, '@at ') THEN
        RETURN schedule COLLATE "C" ~ (
            '^@at 2[0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])'
            '[T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9])?(Z|[-+]0[0-9](:00)?)?$');
    ELSIF starts_with(schedule, '@') THEN
        RETURN schedule COLLATE "C" ~ '^@(hourly|daily|weekly|monthly|yearly|every [1-9][0-9]{0,3}[smhd])$';
    END IF;
    RETURN schedule COLLATE "C" ~ (
        '^(([*]|[0-5]?[0-9](-[0-5]?[0-9])?)(/([1-9]|[1-5][0-9]))?(,[0-5]?[0-9])* ){1,2}'  -- second, minute
        '([*]|([01]?[0-9]|2[0-3])(-([01]?[0-9]|2[0-3]))?)(/([1-9]|1[0-9]))?(,([01]?[0-9]|2[0-3]))* '  -- hour
        '([*]|[1-9]|1[0-9]|2[0-8]) ([*]|[1-9]|1[0-2]) '  -- day, month
        '([*]|[0-7](-[0-7])?(,[0-7])*|mon-fri|sun|mon|tue|wed|thu|fri|sat)$');
END $$;

-- One row if the schedule is refused, and otherwise none. The remedy may be ''. An unknown zone is
-- zone_fault()'s to tell, and an @at that has passed is define_job()'s.
CREATE OR REPLACE FUNCTION scheduler.schedule_fault(schedule text, timezone text)
RETURNS TABLE (problem text, remedy text) LANGUAGE plpgsql STABLE ROWS 1 AS $$
DECLARE
    longest CONSTANT integer := 1000;
    -- Cut first, so that a huge text costs little. In SQL_ASCII a character may count as four.
    plain text COLLATE "C" := scheduler.schedule_spelling(left(coalesce(schedule, ''), 4 * longest));
    mistake record;
BEGIN
    IF left(plain, longest) ~ E'[^\t-\r -~]' THEN
        problem := format('character %s is not plain ASCII',
                          length(substring(plain FROM E'^[\t-\r -~]*')) + 1);
        remedy := 'type the schedule afresh';
    ELSIF length(plain) > longest THEN
        problem := 'longer than 1,000 characters';
        remedy := '';
    ELSE
        plain := scheduler.single_spaced(plain);
        BEGIN
            IF scheduler.read_schedule(plain, timezone) THEN
                RETURN;
            END IF;
            problem := 'it can never fire';
            remedy := 'check the day of month, month and weekday';
        EXCEPTION WHEN invalid_parameter_value THEN
            GET STACKED DIAGNOSTICS problem = MESSAGE_TEXT, remedy = PG_EXCEPTION_HINT;
            FOR mistake IN SELECT m.problem, m.remedy, '^(?:' || m.pattern || ')$' AS whole
                           FROM scheduler.known_mistakes() m ORDER BY m.rank
            LOOP
                CONTINUE WHEN lower(plain) !~ mistake.whole;
                problem := mistake.problem;
                remedy := regexp_replace(lower(plain), mistake.whole, mistake.remedy);
                EXIT;
            END LOOP;
        END;
    END IF;
    RETURN NEXT;
END $$;

-- The one occurrence of an @at schedule. Null for any other, and for one that is refused.
CREATE OR REPLACE FUNCTION scheduler.only_occurrence(schedule text, timezone text)
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
DECLARE
    plain text COLLATE "C";
BEGIN
    IF strpos(schedule, '@') > 0 THEN
        plain := lower(scheduler.single_spaced(scheduler.schedule_spelling(schedule)) COLLATE "C");
        IF starts_with(plain, '@at ') THEN
            RETURN scheduler.read_instant(substr(plain, length('@at ') + 1), timezone);
        END IF;
    END IF;
    RETURN NULL;
END $$;

-- Choosing jobs by their names.

-- As Python's fnmatch reads it. No pattern gives an expression that cannot be compiled.
CREATE OR REPLACE FUNCTION scheduler.glob_regex(pattern text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    needs_escape CONSTANT text := '([^0-9A-Za-z])';
    escaped CONSTANT text := E'\\\\\\1';
    piece text COLLATE "C";
    members text;
    regex text := '';
BEGIN
    FOR piece IN
        SELECT hit[1] FROM regexp_matches(pattern COLLATE "C", $re$\[(?:!.|[^!])[^]]*\]|.$re$, 'g') AS hit
    LOOP
        IF length(piece) = 1 THEN
            regex := regex || CASE piece WHEN '*' THEN '.*' WHEN '?' THEN '.'
                                         ELSE regexp_replace(piece, needs_escape, escaped) END;
            CONTINUE;
        END IF;
        SELECT string_agg(regexp_replace(left(hit[1], 1), needs_escape, escaped) || '-'
                          || regexp_replace(right(hit[1], 1), needs_escape, escaped), '')
        INTO members
        FROM regexp_matches(regexp_replace(piece, '^[[]!?|[]]$', '', 'g'), '.-.|.', 'g') AS hit
        WHERE ascii(left(hit[1], 1)) <= ascii(right(hit[1], 1));
        regex := regex || CASE WHEN starts_with(piece, '[!') THEN coalesce('[^' || members || ']', '.')
                               ELSE coalesce('[' || members || ']', '(?!)') END;
    END LOOP;
    RETURN '^' || regex || '$';
END $$;

-- Whether a name is in a Selection of jobs/selection.py. The planner copies this into its caller, and
-- drops what is null. Of a barrier view it can narrow the range, though not apply the expression.
CREATE OR REPLACE FUNCTION scheduler.is_selected(name text, first text, last text, regex text)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (first = '' OR name >= first COLLATE "C") AND (last IS NULL OR name <= last COLLATE "C")
       AND (regex IS NULL OR name ~ regex COLLATE "C");

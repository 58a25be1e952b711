-- Schedules that come from other tools or from habit, and what to tell their writers: the rows of
-- jobs/mistakes.py. They only improve the words of a refusal. The first that matches is told.

CREATE OR REPLACE FUNCTION scheduler.known_mistakes()
RETURNS TABLE (rank integer, pattern text, problem text, remedy text) LANGUAGE sql IMMUTABLE AS $$
VALUES
    (1, $r$["'`].*$r$,
     'it has quotes around it',
     'leave them out'),
    (2, $r$(?:cron_)?tz ?=.*|.* (?:utc|gmt|(?:africa|america|asia|australia|etc|europe|pacific)/\S+)$r$,
     'it names a zone',
     $r$leave that out, and set the job's timezone$r$),
    (3, $r$cron ?\(.*|\S+ \S+ (?:\? \S+ \S+|\S+ \S+ \?) (?:\*|\d{4}\S*)$r$,
     'it is in AWS''s form, which ends in a year',
     'write only the five fields before the year, with weekdays by name'),
    (4, $r$(?:@?every |rate ?\(|\*/)?(?:\d+ ?)?(?:mo|months?|y|years?)\)?$r$,
     'months and years have no fixed length',
     'use @monthly, @yearly, or five fields such as 0 0 1 */3 *'),
    (5, $r$(?:\*/|rate ?\()(\d{1,9}) ?([smhd])(?:ec|econd|in|inute|our|ay)?s?\)?$r$,
     'an interval is not written that way',
     $r$use @every \1\2$r$),
    (6, $r$(?:at ?\(?)?\d{4}-\d\d-\d\d.*$r$,
     'an instant needs @at',
     'write it like @at 2030-03-01T03:00'),
    (7, '(hourly|daily|midnight|weekly|monthly|yearly|annually)',
     'a macro needs @',
     $r$use @\1$r$),
    (8, '[a-z][a-z].*',
     'words are not understood',
     'write five fields (minute hour day month weekday), or an interval such as @every 90s'),
    (9, $r$@(?:hourly|daily|midnight|weekly|monthly|yearly|annually) .*|[\d*]\S* (?:\S+ ){4}(?:[./~$#].*|\S+ .*[a-z].*)$r$,
     'a command or other text follows it',
     $r$give the schedule alone; what to run is the job's action$r$),
    (10, $r$(?:\S+ ){2,3}\*/(?:3[2-9]|[4-9]\d|[1-9]\d\d+),\S+ \S+ [a-z\d]+$r$,
     'day of month has a step larger than the field',
     $r$for a month's first Monday, write * as the day of month and mon#1 as the weekday$r$)
$$;

-- name: timeline_survey
-- As text, since floats are exact enough here and read faster.
SELECT scheduler.timeline_survey(
    since => to_timestamp(%(since)s), until => to_timestamp(%(until)s),
    ahead_until => to_timestamp(%(ahead_until)s), first => %(first)s, last => %(last)s, regex => %(regex)s,
    most_jobs => %(most_jobs)s, most_compared => %(most_compared)s, most_bars => %(most_bars)s,
    step => %(step)s, with_errors => %(with_errors)s)::text;

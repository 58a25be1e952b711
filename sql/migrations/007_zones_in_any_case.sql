-- For zone_spelling().
CREATE INDEX time_zone_lower ON scheduler.time_zone (lower(name));

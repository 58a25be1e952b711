-- What one upgrade leaves for the next. The rows below describe version 5, which kept no such notes.

-- What ../api/ made. Anything else in our schemas is a user's, and an upgrade leaves it alone: the
-- default search_path puts there whatever a role named "scheduler" creates.
CREATE TABLE scheduler.api_object (
    kind      text COLLATE "C" NOT NULL,
    signature text COLLATE "C" NOT NULL,
    PRIMARY KEY (kind, signature)
);
INSERT INTO scheduler.api_object (kind, signature) VALUES
    ('ROUTINE', 'scheduler.cancel(text)'),
    ('ROUTINE', 'scheduler.close_orphans()'),
    ('ROUTINE', 'scheduler.existing_job(text, boolean)'),
    ('ROUTINE', 'scheduler.fire(text)'),
    ('ROUTINE', 'scheduler.freeze()'),
    ('ROUTINE', 'scheduler.grant_access(text, text)'),
    ('ROUTINE', 'scheduler.is_name(text)'),
    ('ROUTINE', 'scheduler.job_faults(text, text, text, jsonb, text, interval, interval)'),
    ('ROUTINE', 'scheduler.keep_version(scheduler.job, boolean)'),
    ('ROUTINE', 'scheduler.key_for(text)'),
    ('ROUTINE', 'scheduler.may_claim()'),
    ('ROUTINE', 'scheduler.pause(text)'),
    ('ROUTINE', 'scheduler.put_job(text, text, text, jsonb, text, boolean, interval, boolean, '
                'interval, text, integer)'),
    ('ROUTINE', 'scheduler.refuse_past(text, text)'),
    ('ROUTINE', 'scheduler.remove_job(text)'),
    ('ROUTINE', 'scheduler.resume(text)'),
    ('ROUTINE', 'scheduler.schedule(text, text, text)'),
    ('ROUTINE', 'scheduler.schedule_fault(text)'),
    ('ROUTINE', 'scheduler.set_active(text, boolean)'),
    ('ROUTINE', 'scheduler.thaw()'),
    ('ROUTINE', 'scheduler.track_trouble()'),
    ('ROUTINE', 'scheduler.unschedule(text)'),
    ('ROUTINE', 'scheduler.withdraw_requests(scheduler.job, text)'),
    ('ROUTINE', 'scheduler_mq.ack(text, bigint)'),
    ('ROUTINE', 'scheduler_mq.create_queue(text)'),
    ('ROUTINE', 'scheduler_mq.no_such_queue(text)'),
    ('ROUTINE', 'scheduler_mq.read(text, interval, integer)'),
    ('ROUTINE', 'scheduler_mq.scrape_metrics()'),
    ('ROUTINE', 'scheduler_mq.send(text, text, text)'),
    ('ROUTINE', 'scheduler_mq.send_many(text[], text[], text[])'),
    ('TRIGGER', 'close_orphans on scheduler.daemon'),
    ('TRIGGER', 'track_inserts on scheduler.finished'),
    ('TRIGGER', 'track_updates on scheduler.finished'),
    ('VIEW', 'scheduler.daemons'),
    ('VIEW', 'scheduler.fire_requests'),
    ('VIEW', 'scheduler.firings'),
    ('VIEW', 'scheduler.job_status'),
    ('VIEW', 'scheduler.jobs'),
    ('VIEW', 'scheduler.overview'),
    ('VIEW', 'scheduler.troubled_jobs'),
    ('VIEW', 'scheduler_mq.queues');

-- The views, tables and functions that each level of access opens. ../api/90_access.sql states
-- today's, and an upgrade grants and revokes the difference.
CREATE TABLE scheduler.access_level (
    level text COLLATE "C" PRIMARY KEY,
    opens text[] NOT NULL
);
INSERT INTO scheduler.access_level (level, opens) VALUES
    ('read', ARRAY['scheduler.jobs', 'scheduler.firings', 'scheduler.job_status',
                   'scheduler.troubled_jobs', 'scheduler.fire_requests', 'scheduler.daemons',
                   'scheduler.overview', 'scheduler.job_versions', 'scheduler.job_faults']),
    ('manage', ARRAY['scheduler.put_job', 'scheduler.remove_job', 'scheduler.pause',
                     'scheduler.resume', 'scheduler.schedule', 'scheduler.unschedule',
                     'scheduler.fire', 'scheduler.cancel', 'scheduler.freeze', 'scheduler.thaw']),
    ('queue', ARRAY['scheduler_mq.queues', 'scheduler_mq.queue_stats', 'scheduler_mq.create_queue',
                    'scheduler_mq.send', 'scheduler_mq.read', 'scheduler_mq.ack',
                    'scheduler_mq.scrape_metrics']);

-- Who was granted which level. A row speaks for a role only while both its id and its name match:
-- after a restore or a DROP ROLE, either may be another role's. An upgrade finds a renamed or
-- restored role again by its privileges. Not regrole, which fails a restore where a role is missing.
CREATE TABLE scheduler.access_grant (
    role_id   oid NOT NULL,
    role_name name NOT NULL,
    level     text COLLATE "C" NOT NULL,
    PRIMARY KEY (role_id, role_name, level)
);

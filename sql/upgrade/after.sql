-- When the upgrade ended: refuse_direct_write() lets the calls that waited for it finish.
UPDATE scheduler.migration SET applied_at = clock_timestamp() WHERE applied_at = now();

DROP VIEW scheduler.upgrade_object;
DROP TABLE scheduler.upgrade_old_object, scheduler.upgrade_old_grant, scheduler.upgrade_old_level,
           scheduler.upgrade_schema;

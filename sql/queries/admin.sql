-- Queues, keys and grants, for the command line.

-- name: create_queue
SELECT scheduler_mq.create_queue(%(name)s) AS new;

-- name: list_queues
SELECT queue, depth, oldest_age, created_at
FROM scheduler_mq.queues ORDER BY queue;

-- name: receiver_key
SELECT scheduler.key_for(%(name)s) AS key;

-- name: set_receiver_key
INSERT INTO scheduler.receiver_key (receiver, key) VALUES (%(name)s, %(key)s)
ON CONFLICT (receiver) DO UPDATE SET key = excluded.key;

-- name: grant_access
SELECT scheduler.grant_access(%(role)s, %(level)s, tenant => %(tenant)s, queue => %(queue)s);

-- name: revoke_access
SELECT scheduler.revoke_access(%(role)s, %(level)s, tenant => %(tenant)s, queue => %(queue)s) AS existed;

-- Queues, keys and grants, for the command line.

-- name: create_queue
SELECT scheduler_mq.create_queue(%(name)s) AS new;

-- name: list_queues
SELECT queue, depth, oldest_age, created_at
FROM scheduler_mq.queues ORDER BY queue;

-- name: has_queue
SELECT EXISTS (SELECT FROM scheduler_mq.queues WHERE queue = %(name)s) AS found;

-- name: list_messages
SELECT id, message_type, body, sent_at, deliveries, hidden_until, job_name, firing_id, scheduled_for
FROM scheduler_mq.messages WHERE queue = %(name)s ORDER BY id LIMIT %(limit)s;

-- name: purge_queue
SELECT scheduler_mq.purge_queue(%(name)s) AS deleted;

-- name: drop_queue
SELECT scheduler_mq.drop_queue(%(name)s) AS existed;

-- name: receiver_key
SELECT scheduler.key_for(%(name)s) AS key;

-- name: set_receiver_key
INSERT INTO scheduler.receiver_key (receiver, key) VALUES (%(name)s, %(key)s)
ON CONFLICT (receiver) DO UPDATE SET key = excluded.key;

-- name: grant_access
SELECT scheduler.grant_access(%(role)s, %(level)s, tenant => %(tenant)s, queue => %(queue)s);

-- name: revoke_access
SELECT scheduler.revoke_access(%(role)s, %(level)s, tenant => %(tenant)s, queue => %(queue)s) AS existed;

-- What the daemon asks for a batch of messages.

-- name: send_messages
-- Each message's id, in the order of the arrays, or null where there is no such queue.
SELECT to_json(scheduler_mq.send_many(
    queues => ARRAY(SELECT json_array_elements_text(%(queues)s)),
    message_types => ARRAY(SELECT json_array_elements_text(%(message_types)s)),
    bodies => ARRAY(SELECT json_array_elements_text(%(bodies)s)),
    job_names => ARRAY(SELECT json_array_elements_text(%(job_names)s)),
    firing_ids => ARRAY(SELECT json_array_elements_text(%(firing_ids)s)::bigint),
    occurrences => ARRAY(SELECT json_array_elements_text(%(occurrences)s)::timestamptz)));

-- name: receiver_keys
SELECT json_object_agg(name, scheduler.key_for(name))
FROM json_array_elements_text(%(receivers)s) AS name;

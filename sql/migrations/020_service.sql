-- For `run --serve-nats`. Without it, both stay empty.

-- The tokens of requests that were answered, until they have expired.
CREATE TABLE scheduler.used_token (
    tenant_id   uuid NOT NULL,
    jti_sha256  bytea NOT NULL,
    expires_at  timestamptz NOT NULL,
    carried_out boolean NOT NULL,
    PRIMARY KEY (tenant_id, jti_sha256)
);
-- For carry_out(), which deletes the expired ones.
CREATE INDEX used_token_expiry ON scheduler.used_token (expires_at);

-- Records that the database has ended, and not a daemon, until one has published their events.
CREATE TABLE scheduler.unannounced (
    firing_id bigint PRIMARY KEY
);

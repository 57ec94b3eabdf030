-- As in sqlite-2.sql, which explains the columns.
ALTER TABLE characters
    ADD COLUMN logins BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN hand_offs BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN shards BIGINT NOT NULL DEFAULT 0;

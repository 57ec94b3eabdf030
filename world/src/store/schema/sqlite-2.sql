-- The epoch in which the row was written. A profile of an earlier epoch does not overwrite it.
ALTER TABLE characters ADD COLUMN logins INTEGER NOT NULL DEFAULT 0;
ALTER TABLE characters ADD COLUMN hand_offs INTEGER NOT NULL DEFAULT 0;

-- A bit for each shard that may have the character. It is zero once the character has logged out.
ALTER TABLE characters ADD COLUMN shards INTEGER NOT NULL DEFAULT 0;

-- Positions are metres from the Earth's centre (ECEF).
CREATE TABLE world (
    seed INTEGER NOT NULL,
    -- The store's. Each of its transactions begins by checking that there is no higher one.
    fence INTEGER NOT NULL
) STRICT;

-- The highest fence that each has had, and the last of its changes to items under that fence that is here.
CREATE TABLE shards (
    shard INTEGER PRIMARY KEY,
    fence INTEGER NOT NULL,
    mark INTEGER NOT NULL
) STRICT;

CREATE TABLE characters (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    x REAL NOT NULL, y REAL NOT NULL, z REAL NOT NULL,
    -- Metres a second.
    vx REAL NOT NULL DEFAULT 0, vy REAL NOT NULL DEFAULT 0, vz REAL NOT NULL DEFAULT 0,
    -- The quaternion that turns forward, left and up into those axes.
    qx REAL NOT NULL DEFAULT 0, qy REAL NOT NULL DEFAULT 0, qz REAL NOT NULL DEFAULT 0, qw REAL NOT NULL DEFAULT 1,
    is_flying INTEGER NOT NULL DEFAULT 0
) STRICT;

-- One row for each, so that it cannot be in two places.
CREATE TABLE items (
    id INTEGER PRIMARY KEY,
    character INTEGER REFERENCES characters,
    chunk INTEGER,
    x REAL, y REAL, z REAL,
    CHECK ((character IS NULL) != (chunk IS NULL))
) STRICT;
CREATE INDEX items_of_character ON items (character) WHERE character IS NOT NULL;
CREATE INDEX items_in_chunk ON items (chunk) WHERE chunk IS NOT NULL;

CREATE TABLE spent_tokens (
    -- Seconds since 1970.
    expires INTEGER NOT NULL,
    id BLOB NOT NULL,
    PRIMARY KEY (expires, id)
) STRICT, WITHOUT ROWID;

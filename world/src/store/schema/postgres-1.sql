-- As in sqlite-1.sql, which explains the columns. The first table also has what one host keeps in its folder.
CREATE SCHEMA net64_world;

CREATE TABLE world (
    seed BIGINT NOT NULL,
    fence BIGINT NOT NULL,
    version BIGINT NOT NULL,
    secret TEXT NOT NULL
);

CREATE TABLE shards (
    shard BIGINT PRIMARY KEY,
    fence BIGINT NOT NULL,
    mark BIGINT NOT NULL
);

CREATE TABLE characters (
    id BIGINT PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    name TEXT NOT NULL UNIQUE,
    x FLOAT8 NOT NULL, y FLOAT8 NOT NULL, z FLOAT8 NOT NULL,
    vx FLOAT8 NOT NULL DEFAULT 0, vy FLOAT8 NOT NULL DEFAULT 0, vz FLOAT8 NOT NULL DEFAULT 0,
    qx FLOAT8 NOT NULL DEFAULT 0, qy FLOAT8 NOT NULL DEFAULT 0, qz FLOAT8 NOT NULL DEFAULT 0, qw FLOAT8 NOT NULL DEFAULT 1,
    is_flying BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE items (
    id BIGINT PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    character BIGINT REFERENCES characters,
    chunk BIGINT,
    x FLOAT8, y FLOAT8, z FLOAT8,
    CHECK ((character IS NULL) != (chunk IS NULL))
);
CREATE INDEX items_of_character ON items (character) WHERE character IS NOT NULL;
CREATE INDEX items_in_chunk ON items (chunk) WHERE chunk IS NOT NULL;

CREATE TABLE spent_tokens (
    expires BIGINT NOT NULL,
    id BYTEA NOT NULL,
    PRIMARY KEY (expires, id)
);

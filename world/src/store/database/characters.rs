//! The tables of characters and of spent tokens.

use std::f64::consts::TAU;
use std::time::SystemTime;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use glam::{DQuat, DVec3};

use super::{Database, vector};
use crate::messages::{Epoch, Profile};
use crate::sim::{Body, Mode, Random};
use crate::space::Frame;
use crate::store::sql::{Row, Statement, row};
use crate::wire::{Inventory, Token};

/// A spent token is remembered for this many seconds past its expiry, in case the clock is set back.
const SPENT_TOKEN_SECONDS: i64 = 24 * 3600;

/// A login's request to have a character on its shard.
pub(in crate::store) struct Claim {
    pub token: Token,
    /// Whether the token has been found unspent, and spent by this login.
    pub is_verified: bool,
    pub shard: u8,
    /// The number of the character's earlier login that `cleared_shards` is about.
    pub earlier_login: u32,
    /// The set of the shards that do not have the character under that login, and will not take it.
    pub cleared_shards: u64,
}

pub(in crate::store) enum ClaimOutcome {
    /// The token had been used before.
    Spent,
    /// The set `shards` may have the character, under its login with the number `login`.
    InUse { character: u32, login: u32, shards: u64 },
    /// The character is in a new epoch, and only the claim's shard may have it.
    Granted { profile: Profile, items: Inventory },
}

impl Database {
    /// Writes each profile, unless its character has been written in a later epoch.
    pub(super) fn save_profiles<'a>(&mut self, profiles: impl Iterator<Item = &'a Profile>) -> Result<()> {
        const SAVE: Statement = Statement {
            input: "id BIGINT, logins BIGINT, hand_offs BIGINT, shards BIGINT, x FLOAT8, y FLOAT8, z FLOAT8, \
                    vx FLOAT8, vy FLOAT8, vz FLOAT8, qx FLOAT8, qy FLOAT8, qz FLOAT8, qw FLOAT8, is_flying BIGINT",
            text: "UPDATE characters SET (logins, hand_offs, shards, x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying) = \
                   (p.logins, p.hand_offs, p.shards, p.x, p.y, p.z, p.vx, p.vy, p.vz, p.qx, p.qy, p.qz, p.qw, \
                   p.is_flying) \
                   FROM input AS p \
                   WHERE characters.id = p.id AND (characters.logins, characters.hand_offs) <= (p.logins, p.hand_offs)",
        };

        let to_row = |&Profile { character, epoch, shards, body }| {
            let Epoch { logins, hand_offs } = epoch;
            let [x, y, z] = body.position().to_array();
            let [vx, vy, vz] = body.velocity().to_array();
            let [qx, qy, qz, qw] = body.orientation().to_array();
            let is_flying = body.mode() == Mode::Flying;
            row![character, logins, hand_offs, shards as i64, x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying]
        };
        self.run(&SAVE, &profiles.map(to_row).collect::<Vec<_>>())
    }

    /// Decides these claims, of which no two may be for one name. A character that does not exist is created.
    pub(in crate::store) fn claim(&mut self, mut claims: Vec<&mut Claim>) -> Result<Vec<ClaimOutcome>> {
        const GRANT: Statement = Statement {
            input: "id BIGINT, logins BIGINT, shards BIGINT",
            text: "UPDATE characters SET (logins, hand_offs, shards) = (input.logins, 0, input.shards) \
                   FROM input WHERE characters.id = input.id",
        };

        self.spend_tokens(&mut claims)?;
        let verified = claims.iter().filter(|claim| claim.is_verified);
        let names: Vec<_> = verified.map(|claim| row![claim.token.name.to_string()]).collect();
        self.create_missing_characters(&names)?;
        let profiles = self.load_profiles(&names)?;
        let mut inventories = self.inventories_of(profiles.values().map(|profile| profile.character))?;

        let mut outcomes = Vec::new();
        let mut grants = Vec::new();
        for claim in claims {
            if !claim.is_verified {
                outcomes.push(ClaimOutcome::Spent);
                continue;
            }
            let saved = *profiles.get(&claim.token.name.to_string()).context("a character is missing")?;
            let Profile { character, epoch: Epoch { logins: login, .. }, shards, .. } = saved;

            let cleared_shards = if claim.earlier_login == login { claim.cleared_shards } else { 0 };
            if shards & !cleared_shards != 0 {
                outcomes.push(ClaimOutcome::InUse { character, login, shards });
                continue;
            }

            let profile = Profile { epoch: saved.epoch.next_login(), shards: 1 << claim.shard, ..saved };
            grants.push(row![character, profile.epoch.logins, profile.shards as i64]);
            outcomes.push(ClaimOutcome::Granted { profile, items: inventories.remove(&character).unwrap_or_default() });
        }
        self.run(&GRANT, &grants)?;
        Ok(outcomes)
    }

    /// Spends the claims' tokens, and marks those that were unspent as verified.
    ///
    /// A claim stays verified if the transaction fails. The next try then spends its token again, and does not mind
    /// finding that the commit got through after all.
    fn spend_tokens(&mut self, claims: &mut [&mut Claim]) -> Result<()> {
        const FORGET: Statement = Statement {
            input: "oldest BIGINT",
            text: "DELETE FROM spent_tokens WHERE expires < (SELECT oldest FROM input)",
        };
        const SPEND: Statement = Statement {
            input: "expires BIGINT, id BYTEA",
            text: "INSERT INTO spent_tokens SELECT expires, id FROM input WHERE true \
                   ON CONFLICT DO NOTHING RETURNING id",
        };

        if claims.is_empty() {
            return Ok(());
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        self.run(&FORGET, &[row![now - SPENT_TOKEN_SECONDS]])?;

        let to_row = |token: Token| row![i64::try_from(token.expires).unwrap_or(i64::MAX), token.id.to_vec()];
        let tokens: Vec<_> = claims.iter().map(|claim| to_row(claim.token)).collect();
        let rows = self.sql.query_with(&SPEND, &tokens)?;
        let unspent: HashSet<[u8; 16]> = rows.iter().map(|row| row.get(0)).collect::<Result<_>>()?;
        for claim in claims {
            claim.is_verified |= unspent.contains(&claim.token.id);
        }
        Ok(())
    }

    fn create_missing_characters(&mut self, names: &[Row]) -> Result<()> {
        const CREATE: Statement = Statement {
            input: "wanted TEXT",
            text: "INSERT INTO characters (name, x, y, z) SELECT wanted, 0, 0, 0 FROM input \
                   WHERE NOT EXISTS (SELECT 1 FROM characters WHERE name = wanted) RETURNING id",
        };

        let rows = self.sql.query_with(&CREATE, names)?;
        let created: Result<Vec<u32>> = rows.iter().map(|row| row.get(0)).collect();
        let created = created.context("there are too many characters")?;

        let profiles: Vec<_> = created.iter().map(|&character| self.first_profile(character)).collect();
        self.save_profiles(profiles.iter())?;
        self.create_starting_items(&created)
    }

    /// Returns the profile of a new character, which stands somewhere in the spawn.
    fn first_profile(&self, character: u32) -> Profile {
        let mut random = Random::new(self.terrain.seed, &[character.into()]);
        let (north, east) = (TAU * random.signed()).sin_cos();
        let distance = self.spawn.radius * random.signed().abs().sqrt();
        let point = Frame::at(self.spawn.centre).to_ecef(DVec3::new(east, north, 0.0) * distance);
        let body = Body::standing(self.terrain, point, random.in_cube());
        Profile { character, epoch: Epoch::default(), shards: 0, body }
    }

    /// Loads profiles by name. A body that was on foot is loaded as falling, so a tick later it stands where it was.
    fn load_profiles(&mut self, names: &[Row]) -> Result<HashMap<String, Profile>> {
        const LOAD: Statement = Statement {
            input: "wanted TEXT",
            text: "SELECT name, id, logins, hand_offs, shards, x, y, z, vx, vy, vz, qx, qy, qz, qw, is_flying \
                   FROM input JOIN characters ON name = wanted",
        };

        let read = |row: &Row| {
            let epoch = Epoch { logins: row.get(2)?, hand_offs: row.get(3)? };
            let orientation = DQuat::from_vec4(vector(row, 11)?.extend(row.get(14)?));
            let mode = if row.get(15)? { Mode::Flying } else { Mode::Jumping };
            let body = Body::new(vector(row, 5)?, vector(row, 8)?, orientation, mode);
            Ok((row.get(0)?, Profile { character: row.get(1)?, epoch, shards: row.get_bits(4)?, body }))
        };
        self.sql.query_with(&LOAD, names)?.iter().map(read).collect()
    }
}

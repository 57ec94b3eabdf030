//! A matchmaker's requests.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_engine::{Grant, GrantError, Nanos};

use super::Control;
use crate::admin::{TokenOrder, Tokens};
use crate::sys::random;
use net64_attach::clock::clock;

const DEFAULT_SECONDS: f64 = 60.0;
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);

/// In one request, so that the control thread is soon free again.
const MOST_TOKENS: usize = 10_000;

/// How often a random token is drawn again if it is in use or finds no place.
const DRAWS: usize = 16;

impl Control<'_> {
    pub(super) fn add_tokens(
        &mut self,
        TokenOrder { node, count, tokens, seconds, single_use }: TokenOrder,
    ) -> Result<Tokens> {
        let (engine, config, now) = (self.resources.engine, self.resources.config, clock());
        let (_, node) = self.find_node(&node)?;
        let port = node.member.port;
        let place = config.pool_on(port).placement.token().with_context(|| {
            format!("port {port} does not route by token: start the router with `--placement suffix:16`, say")
        })?;
        let life = Duration::try_from_secs_f64(seconds.unwrap_or(DEFAULT_SECONDS)).ok();
        let life =
            life.filter(|life| !life.is_zero() && *life <= LONGEST_LIFE).context("a token can last up to a day")?;
        let all = tokens.len() + count.unwrap_or(tokens.is_empty().into()) as usize;
        ensure!(all <= MOST_TOKENS, "one request can have up to {MOST_TOKENS} tokens");

        let grant = Grant { node: node.address(), expires: now + life.as_nanos() as Nanos, single_use };
        let has_left = |address| self.nodes.values().all(|node| node.address() != address);
        let register = |token: Vec<u8>| engine.grant(port, place, &token, grant, has_left, now).map(|()| token);
        let draw = || {
            for _ in 0..DRAWS {
                if let Ok(token) = register(random::<[u8; 16]>()?[..place.bytes.into()].to_vec()) {
                    return Ok(token);
                }
            }
            Err(GrantError::Full.into())
        };
        let mut registered = Vec::new();
        let outcome = (0..all).try_for_each(|number| {
            let given = |text| register(decode(text)?).with_context(|| format!("cannot register {text:?}"));
            tokens.get(number).map_or_else(draw, given).map(|token| registered.push(token))
        });
        outcome.inspect_err(|_| registered.iter().for_each(|token| _ = engine.revoke(port, place, token, now)))?;
        Ok(Tokens { node: grant.node.to_string(), port, tokens: registered.iter().map(hex::encode).collect() })
    }

    pub(super) fn revoke_tokens(&self, tokens: &[String]) -> Result<usize> {
        let (engine, config, now) = (self.resources.engine, self.resources.config, clock());
        let tokens = tokens.iter().map(decode).collect::<Result<Vec<_>>>()?;
        let pools =
            self.claims.served().filter_map(|port| Some((port.number, config.pool_on(port.number).placement.token()?)));
        Ok(pools
            .map(|(port, place)| tokens.iter().filter(|token| engine.revoke(port, place, token, now)).count())
            .sum())
    }
}

fn decode(text: &String) -> Result<Vec<u8>> {
    hex::decode(text)
        .ok()
        .with_context(|| format!("{text:?} is not a token: give two hexadecimal digits for each byte"))
}

//! Registering and revoking tokens for a matchmaker.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use net64_attach::clock::clock;
use net64_engine::{Engine, Grant, GrantError, Nanos, TokenPlace};

use crate::nodes::NodeRegistry;
use crate::protocol::admin::{TokenRequest, Tokens};
use crate::router::Router;
use crate::sys::random;

const DEFAULT_LIFETIME_SECONDS: f64 = 60.0;
const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The most tokens in one request, so that the control thread is soon free again.
const MAX_TOKENS: usize = 10_000;

/// How often a random token is drawn, if each is in use or finds no place.
const MAX_DRAWS: usize = 16;

/// Registers all of an order's tokens, or none.
pub(super) fn add(router: &Router<'_>, order: &TokenRequest) -> Result<Tokens> {
    let node = router.nodes().find(&order.node)?;
    let port = node.record().port;
    let place = token_place(router, port).with_context(|| {
        format!("port {port} does not route by token: start the router with `--placement suffix:16`, say")
    })?;
    let lifetime = lifetime_of(order)?;
    let random_count = order.count.unwrap_or(if order.tokens.is_empty() { 1 } else { 0 }) as usize;
    ensure!(order.tokens.len() + random_count <= MAX_TOKENS, "one request can have up to {MAX_TOKENS} tokens");

    let now = clock();
    let mut batch = TokenBatch {
        engine: router.resources().engine,
        nodes: router.nodes(),
        port,
        place,
        grant: Grant {
            node: node.address(),
            expires: now + lifetime.as_nanos() as Nanos,
            single_use: order.single_use,
        },
        now,
        registered: Vec::new(),
    };
    if let Err(error) = batch.register_all(&order.tokens, random_count) {
        batch.undo();
        return Err(error);
    }
    Ok(Tokens { node: node.address().to_string(), port, tokens: batch.registered.iter().map(hex::encode).collect() })
}

/// Revokes tokens on every port that routes by token, and returns how many were valid.
pub(super) fn revoke(router: &Router<'_>, tokens: &[String]) -> Result<usize> {
    let engine = router.resources().engine;
    let tokens: Vec<_> = tokens.iter().map(|text| decode(text)).collect::<Result<_>>()?;
    let now = clock();

    let mut revoked = 0;
    for port in router.datapath().ports().served() {
        let Some(place) = token_place(router, port.number()) else { continue };
        for token in &tokens {
            if engine.revoke(port.number(), place, token, now) {
                revoked += 1;
            }
        }
    }
    Ok(revoked)
}

fn token_place(router: &Router<'_>, port: u16) -> Option<TokenPlace> {
    router.config().pool_on(port).placement.token()
}

fn lifetime_of(order: &TokenRequest) -> Result<Duration> {
    match Duration::try_from_secs_f64(order.seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS)) {
        Ok(lifetime) if !lifetime.is_zero() && lifetime <= MAX_LIFETIME => Ok(lifetime),
        _ => bail!("a token can last up to a day"),
    }
}

fn decode(text: &str) -> Result<Vec<u8>> {
    let token = hex::decode(text).ok();
    token.with_context(|| format!("{text:?} is not a token: give two hexadecimal digits for each byte"))
}

/// The tokens of one order, which all have the same grant.
struct TokenBatch<'a> {
    engine: &'a Engine,
    nodes: &'a NodeRegistry<'a>,
    port: u16,
    place: TokenPlace,
    grant: Grant,
    now: Nanos,
    registered: Vec<Vec<u8>>,
}

impl TokenBatch<'_> {
    fn register_all(&mut self, given: &[String], random_count: usize) -> Result<()> {
        for text in given {
            self.register(decode(text)?).with_context(|| format!("cannot register {text:?}"))?;
        }
        for _ in 0..random_count {
            self.register_random()?;
        }
        Ok(())
    }

    fn register_random(&mut self) -> Result<()> {
        for _ in 0..MAX_DRAWS {
            let bytes: [u8; 16] = random()?;
            if self.register(bytes[..self.place.bytes.into()].to_vec()).is_ok() {
                return Ok(());
            }
        }
        Err(GrantError::Full.into())
    }

    fn register(&mut self, token: Vec<u8>) -> Result<(), GrantError> {
        let has_left = |address| self.nodes.iter().all(|node| node.address() != address);
        self.engine.grant(self.port, self.place, &token, self.grant, has_left, self.now)?;
        self.registered.push(token);
        Ok(())
    }

    /// Revokes the tokens that have been registered.
    fn undo(self) {
        for token in &self.registered {
            self.engine.revoke(self.port, self.place, token, self.now);
        }
    }
}

//! The limits that can be set for all ports, and again for some.

use std::time::Duration;

use clap::Args;
use net64_router::{Limit, Placement, PoolPolicy, PortRange, TokenPlace};

use super::values::{Switch, Timeout, at_least_one, parse_byte_rate};

/// The settings of a pool. Each is `None` unless it was given.
#[derive(Clone, Copy, Default, Args)]
#[command(next_help_heading = "Pools")]
pub struct PoolArgs {
    /// Which node gets a new session. least-load picks the least loaded node; hash goes by the client's address and
    /// port, and hash-ip by its address alone; prefix:BYTES and suffix:BYTES go by a token from `net64 token` at the
    /// start or end of every packet [default: least-load]
    #[arg(long, value_name = "RULE", value_parser = parse_placement)]
    placement: Option<Placement>,
    /// How fast one session may send. A burst of one second's worth is allowed. Unless this is set, the limit applies only
    /// while the router or the session's node is behind [default: 2000]
    #[arg(long, value_name = "PACKETS_PER_SECOND", value_parser = at_least_one)]
    pub(super) session_rate: Option<u32>,
    /// How long a node has to accept a session, or "off". Unless this is set, the time waits for a stalled node [default: 5s]
    #[arg(long, value_name = "TIME")]
    pending_timeout: Option<Timeout>,
    /// How long an accepted session may be silent, or "off". Unless this is set, a session of the socket layer also lasts
    /// while its node sends to it [default: 30s]
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Timeout>,
    /// A node that leaves packets unread for this long gets no new sessions, or "off". Unless this is set, it still gets
    /// those that no other node can take [default: 500ms]
    #[arg(long, value_name = "TIME")]
    stall_timeout: Option<Timeout>,
    /// A packet that has waited for its node for this long is dropped, or "off". Unless this is set, that happens only
    /// while the node is overloaded [default: 500ms]
    #[arg(long, value_name = "TIME", value_parser = parse_staleness)]
    stale_after: Option<Timeout>,
    /// Turn off pending-timeout, idle-timeout, stall-timeout and stale-after, unless they are given too, so that a node
    /// can wait at a breakpoint
    #[arg(long, switch(), default_value = None)]
    debugger: Option<bool>,
    /// When a node leaves, give its accepted sessions to the other nodes of its pool, instead of closing them
    #[arg(long, switch(), default_value = None)]
    inherit: Option<bool>,
    /// How much a port may send to pending sessions that its nodes vouch for [default: 250kB]
    #[arg(long, value_name = "BYTES_PER_SECOND", value_parser = parse_byte_rate)]
    vouch_budget: Option<u32>,
}

/// The value of one `--pool`: settings for some ports only.
#[derive(Clone, Copy)]
pub struct PoolOverride {
    ports: PortRange,
    settings: PoolArgs,
}

impl PoolArgs {
    /// Returns these settings, with those that were not given taken from `base`.
    fn or(&self, base: &Self) -> Self {
        Self {
            placement: self.placement.or(base.placement),
            session_rate: self.session_rate.or(base.session_rate),
            pending_timeout: self.pending_timeout.or(base.pending_timeout),
            idle_timeout: self.idle_timeout.or(base.idle_timeout),
            stall_timeout: self.stall_timeout.or(base.stall_timeout),
            stale_after: self.stale_after.or(base.stale_after),
            debugger: self.debugger.or(base.debugger),
            inherit: self.inherit.or(base.inherit),
            vouch_budget: self.vouch_budget.or(base.vouch_budget),
        }
    }

    /// Returns the policy of a pool with these settings. A pool's own `debugger` also turns off the times that were
    /// given for every pool.
    pub(super) fn policy(&self, every_pool: &Self) -> PoolPolicy {
        let all = self.or(every_pool);
        let default = PoolPolicy::default();
        let times = if self.debugger == Some(true) { self } else { &all };
        let time = |given: Option<Timeout>, default: Option<Duration>| match given {
            Some(Timeout(time)) => time,
            None if all.debugger == Some(true) => None,
            None => default,
        };
        let limit = |given: Option<Timeout>, default: Option<Limit<Duration>>| {
            time(given, default.map(Limit::value)).map(if given.is_some() { Limit::Hard } else { Limit::Soft })
        };

        PoolPolicy {
            placement: all.placement.unwrap_or(default.placement),
            pending_timeout: limit(times.pending_timeout, default.pending_timeout),
            idle_timeout: limit(times.idle_timeout, default.idle_timeout),
            stall_timeout: limit(times.stall_timeout, default.stall_timeout),
            stale_after: limit(times.stale_after, default.stale_after),
            session_rate: self.session_rate,
            inherit: all.inherit.unwrap_or(default.inherit),
            vouch_budget: all.vouch_budget.unwrap_or(default.vouch_budget),
        }
    }
}

/// Returns a policy for each of `pools`. Those that name the very same ports add up, and the later setting counts.
pub(super) fn policies(pools: &[PoolOverride], every_pool: &PoolArgs) -> Vec<(PortRange, PoolPolicy)> {
    let policy_of = |ports| {
        let mut merged = PoolArgs::default();
        for pool in pools.iter().filter(|pool| pool.ports == ports) {
            merged = pool.settings.or(&merged);
        }
        merged.policy(every_pool)
    };
    pools.iter().map(|pool| (pool.ports, policy_of(pool.ports))).collect()
}

/// Reads `7777:inherit,idle-timeout=2m`.
pub fn parse_pool(text: &str) -> Result<PoolOverride, String> {
    let (ports, settings) =
        text.split_once(':').ok_or("give ports and settings, such as 7777:inherit,idle-timeout=2m")?;
    let args = super::parse_inline(settings)?;
    Ok(PoolOverride { ports: ports.parse()?, settings: args })
}

fn parse_placement(text: &str) -> Result<Placement, String> {
    let most = TokenPlace::MAX_BYTES;
    match text.split_once(':').unwrap_or((text, "")) {
        ("least-load", "") => Ok(Placement::LeastLoad),
        ("hash", "") => Ok(Placement::Hash),
        ("hash-ip", "") => Ok(Placement::HashIp),
        (side @ ("prefix" | "suffix"), bytes) => match bytes.parse() {
            Ok(bytes) if (1..=most).contains(&bytes) => {
                Ok(Placement::Token(TokenPlace { bytes, is_suffix: side == "suffix" }))
            }
            _ => Err(format!("give the token's length, from 1 to {most} bytes, as in {side}:{most}")),
        },
        _ => Err("give least-load, hash, hash-ip, prefix:BYTES or suffix:BYTES".to_owned()),
    }
}

/// Parses `--stale-after`, which has a floor because nodes judge staleness by a clock that moves in steps of up to 10
/// ms.
fn parse_staleness(text: &str) -> Result<Timeout, &'static str> {
    let time = text.parse::<Timeout>().ok().filter(|time| time.0.is_none_or(|time| time >= Duration::from_millis(20)));
    time.ok_or("give a time of at least 20ms with its unit, or \"off\"")
}

//! What is inside a sealed datagram, in postcard's encoding.

use std::fmt;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::channel::Segment;
use crate::sim::{Body, Input, ItemId};

/// How many items a player can carry.
pub const INVENTORY_SIZE: usize = 8;

/// How far away a player can pick an item up, in metres.
pub const REACH: f64 = 4.0;

/// How many of the latest inputs each packet has. That puts every input in five packets, so nearly none is lost.
pub const REPEATED_INPUTS: usize = 15;

/// The items that a player carries.
pub type Inventory = ArrayVec<ItemId, INVENTORY_SIZE>;

/// The packet that a client sends while it plays.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Controls {
    /// The number of the last input. Inputs are numbered from one.
    pub newest: u32,
    /// The latest inputs, oldest first.
    pub inputs: ArrayVec<InputRun, REPEATED_INPUTS>,
    pub ack: Option<Ack>,
    /// Whether the client could not read the last snapshot, and so has no baselines to rely on.
    pub needs_whole_samples: bool,
    pub is_leaving: bool,
    pub commands: Segment<Command>,
}

/// An input that was the same in `count` ticks in a row.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InputRun {
    pub count: u8,
    pub input: Input,
}

/// Which snapshots a client has read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ack {
    /// The number of the last snapshot that was read.
    pub last: u16,
    /// A bit for each of the 32 snapshots before that, the latest lowest. It is set if the snapshot was not read.
    pub missed: u32,
}

/// The start of a snapshot. [Updates](super::delta) follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotHeader {
    /// A checksum of the players' samples that follow. If the two ends ever disagree on a baseline, this shows it.
    pub checksum: u8,
    pub number: u16,
    /// How far `number` is past that of the last snapshot that the shard knows the client to have read.
    pub unacknowledged: u16,
    /// What a new client needs to know. It is sent until the client has acknowledged a snapshot.
    pub welcome: Option<Welcome>,
    /// The number of the client's last input that the shard has applied.
    pub applied: u32,
    /// The client's body after that input.
    pub body: Body,
    pub echo: Echo,
    pub load: ShardLoad,
    pub notices: Segment<Notice>,
}

/// What lets a client time the round trip.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Echo {
    /// The low bits of the counter of the client's last packet.
    pub counter: u8,
    /// For how many ticks the shard has had that packet.
    pub held_ticks: u8,
}

/// The share of the time that one of the world's shards is busy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ShardLoad {
    pub shard: u8,
    pub per_cent: u8,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub character: u32,
    pub seed: u64,
    pub shards: u8,
}

/// A client's request, on the reliable channel. Each command is answered with one [`Notice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    PickUp(ItemId),
    Place(ItemId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    Gained(ItemId),
    Lost(ItemId),
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    NotThere,
    HandsFull,
    GroundFull,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotThere => "it is not within reach",
            Self::HandsFull => "you can carry no more",
            Self::GroundFull => "no more can be placed here",
        })
    }
}

/// Why a client is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DisconnectReason {
    Expired,
    Spent,
    Full,
    Replaced,
}

impl fmt::Display for DisconnectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "the ticket has expired",
            Self::Spent => "the ticket has been used",
            Self::Full => "the world is full",
            Self::Replaced => "the character has logged in elsewhere",
        })
    }
}

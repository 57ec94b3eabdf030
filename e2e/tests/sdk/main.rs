//! What the SDK offers beyond packets in and out, against the shipped router.

mod arena;
mod beacons;
mod bridge;
mod broadcast;
mod c;
mod child;
mod deploys;
mod guide;
mod hand_off;
mod ip_headers;
mod keys;
mod losses;
mod messages;
mod mistakes;
mod old_router;
mod only_sending;
mod other_hosts;
mod released;
mod routing;
mod sending_first;
mod shared_peers;
mod socket;
mod source_addresses;

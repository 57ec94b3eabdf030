//! The watcher of the host's changes, against the real kernel, `ip`, `tc`, `nft` and `iptables-nft`.

mod icmp;
mod kit;
mod nftables;
mod rtnetlink;

//! Owning keys in a cluster.

use net64_abi::gateway::{CLAIM, MAX_KEY, RELEASE, UNWATCH, WATCH};

use super::{Outbox, command};
use crate::remote::Keys;
use crate::{SendError, Session};

fn check(key: &str) -> Result<(), SendError> {
    if key.len() > MAX_KEY { Err(SendError::TooLarge { len: key.len(), max: MAX_KEY }) } else { Ok(()) }
}

impl Outbox {
    /// Asks to own a key of up to 255 bytes, such as a region's name, among all the hosts of a cluster.
    ///
    /// The claim stands until you [release](Self::release_key) it: this node gets the key now if it is free, and otherwise competes
    /// for it whenever it is. [`Event::Owner`](crate::Event::Owner) tells of each owner. While this host has no `net64-cluster`, or that has no
    /// etcd, the claim waits and there is no news. An [unlisted](crate::Builder::unlisted) node never gets a key.
    ///
    /// A key is lost when its node ends or its host's lease does, and a host that is cut off cannot hear of that. So give the
    /// `fence` to whatever stores your writes, and have it refuse any that is lower than one that it has seen.
    ///
    /// ```no_run
    /// # use net64_node::{Event, Node};
    /// # let (mut inbox, mut out) = Node::builder().attach()?;
    /// out.claim_key("region/harbour")?;
    /// let mut ours = None;
    /// loop {
    ///     out.flush();
    ///     for event in &inbox.recv()? {
    ///         if let Event::Owner { key: "region/harbour", owner, fence, .. } = event {
    ///             ours = (owner == Some(out.id())).then_some(fence);
    ///         }
    ///     }
    ///     // While there is a fence in `ours`, simulate the harbour, and save it under that.
    /// }
    /// # Ok::<(), net64_node::Error>(())
    /// ```
    pub fn claim_key(&mut self, key: &str) -> Result<(), SendError> {
        check(key).map(|()| self.change_keys(CLAIM, key, |keys| keys.claimed.insert(key.to_owned())))
    }

    /// Gives a key up, or stops waiting for it.
    pub fn release_key(&mut self, key: &str) {
        self.change_keys(RELEASE, key, |keys| {
            let was_claimed = keys.claimed.remove(key);
            (!keys.cares_about(key)).then(|| keys.owned.remove(key));
            was_claimed
        });
    }

    /// Asks for an [`Event::Owner`](crate::Event::Owner) for each key that starts with `prefix` and has an owner, and then for each change. An
    /// event may repeat the last, and after a gap in etcd's service only the latest owner may be told.
    pub fn watch_keys(&mut self, prefix: &str) -> Result<(), SendError> {
        check(prefix).map(|()| self.change_keys(WATCH, prefix, |keys| keys.prefixes.insert(prefix.to_owned())))
    }

    /// Undoes [`watch_keys`](Self::watch_keys) with the same prefix.
    pub fn unwatch_keys(&mut self, prefix: &str) {
        self.change_keys(UNWATCH, prefix, |keys| {
            let was_watched = keys.prefixes.remove(prefix);
            keys.owned = std::mem::take(&mut keys.owned).into_iter().filter(|key| keys.cares_about(key)).collect();
            was_watched
        });
    }

    fn change_keys(&mut self, kind: u16, key: &str, change: impl FnOnce(&mut Keys) -> bool) {
        self.follow_inbox();
        if change(&mut self.rings.attachment.remote.lock().keys) {
            self.request(command(kind, Session::from_bits(0)), key.as_bytes());
        }
    }

    #[cold]
    pub(super) fn tell_keys(&mut self) {
        for (kind, key) in self.rings.attachment.remote.take_owed() {
            self.request(command(kind, Session::from_bits(0)), key.as_bytes());
        }
    }
}

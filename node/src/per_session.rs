//! A place for the game's own data on each session.

use std::collections::HashMap;

use crate::{Event, Session};

/// A map from sessions to your data, which forgets a session when it ends and can list them all for a
/// [broadcast](crate::Outbox::broadcast). The [crate's example](crate) uses one.
#[derive(Clone, Debug)]
pub struct PerSession<T> {
    positions: HashMap<Session, usize>,
    sessions: Vec<Session>,
    values: Vec<T>,
}

impl<T> Default for PerSession<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerSession<T> {
    /// Makes an empty map.
    pub fn new() -> Self {
        Self { positions: HashMap::new(), sessions: Vec::new(), values: Vec::new() }
    }

    /// Sets a session's data, and returns what it had before.
    pub fn insert(&mut self, session: Session, value: T) -> Option<T> {
        if let Some(old) = self.get_mut(session) {
            return Some(std::mem::replace(old, value));
        }
        self.positions.insert(session, self.sessions.len());
        self.sessions.push(session);
        self.values.push(value);
        None
    }

    /// Returns a session's data.
    pub fn get(&self, session: Session) -> Option<&T> {
        Some(&self.values[*self.positions.get(&session)?])
    }

    /// Returns a session's data, to change it.
    pub fn get_mut(&mut self, session: Session) -> Option<&mut T> {
        Some(&mut self.values[*self.positions.get(&session)?])
    }

    /// Removes and returns a session's data. Call it for a session that you [close](crate::Outbox::close) yourself, which
    /// brings no event.
    pub fn remove(&mut self, session: Session) -> Option<T> {
        let position = self.positions.remove(&session)?;
        self.sessions.swap_remove(position);
        if let Some(&moved) = self.sessions.get(position) {
            self.positions.insert(moved, position);
        }
        Some(self.values.swap_remove(position))
    }

    /// If `event` is a session's last on this node, removes and returns that session's data. Give it every event.
    #[inline]
    pub fn remove_ended(&mut self, event: &Event<'_>) -> Option<T> {
        match *event {
            Event::Closed { session, .. } | Event::HandedOff { session, .. } => self.remove(session),
            _ => None,
        }
    }

    /// The sessions that have data. The order depends only on the calls that have been made.
    pub fn sessions(&self) -> &[Session] {
        &self.sessions
    }

    /// Iterates over the sessions and their data, in the order of [`sessions`](Self::sessions).
    pub fn iter(&self) -> impl Iterator<Item = (Session, &T)> {
        self.sessions.iter().copied().zip(&self.values)
    }

    /// Iterates as [`iter`](Self::iter) does, to change the data.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Session, &mut T)> {
        self.sessions.iter().copied().zip(&mut self.values)
    }
}

impl<T> FromIterator<(Session, T)> for PerSession<T> {
    fn from_iter<I: IntoIterator<Item = (Session, T)>>(pairs: I) -> Self {
        let mut map = Self::new();
        for (session, value) in pairs {
            map.insert(session, value);
        }
        map
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::NodeId;

    #[test]
    fn it_holds_what_an_ordinary_map_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut ours = PerSession::new();
        let mut model = BTreeMap::new();
        for value in 0..10_000 {
            let session = Session::from_bits(random.u64(..20));
            match random.u8(..4) {
                0 => assert_eq!(ours.remove(session), model.remove(&session)),
                1 => {
                    let event = Event::HandedOff { session, to: NodeId::from_bits(1) };
                    assert_eq!(ours.remove_ended(&event), model.remove(&session));
                }
                _ => assert_eq!(ours.insert(session, value), model.insert(session, value)),
            }
            assert_eq!(ours.get(session), model.get(&session));
            assert_eq!(BTreeMap::from_iter(ours.iter().map(|(session, &value)| (session, value))), model);
            assert_eq!(ours.sessions().len(), model.len());
        }
    }
}

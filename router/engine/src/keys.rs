//! Who owns each [key](net64_abi::keys), and which nodes have yet to hear of it. Each tenant has keys of its own.

use std::collections::{BTreeMap, BTreeSet};

use net64_abi::address::Address;
use net64_abi::gateway::{ASK, CLAIM, MAX_KEY, RELEASE, UNWATCH, WATCH};
use net64_abi::keys::{MAX_PER_NODE, NOTICE_READ, WINDOW};

use crate::tenant::Tenant;

/// A node's questions are ignored while it has yet to be told of so many keys.
const MAX_UNTOLD_QUESTIONS: usize = 16 * MAX_PER_NODE;

/// A key, with its owner and that owner's fence if it has one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Ownership {
    pub key: String,
    pub owner: Option<(Address, u64)>,
}

/// All keys of one router.
#[derive(Default)]
pub struct Keys {
    keys: BTreeMap<(Tenant, String), Claims>,
    nodes: BTreeMap<Address, Interests>,
    last_fence: u64,
    is_changed: bool,
}

struct Claims {
    /// In the order of their claims, so the first is the owner. There is at least one.
    nodes: Vec<Address>,
    fence: u64,
}

struct Interests {
    tenant: Tenant,
    claims: BTreeSet<String>,
    prefixes: BTreeSet<String>,
    /// The keys of which the node must hear. It hears only of the latest owner, so a node that does not read costs little.
    untold: BTreeSet<String>,
    /// The keys that the node believes to have an owner.
    believed: BTreeSet<String>,
    unread_notices: u32,
}

impl Interests {
    fn new(tenant: Tenant) -> Self {
        let none = BTreeSet::new;
        Self { tenant, claims: none(), prefixes: none(), untold: none(), believed: none(), unread_notices: 0 }
    }

    fn cares_about(&self, key: &str) -> bool {
        self.claims.contains(key)
            || key.char_indices().map(|(end, _)| &key[..end]).chain([key]).any(|start| self.prefixes.contains(start))
    }
}

impl Keys {
    /// Has no later fence be lower than this. The time of day keeps fences rising from one router to the next.
    pub fn raise_fences_to(&mut self, fence: u64) {
        self.last_fence = self.last_fence.max(fence);
    }

    /// Carries out a node's request. One that makes no sense, or is past the node's limit, does nothing.
    pub fn request(&mut self, node: Address, tenant: Tenant, kind: u16, key: &[u8]) {
        let Some(key) = str::from_utf8(key).ok().filter(|key| key.len() <= MAX_KEY) else { return };
        let interests = self.nodes.entry(node).or_insert_with(|| Interests::new(tenant));
        let tenant = interests.tenant;
        let has_room = interests.claims.len() + interests.prefixes.len() < MAX_PER_NODE;
        match kind {
            NOTICE_READ => interests.unread_notices = interests.unread_notices.saturating_sub(1),
            ASK if interests.untold.len() < MAX_UNTOLD_QUESTIONS => {
                interests.untold.insert(key.to_owned());
                interests.believed.insert(key.to_owned());
            }
            CLAIM if has_room && interests.claims.insert(key.to_owned()) => {
                interests.untold.insert(key.to_owned());
                self.add_claim(node, tenant, key);
            }
            RELEASE if interests.claims.remove(key) => {
                if !interests.cares_about(key) {
                    interests.untold.remove(key);
                }
                self.remove_claim(node, tenant, key);
            }
            WATCH if has_room && interests.prefixes.insert(key.to_owned()) => {
                let from_prefix = self.keys.range((tenant, key.to_owned())..).map(|(name, _)| name);
                let matching = from_prefix.take_while(|(whose, name)| *whose == tenant && name.starts_with(key));
                interests.untold.extend(matching.map(|(_, name)| name.clone()));
            }
            UNWATCH => _ = interests.prefixes.remove(key),
            _ => {}
        }
    }

    /// Gives a key back to the node that had it under the last router, which is told so. It may have released the key since.
    pub fn restore(&mut self, node: Address, tenant: Tenant, key: &str, fence: u64) {
        self.request(node, tenant, CLAIM, key.as_bytes());
        self.keys.entry((tenant, key.to_owned())).and_modify(|claims| claims.fence = fence);
        self.raise_fences_to(fence);
    }

    /// Forgets the nodes that have left, and passes their keys on.
    pub fn retain_nodes(&mut self, is_attached: impl Fn(Address) -> bool) {
        let departed = Vec::from_iter(self.nodes.extract_if(.., |&node, _| !is_attached(node)));
        for (node, Interests { tenant, claims, .. }) in departed {
            for key in claims {
                self.remove_claim(node, tenant, &key);
            }
        }
    }

    fn add_claim(&mut self, node: Address, tenant: Tenant, key: &str) {
        let claims = self.keys.entry((tenant, key.to_owned())).or_insert(Claims { nodes: Vec::new(), fence: 0 });
        claims.nodes.push(node);
        if claims.nodes.len() == 1 {
            self.note_new_owner(tenant, key);
        }
    }

    fn remove_claim(&mut self, node: Address, tenant: Tenant, key: &str) {
        let name = (tenant, key.to_owned());
        let Some(claims) = self.keys.get_mut(&name) else { return };
        let was_owner = claims.nodes.first() == Some(&node);
        claims.nodes.retain(|&other| other != node);
        if claims.nodes.is_empty() {
            self.keys.remove(&name);
        }
        if was_owner {
            self.note_new_owner(tenant, key);
        }
    }

    fn note_new_owner(&mut self, tenant: Tenant, key: &str) {
        self.is_changed = true;
        self.last_fence += 1;
        let has_owner = self.keys.get_mut(&(tenant, key.to_owned())).map(|claims| claims.fence = self.last_fence);
        for interests in self.nodes.values_mut().filter(|interests| interests.tenant == tenant) {
            if interests.cares_about(key) && (has_owner.is_some() || interests.believed.contains(key)) {
                interests.untold.insert(key.to_owned());
            } else {
                interests.untold.remove(key);
                interests.believed.remove(key);
            }
        }
    }

    /// Returns whether any key has changed hands since the last call.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.is_changed)
    }

    /// Returns each key that has an owner, with that owner and its fence.
    pub fn owners(&self) -> impl Iterator<Item = (&str, Address, u64)> {
        self.keys.iter().filter_map(|((_, key), claims)| Some((&**key, *claims.nodes.first()?, claims.fence)))
    }

    /// Returns what a node must be told next, unless it has too many notices unread.
    pub fn next_notice(&mut self, node: Address) -> Option<Ownership> {
        let interests = self.nodes.get_mut(&node).filter(|interests| interests.unread_notices < WINDOW)?;
        let name = (interests.tenant, interests.untold.pop_first()?);
        let owner = self.keys.get(&name).and_then(|claims| Some((*claims.nodes.first()?, claims.fence)));
        let (_, key) = name;
        match owner {
            Some(_) => interests.believed.insert(key.clone()),
            None => interests.believed.remove(&key),
        };
        interests.unread_notices += 1;
        Some(Ownership { key, owner })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node that follows the protocol, and what it has been told.
    #[derive(Default)]
    struct Model {
        claims: BTreeSet<String>,
        told: BTreeMap<String, (Address, u64)>,
    }

    #[test]
    fn whatever_nodes_do_a_claimed_key_has_one_owner_whose_fence_rises_and_all_watchers_hear_of_it() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut keys = Keys::default();
            let mut nodes = BTreeMap::<Address, Model>::new();
            let mut fences = BTreeMap::<String, (Address, u64)>::new();
            for step in 0..300 {
                let address = Address::node(0, 0, step);
                while nodes.len() < 3 && !nodes.contains_key(&address) {
                    nodes.insert(address, Model::default());
                    keys.request(address, Tenant::Operator, WATCH, b"room/");
                }
                let node = *random.choice(nodes.keys()).unwrap();
                let model = nodes.get_mut(&node).unwrap();
                let key = format!("room/{}", random.u8(..4));
                match random.u8(..20) {
                    0 => {
                        nodes.remove(&node);
                        keys.retain_nodes(|node| nodes.contains_key(&node));
                    }
                    1..8 if model.claims.insert(key.clone()) => {
                        keys.request(node, Tenant::Operator, CLAIM, key.as_bytes())
                    }
                    8..15 if model.claims.remove(&key) => keys.request(node, Tenant::Operator, RELEASE, key.as_bytes()),
                    _ => read_notices(&mut keys, node, model),
                }
                for (key, owner, fence) in keys.owners() {
                    assert!(nodes[&owner].claims.contains(key), "seed {seed}");
                    let before = fences.insert(key.to_owned(), (owner, fence));
                    assert!(before.is_none_or(|before| before == (owner, fence) || before.1 < fence), "seed {seed}");
                }
            }

            let owners = BTreeMap::from_iter(keys.owners().map(|(key, owner, fence)| (key.to_owned(), (owner, fence))));
            for (&node, model) in &mut nodes {
                read_notices(&mut keys, node, model);
                assert_eq!(model.told, owners, "seed {seed}");
                assert!(model.claims.iter().all(|key| owners.contains_key(key)), "seed {seed}");
            }
        }
    }

    fn read_notices(keys: &mut Keys, node: Address, model: &mut Model) {
        while let Some(Ownership { key, owner }) = keys.next_notice(node) {
            match owner {
                Some(owner) => model.told.insert(key, owner),
                None => model.told.remove(&key),
            };
            keys.request(node, Tenant::Operator, NOTICE_READ, b"");
        }
    }

    #[test]
    fn tenants_neither_share_nor_see_each_others_keys() {
        let mut keys = Keys::default();
        let [first, second] = [1, 2].map(|slot| Address::node(0, slot, 1));
        keys.request(first, Tenant::User(1), CLAIM, b"harbour");
        keys.request(second, Tenant::User(2), WATCH, b"");
        assert_eq!(keys.next_notice(second), None);

        keys.request(second, Tenant::User(2), CLAIM, b"harbour");
        assert_eq!([first, second].map(|node| keys.next_notice(node).unwrap().owner.unwrap().0), [first, second]);
    }

    #[test]
    fn a_watcher_that_never_reads_is_owed_nothing_for_keys_that_have_come_and_gone() {
        let mut keys = Keys::default();
        let [owner, watcher] = [1, 2].map(|slot| Address::node(0, slot, 1));
        keys.request(watcher, Tenant::Operator, WATCH, b"");
        keys.request(owner, Tenant::Operator, WATCH, b"");
        for number in 0..100 {
            for kind in [CLAIM, RELEASE] {
                keys.request(owner, Tenant::Operator, kind, number.to_string().as_bytes());
            }
        }
        assert_eq!([keys.next_notice(watcher), keys.next_notice(owner)], [None, None]);
    }
}

//! Keys on one host, where the router keeps them.

use net64_e2e::{NodeEvent, Setup, TestNode, TestRouter};
use net64_node::NodeId;

/// Checks who owns the key by the next event, and returns the fence.
#[track_caller]
fn expect_owner(node: &mut TestNode, owner: Option<NodeId>) -> u64 {
    expect_change(node, owner, u64::MAX)
}

/// Does the same, but first skips any events about markers, or that repeat the owner who has this fence.
#[track_caller]
fn expect_change(node: &mut TestNode, owner: Option<NodeId>, old_fence: u64) -> u64 {
    let old = [format!("fence: {old_fence} "), "marker/".to_owned()];
    let is_news = |event: &NodeEvent| !old.iter().any(|old| format!("{event:?}").contains(old));
    let Some(NodeEvent::Other(event)) = std::iter::repeat_with(|| node.next_event()).find(is_news) else {
        panic!("not an event about a key")
    };
    assert!(event.starts_with(&format!(r#"Owner {{ key: "room/1", owner: {owner:?}"#)), "{event}");
    event.rsplit("fence: ").next().unwrap().trim_end_matches([' ', '}']).parse().unwrap()
}

#[test]
fn a_key_has_one_owner_across_routers_and_passes_on_with_a_higher_fence() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let [mut first, mut second, mut watcher] =
        ["first", "second", "watcher"].map(|name| TestNode::named(&router, name));
    let [first_id, second_id] = [&first, &second].map(|node| Some(node.out.id()));
    first.out.claim_key("room/1").unwrap();
    let fence = expect_owner(&mut first, first_id);
    second.out.claim_key("room/1").unwrap();
    watcher.out.watch_keys("room/").unwrap();
    assert_eq!([&mut second, &mut watcher].map(|node| expect_owner(node, first_id)), [fence; 2]);

    for replace in [TestRouter::take_over as fn(&mut TestRouter, &str), TestRouter::crash_and_restart] {
        replace(&mut router, &Setup::Socket.flags(""));
        // The one that waits for the key comes back before its owner.
        for node in [&mut second, &mut watcher, &mut first] {
            // Only the new router can answer for this key.
            let marker = format!("marker/{}/{}", router.process.pid(), node.out.id());
            net64_e2e::until("the node to be back", || {
                node.out.claim_key(&marker).unwrap();
                let Some(NodeEvent::Other(event)) = node.poll(Default::default()) else { return false };
                assert!(
                    event.contains("marker/") || event.contains(&format!("{first_id:?}, fence: {fence} ")),
                    "{event}"
                );
                event.contains(&marker)
            });
        }
    }

    drop(first);
    let next_fence = expect_change(&mut second, second_id, fence);
    assert!(next_fence > fence);
    assert_eq!(expect_change(&mut watcher, second_id, fence), next_fence);
    second.out.release_key("room/1");
    second.out.flush();
    expect_owner(&mut watcher, None);
}

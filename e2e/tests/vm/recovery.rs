//! Processes die and links fail while the NIC holds frames.

use net64_e2e::{TestRouter, kill};

use crate::guest::{self, assert_mostly_by_xdp, assert_serves_by_xdp, run, wait_for_link};
use crate::load::Load;

/// The router has two slots, so a killed node's must come free for the next.
#[test]
fn a_node_killed_under_load_gives_back_its_frames_and_its_slot() {
    let router = guest::start("");
    let mut node = router.echo("");
    Load::during(&router.client(), |load| {
        for _ in 0..3 {
            load.assert_served();
            let next_node = router.echo("");
            kill(&std::mem::replace(&mut node, next_node));
            router.wait_for("the slot to be free", |status| status.nodes.len() == 1 && status.nodes_leaving == 0);
        }
        load.assert_served();
    });
    assert_mostly_by_xdp(&router.status());

    kill(&node);
    router.wait_for("every frame to be back", |status| {
        status.nodes.is_empty() && status.nodes_leaving == 0 && status.frames.with_nodes == 0
    });
}

#[test]
fn a_router_killed_under_load_leaves_the_nic_working_and_starts_again() {
    let router = guest::start("");
    Load::during(&router.client(), |load| {
        let _node = router.echo("");
        load.assert_served();
        let TestRouter { process, sandbox } = router;
        kill(&process);
        let network = sandbox.network.as_ref().unwrap();
        wait_for_link(network);
        assert!(!run(&network.server, "ip link show server0").contains("xdp"));

        let router = guest::serve(sandbox, "");
        assert_serves_by_xdp(&router, load);
    });
}

#[test]
fn a_router_is_taken_over_under_load_and_the_link_stays_up() {
    let mut router = guest::start("");
    let _node = router.echo("");
    let changes = |router: &TestRouter| run(router.server(), "ip -statistics -statistics -json link show server0");

    let carrier_changes = |router: &TestRouter| {
        let link: serde_json::Value = serde_json::from_str(&changes(router)).unwrap();
        link[0]["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
    };

    let before = carrier_changes(&router);
    Load::during(&router.client(), |load| {
        load.assert_served();
        let flags = guest::flags(&router, "");
        router.take_over(&flags);
        assert_serves_by_xdp(&router, load);
    });
    assert!(router.status().sessions.accepted > 0);
    assert_eq!(carrier_changes(&router), before);
}

#[test]
fn service_resumes_when_the_link_comes_back() {
    let router = guest::start("");
    let _echo = router.echo("");
    let network = router.network.as_ref().unwrap();
    Load::during(&router.client(), |load| {
        for _ in 0..2 {
            load.assert_served();
            run(&network.server, "ip link set server0 down");
            run(&network.server, "ip link set server0 up");
            wait_for_link(network);
        }
        assert_serves_by_xdp(&router, load);
    });
}

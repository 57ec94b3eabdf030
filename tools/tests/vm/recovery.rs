//! Processes die and links fail while the NIC holds frames.

use net64_router::status::Status;
use net64_testbed::wait_until;

use crate::guest::{self, assert_backend, run, wait_for_link};
use crate::kit::{Rig, kill};
use crate::load::Load;

/// The router has two slots, so a killed node's must come free for the next.
#[test]
fn a_node_killed_under_load_gives_back_its_frames_and_its_slot() {
    let rig = guest::start("");
    let mut node = rig.echo("");
    Load::during(&rig.client(), |load| {
        for _ in 0..3 {
            load.assert_served();
            let successor = rig.echo("");
            kill(&std::mem::replace(&mut node, successor));
            rig.wait_for("the slot to be free", |status| status.nodes.len() == 1 && status.nodes_leaving == 0);
        }
        load.assert_served();
    });
    assert_backend(&rig.status());
    kill(&node);
    rig.wait_for("every frame to be back", |status| {
        status.nodes.is_empty() && status.nodes_leaving == 0 && status.frames.with_nodes == 0
    });
}

#[test]
fn a_router_killed_under_load_leaves_the_nic_working_and_starts_again() {
    let rig = guest::start("");
    Load::during(&rig.client(), |load| {
        let _node = rig.echo("");
        load.assert_served();
        let Rig { router, site } = rig;
        kill(&router);
        let network = site.network.as_ref().unwrap();
        wait_for_link(network);
        assert!(!run(&network.server, "ip link show server0").contains("xdp"));

        let rig = guest::serve(site, "");
        assert_serves_by_xdp(&rig, load);
    });
}

#[test]
fn a_router_is_taken_over_under_load_and_the_link_stays_up() {
    let mut rig = guest::start("");
    let _node = rig.echo("");
    let changes = |rig: &Rig| run(rig.server(), "ip -statistics -statistics -json link show server0");
    let carrier_changes = |rig: &Rig| {
        let link: serde_json::Value = serde_json::from_str(&changes(rig)).unwrap();
        link[0]["stats64"]["tx"]["carrier_changes"].as_u64().unwrap()
    };
    let before = carrier_changes(&rig);
    Load::during(&rig.client(), |load| {
        load.assert_served();
        let flags = guest::flags(&rig, "");
        rig.take_over(&flags);
        assert_serves_by_xdp(&rig, load);
    });
    assert_eq!((rig.status().sessions.accepted > 0, carrier_changes(&rig)), (true, before));
}

#[test]
fn service_resumes_when_the_link_comes_back() {
    let rig = guest::start("");
    let _echo = rig.echo("");
    let network = rig.network.as_ref().unwrap();
    Load::during(&rig.client(), |load| {
        for _ in 0..2 {
            load.assert_served();
            run(&network.server, "ip link set server0 down");
            run(&network.server, "ip link set server0 up");
            wait_for_link(network);
        }
        assert_serves_by_xdp(&rig, load);
    });
}

/// The companion socket serves until the queues are bound and the client's hardware address is known again.
fn assert_serves_by_xdp(rig: &Rig, load: &Load) {
    let by_socket = |status: &Status| (status.packets.received_by.socket, status.packets.sent_by.socket);
    let served_by_xdp = || {
        let before = by_socket(&rig.status());
        load.assert_served();
        Some(rig.status()).filter(|status| by_socket(status) == before)
    };
    let status = wait_until("the load to stay off the companion socket", served_by_xdp).unwrap();
    assert_eq!(status.backend.to_string(), guest::backend(), "{}", status.backend_reason);
}

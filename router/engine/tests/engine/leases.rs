//! How one session gets and loses its leases, and so which way its packets take.

use std::time::Duration;

use bytemuck::Zeroable;
use net64_abi::command::Command;
use net64_abi::record::EventRecord;
use net64_engine::Affected;

use self::Way::{Asking, Frame, Kernel};
use crate::harness::{Client, Event, IDLE_TIMEOUT, INTERFACE, Node, Route, Router, SWEEP, Settings, Standing};
use net64_engine::LastFrame;

/// The longest that a lease lasts.
const LEASE: Duration = Duration::from_secs(10);
const LOOPBACK: u32 = 1;
const OTHER_DEVICE: u32 = INTERFACE + 1;

/// How a reply leaves.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Frame,
    /// Through the kernel, which is asked to show the frame.
    Asking,
    Kernel,
}

/// A router with one session. No time passes, and so no lease ends, unless the test says so.
struct Player {
    router: Router,
    node: Node,
    client: Client,
    session: Event,
}

impl Player {
    fn pending(mut router: Router, client: Client) -> Self {
        let mut node = router.attach(0);
        let session = router.open(&mut node, client);
        Self { router, node, client, session }
    }

    /// An accepted session of each family, each in a router of its own.
    fn each() -> [Self; 2] {
        Self::each_with(|_| {})
    }

    fn each_with(adjust: fn(&mut Settings)) -> [Self; 2] {
        Client::of_each_family().map(|client| {
            let mut player = Self::pending(Router::with(adjust), client);
            player.accept();
            player
        })
    }

    fn accept(&mut self) {
        self.node.accept(&self.session);
        self.router.transmit();
    }

    fn route(&mut self) -> &mut Route {
        &mut self.router.loops[0].backend.route
    }

    /// Sends replies of these lengths, with a turn of the loop after each, and returns their ways.
    fn reply<const N: usize>(&mut self, lengths: [usize; N]) -> [Way; N] {
        lengths.map(|len| {
            let [way] = self.reply_at_once([len]);
            self.router.turn();
            way
        })
    }

    /// Sends replies of these lengths, and returns their ways. The loop has yet to read any frame that they ask for.
    fn reply_at_once<const N: usize>(&mut self, lengths: [usize; N]) -> [Way; N] {
        lengths.map(|len| {
            self.node.send(&self.session, &vec![0; len]);
            match &self.router.transmit()[..] {
                [reply] if reply.is_frame() => Frame,
                [reply] if reply.wants_frame() => Asking,
                [_] => Kernel,
                replies => panic!("{replies:?}"),
            }
        })
    }

    /// Has the client send a packet and the loop take a step. Returns whether XDP will steer the next packet.
    fn is_steered_after_a_packet(&mut self) -> bool {
        self.session = self.router.open(&mut self.node, self.client);
        self.router.loops[0].step_leases();
        self.standing() == Standing::Leased
    }

    fn standing(&self) -> Standing {
        self.router.program.standing(self.client.flow())
    }

    /// Ends the lease as a change of the host's routes does.
    fn announce_change(&mut self) {
        let receive_loop = &mut self.router.loops[0];
        receive_loop.ingress.end_leases_of(&Affected::all(), receive_loop.now);
        receive_loop.turn();
    }

    #[track_caller]
    fn get_both_leases(&mut self) {
        assert_eq!(self.reply([10, 10]), [Asking, Frame]);
        assert!(self.is_steered_after_a_packet());
    }
}

#[test]
fn a_pending_session_gets_no_lease() {
    for client in Client::of_each_family() {
        let mut player = Player::pending(Router::new(), client);
        assert!(!player.is_steered_after_a_packet());
        assert_eq!((player.reply([1, 1]), player.standing()), ([Kernel, Kernel], Standing::Pending));

        player.accept();
        player.router.loops[0].step_leases();
        assert_eq!(player.standing(), Standing::Accepted, "its earlier packets earned nothing");
        player.get_both_leases();
    }
}

#[test]
fn steering_begins_in_a_step_that_is_due_a_moment_after_the_packet() {
    for Player { mut router, mut node, client, .. } in Player::each() {
        router.open(&mut node, client);
        let due = router.loops[0].ingress.timer_due().unwrap();
        assert!((1..=2_000_000).contains(&due), "{due}");
        for (now, is_steered) in [(due - 1, false), (due, true)] {
            router.loops[0].now = now;
            router.turn();
            assert_eq!(router.program.steers(client.flow()), is_steered);
        }
        router.open(&mut node, client);
        assert_eq!((router.counters().received_socket, router.counters().received_xdp), (2, 1));
    }
}

#[test]
fn only_a_packet_that_the_kernel_let_in_from_the_device_earns_steering() {
    for mut player in Player::each() {
        let receive_loop = &mut player.router.loops[0];
        // Zero is the interface of a datagram that was sent to a group.
        for interface in [0, LOOPBACK, OTHER_DEVICE] {
            receive_loop.receive_datagram_with(player.client.flow(), b"", |datagram| datagram.interface = interface);
        }
        receive_loop.receive_frame(&player.client.frame(b"steered under a lease that has ended"));
        receive_loop.step_leases();
        receive_loop.turn();
        assert_eq!((player.node.take().len(), player.standing()), (4, Standing::Accepted));
    }
}

#[test]
fn a_client_on_this_host_is_not_steered() {
    for ip in ["192.0.2.1", "127.0.0.1", "2001:db8:5::1", "::1"] {
        let mut client = if ip.contains(':') { Client::v6(0) } else { Client::v4(0) };
        client.address.set_ip(ip.parse().unwrap());
        let mut player = Player::pending(Router::new(), client);
        player.accept();
        assert!(!player.is_steered_after_a_packet());
    }
}

#[test]
fn a_packet_that_another_loop_forwards_earns_steering() {
    for mut player in Player::each_with(|settings| settings.sizes.loops = 2) {
        player.router.loops[1].receive(player.client, b"");
        player.router.turn();
        player.router.loops[0].step_leases();
        assert_eq!(player.standing(), Standing::Leased);
    }
}

#[test]
fn one_reply_asks_for_its_frame_and_the_rest_go_through_the_kernel_until_it_shows() {
    for mut player in Player::each() {
        assert_eq!(player.reply_at_once([10, 10, 20]), [Asking, Kernel, Kernel]);
        player.router.turn();
        assert_eq!(player.reply([10, 20]), [Frame, Frame]);
    }
}

#[test]
fn a_lease_that_has_ended_is_renewed_only_through_the_kernel() {
    for mut player in Player::each() {
        for _ in 0..2 {
            player.get_both_leases();
            player.router.pass(LEASE);
            assert_eq!(player.standing(), Standing::Accepted);
        }

        // The host now drops the flow, so no datagram arrives and no frame shows.
        player.route().devices.clear();
        assert_eq!(player.reply([10, 10, 10]), [Asking, Kernel, Kernel]);
        player.router.pass(LEASE);
        assert_eq!((player.reply([10, 10]), player.standing()), ([Asking, Kernel], Standing::Accepted));
    }
}

#[test]
fn a_frame_that_is_lost_is_asked_for_again_long_before_the_lease_ends() {
    for mut player in Player::each() {
        // The first turns end the lease of index 0, which then lasts a whole round.
        player.router.pass(SWEEP);
        assert_eq!(player.reply_at_once([10, 1400, 10]), [Asking, Asking, Kernel]);
        player.router.loops[0].backend.error_queue.clear();
        player.router.pass(2 * SWEEP);
        assert_eq!(player.reply([10, 1400, 10, 1400]), [Asking, Asking, Frame, Frame]);
    }
}

#[test]
fn on_a_host_with_ipsec_a_flow_is_steered_only_once_a_reply_has_left_in_plain_form() {
    for mut player in Player::each_with(|settings| settings.ethernet.has_ipsec = true) {
        assert!(!player.is_steered_after_a_packet());
        player.get_both_leases();
        player.router.pass(LEASE);
        assert!(player.is_steered_after_a_packet(), "the proof outlasts a lease");
    }
}

#[test]
fn a_frame_from_before_a_change_earns_nothing() {
    for mut player in Player::each() {
        player.reply_at_once([10]);
        let receive_loop = &mut player.router.loops[0];
        receive_loop.ingress.end_leases_of(&Affected::all(), 0);
        receive_loop.step_leases();
        receive_loop.turn();
        assert_eq!(player.reply([10, 10]), [Asking, Frame]);
    }
}

#[test]
fn a_lease_holds_for_one_dscp_and_any_ecn() {
    for mut player in Player::each() {
        for dscp in [0, 46, 10, 0] {
            player.node.options.tos = dscp << 2 | 2;
            assert_eq!(player.reply([10]), [Asking]);
            for ecn in 0..4 {
                player.node.options.tos = dscp << 2 | ecn;
                assert_eq!(player.reply([10]), [Frame]);
            }
        }
    }
}

#[test]
fn a_frame_is_not_taken_for_that_of_a_later_reply_with_another_dscp() {
    for mut player in Player::each() {
        assert_eq!(player.reply_at_once([10]), [Asking]);
        player.node.options.tos = 46 << 2;
        assert_eq!(player.reply_at_once([10, 1400]), [Kernel, Kernel]);
        player.router.turn();
        assert_eq!(player.reply([10, 10]), [Asking, Frame]);
    }
}

#[test]
fn replies_whose_ecn_a_rule_changes_stay_with_the_kernel() {
    for mut player in Player::each() {
        player.route().ecn = Some(0);
        player.node.options.tos = 2;
        assert_eq!(player.reply([10, 10, 1400]), [Asking, Kernel, Kernel]);
    }
}

#[test]
fn a_longer_reply_asks_again_while_shorter_ones_go_on_as_frames() {
    for mut player in Player::each() {
        let fits_any_path = if player.client.address.is_ipv4() { 524 } else { 1232 };
        assert_eq!(player.reply([10, fits_any_path]), [Asking, Frame]);
        assert_eq!(player.reply_at_once([1300, 10, 1300]), [Asking, Frame, Kernel]);
        player.router.turn();
        assert_eq!(player.reply([1300, 1301, 1301, 1300]), [Frame, Asking, Frame, Frame]);

        player.announce_change();
        assert_eq!(player.reply([10, fits_any_path + 1]), [Asking, Asking]);
    }
}

#[test]
fn the_length_that_fits_outlasts_a_lease_unless_the_path_may_have_changed() {
    for mut player in Player::each() {
        assert_eq!(player.reply([1400, 1400]), [Asking, Frame]);
        player.router.pass(LEASE);
        assert_eq!(player.reply([10, 1400]), [Asking, Frame]);

        player.announce_change();
        assert_eq!(player.reply([10, 1400, 1400]), [Asking, Asking, Frame]);

        player.route().next_hop[5] ^= 1;
        player.router.pass(LEASE);
        assert_eq!(player.reply([10, 1400, 1400]), [Asking, Asking, Frame]);
    }
}

#[test]
fn replies_that_the_kernel_fragments_stay_with_it_and_short_ones_beside_them_do_not() {
    for mut player in Player::each() {
        player.route().mtu = 1300;
        assert_eq!(player.reply([1380, 1380, 10, 10, 1380]), [Asking, Kernel, Asking, Frame, Kernel]);
        assert!(player.is_steered_after_a_packet());

        player.router.pass(LEASE);
        assert_eq!(player.reply([10, 1380, 10, 1380]), [Asking, Asking, Frame, Kernel]);
        assert!(player.is_steered_after_a_packet());
    }
}

#[test]
fn replies_that_do_not_simply_leave_by_the_device_stay_with_the_kernel_for_a_lease() {
    let plain = Route::default;
    for (what, route, may_be_steered) in [
        ("another device", Route { devices: vec![OTHER_DEVICE], ..plain() }, true),
        ("a device above ours", Route { devices: vec![OTHER_DEVICE, INTERFACE], ..plain() }, true),
        ("a device beneath ours", Route { devices: vec![INTERFACE, OTHER_DEVICE], ..plain() }, true),
        ("another source", Route { source_mac: [2; 6], ..plain() }, true),
        ("a broadcast", Route { next_hop: [0xff; 6], ..plain() }, true),
        ("a multicast", Route { next_hop: [0x33, 0x33, 0, 0, 0, 1], ..plain() }, true),
        ("loopback", Route { devices: vec![LOOPBACK], ..plain() }, false),
        ("translated", Route { translated_port: Some(7000), ..plain() }, false),
        ("never shown", Route { devices: Vec::new(), ..plain() }, false),
    ] {
        for mut player in Player::each_with(|settings| settings.ethernet.last_frame = LastFrame::AtDriver) {
            *player.route() = Route { is_shown_by_driver: true, ..route.clone() };
            assert_eq!(player.reply([10, 10, 10]), [Asking, Kernel, Kernel], "{what}");
            assert_eq!(player.is_steered_after_a_packet(), may_be_steered, "{what}");

            *player.route() = Route { is_shown_by_driver: true, ..plain() };
            player.router.pass(LEASE);
            player.get_both_leases();
        }
    }
}

#[test]
fn a_reply_that_waited_in_the_devices_queue_earns_no_lease() {
    for mut player in Player::each_with(|settings| settings.ethernet.last_frame = LastFrame::AtDriver) {
        assert_eq!(player.reply_at_once([10]), [Asking]);
        let with_driver = player.router.loops[0].backend.error_queue.pop().unwrap();
        player.router.turn();

        player.router.loops[0].now += 2_000_000;
        player.router.loops[0].backend.error_queue.push(with_driver);
        player.router.turn();
        assert_eq!(player.reply([10, 10]), [Asking, Frame]);
    }
}

#[test]
fn on_a_bridge_a_lease_waits_for_the_port() {
    for mut player in Player::each_with(|settings| settings.ethernet.last_frame = LastFrame::AtLowerDevice) {
        // The bridge's rules drop the reply.
        player.route().devices = vec![INTERFACE];
        assert_eq!(player.reply([10, 10]), [Asking, Kernel]);

        player.announce_change();
        player.route().devices = vec![INTERFACE, OTHER_DEVICE];
        assert_eq!(player.reply([10, 10]), [Asking, Frame]);

        player.announce_change();
        player.route().devices = vec![OTHER_DEVICE, INTERFACE, OTHER_DEVICE];
        assert_eq!(player.reply([10, 10]), [Asking, Kernel]);
    }
}

#[test]
fn a_longer_reply_that_takes_another_device_takes_the_lease_away() {
    for mut player in Player::each() {
        player.get_both_leases();
        player.route().devices = vec![OTHER_DEVICE];
        assert_eq!(player.reply([1400, 10, 1400]), [Asking, Kernel, Kernel]);
    }
}

#[test]
fn where_the_driver_shows_frames_a_lease_waits_for_the_verdict_of_the_egress_rules() {
    for mut player in Player::each_with(|settings| settings.ethernet.last_frame = LastFrame::AtDriver) {
        player.route().is_shown_by_driver = false;
        assert_eq!(player.reply([10, 10]), [Asking, Kernel]);

        player.route().is_shown_by_driver = true;
        player.announce_change();
        player.get_both_leases();
    }
}

#[test]
fn a_flow_that_turns_out_to_be_translated_is_not_steered_again() {
    for mut player in Player::each() {
        player.route().translated_port = Some(7000);
        assert!(player.is_steered_after_a_packet(), "nothing shows the translation until there is a reply");
        player.reply([10]);
        for _ in 0..2 {
            player.router.pass(LEASE);
            assert!(!player.is_steered_after_a_packet());
        }
    }
}

#[test]
fn a_session_that_ends_leaves_no_lease_to_its_flows_next() {
    let endings: [fn(&mut Player); 4] = [
        |player| {
            player.node.close(&player.session);
            player.router.transmit();
        },
        |player| assert!(player.router.loops[0].ingress.kick(player.session.session, 0)),
        |player| player.router.pass(IDLE_TIMEOUT + SWEEP),
        |player| {
            player.router.remove(0);
            player.node = player.router.attach(0);
        },
    ];
    for end in endings {
        for mut player in Player::each() {
            player.get_both_leases();
            end(&mut player);
            assert_eq!((player.standing(), player.router.program.leases()), (Standing::Unknown, 0));

            player.router.turn();
            player.node.take();
            assert!(!player.is_steered_after_a_packet());
            assert_eq!((player.session.kind, player.reply([1])), (EventRecord::OPENED, [Kernel]));
            player.accept();
            player.get_both_leases();
        }
    }
}

#[test]
fn a_packet_that_was_steered_just_before_its_session_closed_opens_the_next() {
    for mut player in Player::each() {
        player.get_both_leases();
        player.node.close(&player.session);
        player.router.transmit();
        player.router.receive_frame(&player.client.frame(b"in the queue"));
        assert_eq!((player.node.take_one().kind, player.standing()), (EventRecord::OPENED, Standing::Pending));
    }
}

#[test]
fn what_a_closed_session_had_asked_for_is_not_given_to_its_flows_next() {
    for mut player in Player::each() {
        player.router.open(&mut player.node, player.client);
        player.reply_at_once([10]);
        let shown = std::mem::take(&mut player.router.loops[0].backend.error_queue);
        player.node.close(&player.session);
        player.router.transmit();
        player.session = player.router.open(&mut player.node, player.client);
        player.accept();

        let receive_loop = &mut player.router.loops[0];
        receive_loop.backend.error_queue = shown;
        receive_loop.turn();
        receive_loop.step_leases();
        assert_eq!((player.standing(), player.reply([10])), (Standing::Accepted, [Asking]));
    }
}

#[test]
fn a_lease_is_not_inherited_with_an_index() {
    let mut player = Player::pending(Router::with(|settings| settings.sizes.max_sessions = 1), Client::v4(0));
    for _ in 0..player.node.welcome.session_indices + 2 {
        player.accept();
        player.get_both_leases();
        assert_eq!(player.reply([1400, 1400]), [Asking, Frame]);
        player.node.close(&player.session);
        player.router.transmit();
        assert!(!player.is_steered_after_a_packet());
    }
}

#[test]
fn a_session_that_roams_leaves_its_leases_at_its_old_address() {
    for [old, new] in [[Client::v4(0), Client::v6(0)], [Client::v6(0), Client::v4(0)], [Client::v4(0), Client::v4(1)]] {
        let (mut router, mut node) = Router::with_token();
        let session = router.connect_leased(&mut node, old);

        assert_eq!(router.open(&mut node, new).kind, EventRecord::ROAMED);
        router.loops[0].step_leases();
        assert_eq!(
            [old, new].map(|client| router.program.standing(client.flow())),
            [Standing::Leased, Standing::Unknown]
        );

        let confirm = Command {
            kind: Command::CONFIRM,
            session: session.session.to_bits(),
            peer_ip: new.flow().peer_ip.0,
            peer_port: new.address.port(),
            ..Zeroable::zeroed()
        };
        node.try_push_command(0, confirm);
        router.turn();
        router.loops[0].step_leases();
        assert_eq!(
            [old, new].map(|client| router.program.standing(client.flow())),
            [Standing::Unknown, Standing::Accepted]
        );

        let mut player = Player { router, node, client: new, session };
        player.get_both_leases();
        assert_eq!((player.reply([1400]), player.router.program.leases()), ([Asking], 1));
    }
}

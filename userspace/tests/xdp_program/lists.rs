//! The lists in the program: rules for one port, and packets whose ports are hard to find.

use std::net::IpAddr;
use std::time::Instant;

use net64_abi::guard::{Refusal, Rule};
use net64_abi::packet::Ip;
use net64_abi::xdp::EVERY_PORT;
use net64_harness::{Client, PORT};

use crate::frame::{Edit, IP, UDP_V4, UDP_V6};
use crate::guard::GuardedRouter;
use crate::kernel::Verdict::{self, Drop, Pass};
use crate::kernel::verdict;

const OTHER_PORT: u16 = 53;

/// Makes a router that denies one client, for `port`.
fn denying(client: Client, port: u16) -> Option<GuardedRouter> {
    let mut guarded = GuardedRouter::new(|_| {})?;
    guarded.program.set_rule(client.address.ip().into(), 128, port, Some(Rule::Deny)).unwrap();
    guarded.router.engine.set_has_rules(true);
    Some(guarded)
}

/// Builds the fragment with this index of a datagram that has more.
fn fragment(client: Client, identification: u16, index: u16) -> Vec<u8> {
    let frame = client.frame(&[0; 64]);
    if client.address.is_ipv4() {
        return frame.with_u16(IP + 4, identification).with_u16(IP + 6, 0x2000 | (9 * index));
    }
    let header = [17, 0, 0, 0, 0, 0, 0, 0].to_vec().with_u16(2, (9 * index) << 3 | 1).with_u16(6, identification);
    frame.with(IP + 6, &[44]).with_inserted(UDP_V6, &header)
}

/// Adds IP options to a frame, or a chain of extension headers in front of any that it has.
fn with_options(frame: Vec<u8>) -> Vec<u8> {
    if frame[IP] == 0x45 {
        return frame.with(IP, &[0x48]).with_inserted(UDP_V4, &[1; 12]);
    }
    let header = |next, units: u8| [vec![next, units], vec![0; 6 + 8 * usize::from(units)]].concat();
    let chain = [header(60, 0), header(43, 30), header(frame[IP + 6], 2)].concat();
    frame.with(IP + 6, &[0]).with_inserted(UDP_V6, &chain)
}

#[test]
fn of_two_rules_the_narrower_decides_and_then_the_one_for_the_port() {
    let client = Client::v4(0);
    let ip = Ip::from(client.address.ip());
    let Some(mut guarded) = denying(client, OTHER_PORT) else { return };
    let mut verdict_after = |prefix, bits, port, rule| {
        guarded.program.set_rule(prefix, bits, port, Some(rule)).unwrap();
        guarded.verdict(client)
    };
    assert_eq!(verdict_after(IpAddr::from([0_u16; 8]).into(), 0, EVERY_PORT, Rule::Deny), Pass, "that is for IPv6");
    assert_eq!(verdict_after(ip, 112, PORT, Rule::Deny), Drop);
    assert_eq!(verdict_after(ip, 120, EVERY_PORT, Rule::Metered), Pass);
    assert_eq!(verdict_after(ip, 120, PORT, Rule::Deny), Drop);
}

#[test]
fn options_and_extension_headers_hide_no_denied_datagram() {
    for make in [Client::v4, Client::v6] {
        let client = make(0);
        let Some(guarded) = denying(client, EVERY_PORT) else { return };
        let verdict = |client: Client| verdict(&guarded.program, &with_options(client.frame(b"hello")));
        let forwarded = Client { server: (make(9).address.ip(), PORT).into(), ..client };
        assert_eq!([client, make(1), client.on_port(OTHER_PORT), forwarded].map(verdict), [Drop, Pass, Pass, Pass]);
        assert_eq!(guarded.program.drops(Refusal::Denied), 1);
    }
}

#[test]
fn later_fragments_share_the_fate_of_their_first() {
    for (client, port) in Client::of_each_family().into_iter().flat_map(|client| [(client, PORT), (client, EVERY_PORT)])
    {
        let Some(guarded) = denying(client, port) else { return };
        for identification in 0..100 {
            let dress = if identification % 2 == 0 { with_options } else { std::convert::identity };
            for (client, expected) in [(client, Drop), (client.on_port(OTHER_PORT), Pass)] {
                let verdict = |index| verdict(&guarded.program, &dress(fragment(client, identification, index)));
                assert_eq!([0, 1, 2].map(verdict), [expected; 3]);
            }
        }
        assert_eq!(guarded.program.drops(Refusal::Denied), 100, "a datagram is counted once");
    }
}

#[test]
fn fragments_that_come_early_pass_until_too_many_have_had_no_first() {
    for make in [Client::v4, Client::v6] {
        let client = make(0);
        let Some(guarded) = denying(client, EVERY_PORT) else { return };
        let verdict = |frame: Vec<u8>| -> Verdict { verdict(&guarded.program, &frame) };
        for identification in 0..20 {
            let reversed = (0..45).rev().map(|index| fragment(client.on_port(OTHER_PORT), identification, index));
            assert!(reversed.map(verdict).all(|verdict| verdict == Pass));
        }

        let start = Instant::now();
        let passed = (100..1100).filter(|&number| verdict(fragment(client, number, 1)) == Pass).count();
        assert!((64..=65 + (8.0 * start.elapsed().as_secs_f64()) as usize).contains(&passed), "{passed}");

        // Meanwhile the fragments of other sources, of other protocols and of datagrams in order all pass.
        let protocol_at = if client.address.is_ipv4() { IP + 9 } else { UDP_V6 };
        for number in 2000..2100 {
            assert_eq!(verdict(fragment(make(1), number, 1)), Pass);
            assert_eq!(verdict(fragment(client, number, 1).with(protocol_at, &[6])), Pass);
            assert_eq!([0, 1].map(|index| verdict(fragment(client.on_port(OTHER_PORT), number, index))), [Pass; 2]);
        }
    }
}

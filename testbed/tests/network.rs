//! Namespaces and the veth pair between them.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;
use std::{fs, panic};

use net64_testbed::{Namespace, Network, Process, privileged};
use net64_userspace::interface::Interface;

fn current_namespace() -> String {
    fs::read_link("/proc/thread-self/ns/net").unwrap().display().to_string()
}

#[test]
fn the_first_datagram_crosses_a_new_network_in_both_families() {
    if !privileged("a veth pair") {
        return;
    }
    let Network { server, client } = Network::new(1).unwrap();
    for (to, from) in [(IpAddr::V6(server.ipv6), IpAddr::V6(client.ipv6)), (server.ipv4.into(), client.ipv4.into())] {
        let receiver = server.namespace.run(|| UdpSocket::bind((to, 7777))).unwrap();
        let sender = client.namespace.run(|| UdpSocket::bind((from, 0))).unwrap();
        receiver.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        sender.send_to(b"hello", (to, 7777)).unwrap();
        assert_eq!(receiver.recv_from(&mut [0; 16]).unwrap(), (5, sender.local_addr().unwrap()));
    }
}

#[test]
fn each_host_is_as_it_describes_itself() {
    if !privileged("a veth pair") {
        return;
    }
    let network = Network::new(3).unwrap();
    for host in [&network.server, &network.client] {
        host.namespace.run(|| {
            let interface = Interface::by_name(&host.iface).unwrap();
            assert_eq!((interface.mac, interface.mtu, interface.up), (Some(host.mac), 1500, true));
            assert_eq!(interface.rx_queues(), 3);
            assert!(interface.addresses.contains(&host.ipv4.into()) && interface.addresses.contains(&host.ipv6.into()));
        });
    }
}

#[test]
fn namespaces_do_not_share_ports_or_interfaces() {
    if !privileged("namespaces") {
        return;
    }
    let network = Network::new(1).unwrap();
    let other = Namespace::new().unwrap();
    let bind = || UdpSocket::bind("127.0.0.1:7777");
    let _held = network.server.namespace.run(bind).unwrap();
    assert_eq!(network.server.namespace.run(bind).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert!(other.run(bind).is_ok());
    assert!(other.run(|| Interface::by_name(&network.server.iface)).is_err());
}

#[test]
fn a_command_starts_inside_while_its_caller_stays_outside() {
    if !privileged("namespaces") {
        return;
    }
    let outside = current_namespace();
    let namespace = Namespace::new().unwrap();
    let inside = namespace.run(current_namespace);
    let mut command = namespace.command("readlink");
    command.arg("/proc/self/ns/net");
    let process = Process::spawn(command).unwrap();
    assert!(process.wait_for_exit().unwrap().success());
    assert_eq!(process.output().trim(), inside);
    assert_ne!(inside, outside);
    assert_eq!(current_namespace(), outside);
}

#[test]
fn a_panic_inside_reaches_the_caller() {
    if !privileged("namespaces") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let payload = panic::catch_unwind(|| namespace.run(|| panic!("inside"))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"inside"));
}

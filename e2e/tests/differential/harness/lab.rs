//! The private hosts on which one run of a scenario takes place.
//!
//! | address | IPv4 | IPv6 | whose |
//! |---|---|---|---|
//! | `near(1)` | 192.0.2.1 | 2001:db8::1 | The server's host |
//! | `near(2)` | 192.0.2.2 | 2001:db8::2 | The clients' host, on the same link |
//! | `near(99)` | 192.0.2.99 | 2001:db8::99 | The witness, which sends markers from the clients' host |
//! | `far(n)` | 198.51.100.n | 2001:db8:1::n | Whatever a scenario adds beyond that link |

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};

use net64_e2e::{Sandbox, guest, succeed};
use net64_testbed::{Host, Namespace, Network};

use super::craft::Datagram;
use super::wire::Wire;
use super::{Client, Kind, Server};

/// The server's port.
pub const PORT: u16 = 7777;
/// The last part of the witness's address.
pub(super) const WITNESS: u8 = 99;
/// Clients' ports count up from here, so that each run has the same ones.
const FIRST_CLIENT_PORT: u16 = 20_000;
/// The most queues that the server's interface can be given.
const MAX_QUEUES: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

/// The server's host and the clients' host, for one kind of server and one family.
pub struct Lab {
    pub family: Family,
    pub kind: Kind,
    pub(super) sandbox: Sandbox,
    pub(super) wire: Wire,
    /// The server's interface, which a router serves.
    iface: Cell<&'static str>,
    next_port: Cell<u16>,
    queues: Cell<u32>,
}

impl Lab {
    pub(super) fn new(family: Family, kind: Kind) -> Self {
        let network = if guest::is_guest() { guest::network() } else { Network::new(MAX_QUEUES + 1).unwrap() };
        let wire = Wire::open(&network.client);
        let sandbox = Sandbox::new(Some(network));
        let lab = Self {
            family,
            kind,
            sandbox,
            wire,
            iface: "server0".into(),
            next_port: FIRST_CLIENT_PORT.into(),
            queues: 1.into(),
        };
        if !guest::is_guest() {
            lab.set_queues(1);
        }

        // A new namespace inherits the machine's reverse-path filter.
        let no_filter = "for filter in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $filter; done";
        lab.on_server(no_filter);
        lab.on_client(&format!("{no_filter}; ip address add $witness/$bits dev client0 $nodad"));
        if kind == Kind::XdpGeneric {
            // Generic mode leaves every packet with an unfinished checksum to the kernel.
            lab.on_client("ethtool -K client0 tx off");
        }
        lab
    }

    /// Gives the server's interface this many queues. A router gets a receive loop for each.
    pub fn set_queues(&self, queues: u32) {
        // If its peer has more queues, veth refuses native mode.
        let peers = queues + u32::from(self.kind == Kind::XdpGeneric);
        self.on_server(&format!("ethtool -L server0 rx {queues} tx {queues}"));
        self.on_client(&format!("ethtool -L client0 rx {peers} tx {peers}"));
        self.queues.set(queues);
    }

    pub(super) fn queues(&self) -> u32 {
        self.queues.get()
    }

    /// Moves a host's addresses to an interface that lies on top of its own. A router then serves that interface.
    pub fn move_addresses(&self, host: &Host, upper: &'static str) {
        let is_server = host.mac == self.server().mac;
        let addresses = if is_server { "$server" } else { "$client $witness" };
        let lower = &host.iface;
        self.run(
            &host.namespace,
            &format!(
                "ip address flush dev {lower}
                echo 0 > /proc/sys/net/ipv6/conf/{upper}/accept_dad
                ip link set {upper} up
                for address in {addresses}; do ip address add $address/$bits dev {upper} $nodad; done"
            ),
        );
        if is_server {
            self.iface.set(upper);
        }
    }

    pub(super) fn iface(&self) -> &'static str {
        self.iface.get()
    }

    /// Starts the server. A router has `--iface`, and the default limits on traffic.
    pub fn serve(&self) -> Server<'_> {
        self.serve_with("")
    }

    /// Starts the server, with more flags for a router.
    pub fn serve_with(&self, flags: &str) -> Server<'_> {
        Server::new(self, self.kind.start(self, flags))
    }

    /// Returns the server's host.
    pub fn server(&self) -> &Host {
        self.sandbox.server()
    }

    /// Returns the clients' host.
    pub fn clients(&self) -> &Host {
        self.sandbox.client_host()
    }

    /// Returns the first value over IPv4, and the second over IPv6.
    pub fn pick<T>(&self, ipv4: T, ipv6: T) -> T {
        match self.family {
            Family::Ipv4 => ipv4,
            Family::Ipv6 => ipv6,
        }
    }

    /// Returns an address on the link between the two hosts.
    pub fn near(&self, number: u8) -> IpAddr {
        format!("{}{number}", self.near_prefix()).parse().unwrap()
    }

    /// Returns an address of a second subnet.
    pub fn far(&self, number: u8) -> IpAddr {
        format!("{}{number}", self.far_prefix()).parse().unwrap()
    }

    pub fn wildcard(&self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// Returns the index of a host's interface, which is the scope of its link-local addresses.
    pub fn scope(&self, host: &Host) -> u32 {
        host.namespace.run(|| nix::net::if_::if_nametoindex(host.iface.as_str())).unwrap()
    }

    fn near_prefix(&self) -> &'static str {
        self.pick("192.0.2.", "2001:db8::")
    }

    fn far_prefix(&self) -> &'static str {
        self.pick("198.51.100.", "2001:db8:1::")
    }

    /// Opens a client on the link, with a new port.
    pub fn client(&self) -> Client {
        self.client_on(&self.clients().namespace, self.near(2))
    }

    /// Opens a client at `far(7)`, to which the clients' host is the gateway. The server's host has no route to it yet.
    pub fn far_client(&self) -> Client {
        self.on_client("ip address replace ${far}7 dev lo $nodad");
        self.client_on(&self.clients().namespace, self.far(7))
    }

    /// Opens a client on any host and address, with a new port.
    pub fn client_on(&self, host: &Namespace, ip: IpAddr) -> Client {
        let port = self.next_port.replace(self.next_port.get() + 1);
        Client::bind(host, SocketAddr::new(ip, port), SocketAddr::new(self.near(1), PORT))
    }

    /// Returns an ordinary datagram of a client's flow, which can be changed and then [sent](Self::send).
    pub fn craft(&self, client: &Client) -> Datagram {
        Datagram::new(self.clients().mac, client.address(), self.server().mac, client.target)
    }

    /// Puts a crafted datagram on the link.
    pub fn send(&self, datagram: &Datagram) {
        self.wire.send(datagram);
    }

    /// Makes a third host at `far(2)`, on a link with this MTU to one of the two. That one is its gateway,
    /// at `far(1)`.
    pub fn add_host_behind(&self, gateway: &Host, mtu: u32) -> Namespace {
        let host = Namespace::new().unwrap();
        let forwarding = self.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding");
        self.run(&gateway.namespace, &format!("echo 1 > /proc/sys/net/{forwarding}"));
        self.add_link("far0", mtu, [(&gateway.namespace, self.far(1)), (&host, self.far(2))]);
        self.run(&host, "ip route add default via ${far}1");

        let (other, via) = if gateway.mac == self.server().mac { (self.clients(), 1) } else { (self.server(), 2) };
        self.run(&other.namespace, &format!("ip route add ${{far}}0/$bits via ${{near}}{via}"));
        host
    }

    /// Joins two hosts by a veth pair whose ends have one name and these addresses, and waits until it carries packets.
    pub fn add_link(&self, name: &str, mtu: u32, ends: [(&Namespace, IpAddr); 2]) {
        let [(first, _), (second, second_ip)] = ends;
        let peer = format!("/proc/{}/fd/{}", process::id(), second.as_fd().as_raw_fd());
        self.run(first, &format!("ip link add {name} type veth peer name {name} netns {peer}"));
        for (host, ip) in ends {
            self.run(
                host,
                &format!(
                    "echo 0 > /proc/sys/net/ipv6/conf/{name}/accept_dad
                    ip address add {ip}/$bits dev {name} $nodad
                    ip link set {name} mtu {mtu} up"
                ),
            );
        }
        self.run(first, &format!("ping -n -c 1 -i 0.05 -w 60 {second_ip}"));
    }

    /// Runs [a script](Self::run) on the server's host.
    #[track_caller]
    pub fn on_server(&self, script: &str) -> String {
        self.run(&self.server().namespace, script)
    }

    /// Runs [a script](Self::run) on the clients' host.
    #[track_caller]
    pub fn on_client(&self, script: &str) -> String {
        self.run(&self.clients().namespace, script)
    }

    /// Runs shell commands, all of which must succeed, and returns their output. Variables make one script serve both
    /// families:
    ///
    /// | variable | over IPv4 | over IPv6 |
    /// |---|---|---|
    /// | `$server`, `$client`, `$witness` | Their addresses | Their addresses |
    /// | `${near}5`, `${far}5` | `near(5)`, `far(5)` | `near(5)`, `far(5)` |
    /// | `$bits`, a subnet's prefix length | 24 | 64 |
    /// | `$ip`, for `nft` | `ip` | `ip6` |
    /// | `$family`, for `ip` | `-4` | `-6` |
    /// | `$nodad`, for `ip address add` | | `nodad` |
    /// | `$udp`, for `ip` on a host with no `/etc/protocols` | 17 | 17 |
    /// | `$iface` | The server's interface | The server's interface |
    #[track_caller]
    pub fn run(&self, host: &Namespace, script: &str) -> String {
        let mut shell = Command::new("sh");
        for (name, number) in [("server", 1), ("client", 2), ("witness", WITNESS)] {
            shell.env(name, self.near(number).to_string());
        }
        shell.envs([
            ("near", self.near_prefix()),
            ("far", self.far_prefix()),
            ("bits", self.pick("24", "64")),
            ("ip", self.pick("ip", "ip6")),
            ("family", self.pick("-4", "-6")),
            ("nodad", self.pick("", "nodad")),
            ("udp", "17"),
            ("iface", self.iface()),
        ]);
        // `Namespace::command` would fork, which is slow in a process with this many threads.
        host.run(|| succeed(shell.args(["-ec", script])))
    }
}

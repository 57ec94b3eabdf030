//! The kernel socket's server, in a process of its own under `net64 exec`. It makes each call that it is sent.

use std::env;
use std::io::{Read, Write};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use net64_e2e::{TEST_TIMEOUT, until};
use net64_router::status::{PortState, Status};
use net64_testbed::{Process, wait_until};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;
use super::kernel_socket::KernelSocket;
use super::router::Router;
use super::seen::{Heard, Payload};
use super::{Lab, PORT};

/// Addresses go as text, which keeps their scopes.
#[derive(Serialize, Deserialize)]
struct Datagram {
    peer: String,
    local: String,
    tos: u8,
    payload: Vec<u8>,
}

impl Datagram {
    fn new(peer: SocketAddr, local: SocketAddr, tos: u8, payload: &[u8]) -> Self {
        Self { peer: peer.to_string(), local: local.to_string(), tos, payload: payload.to_vec() }
    }

    fn heard(self) -> Heard {
        let Self { peer, local, tos, payload } = self;
        Heard { peer: peer.parse().unwrap(), local: local.parse().unwrap(), tos, payload: Payload(payload) }
    }
}

#[derive(Serialize, Deserialize)]
enum Call {
    Recv(Duration),
    Reply(Datagram),
    SendTo(Datagram),
    /// Asks the kernel itself whether the program's own socket holds a datagram.
    IsSocketReadable,
}

fn write(stream: &mut UnixStream, message: &impl Serialize) {
    let bytes = postcard::to_stdvec(message).unwrap();
    stream.write_all(&[&bytes.len().to_ne_bytes()[..], &bytes].concat()).unwrap();
}

fn read<T: DeserializeOwned>(stream: &mut UnixStream) -> Option<T> {
    let mut len = [0; _];
    stream.read_exact(&mut len).ok()?;
    let mut bytes = vec![0; usize::from_ne_bytes(len)];
    stream.read_exact(&mut bytes).ok()?;
    postcard::from_bytes(&bytes).ok()
}

pub struct Preloaded {
    calls: UnixStream,
    process: Process,
    router: Router,
}

impl Preloaded {
    pub fn start(lab: &Lab, router: Router) -> Self {
        let path = lab.sandbox.path("calls");
        let mut command = lab.sandbox.net64(["exec", "--"]);
        command.arg(env::current_exe().unwrap()).args([
            "--ignored",
            "--exact",
            "harness::preloaded::serve",
            "--nocapture",
        ]);
        command.env("CALLS", &path).env("ADDRESS", SocketAddr::new(lab.wildcard(), PORT).to_string());
        let process = Process::spawn(command).unwrap();

        let calls = wait_until("the server", || UnixStream::connect(&path).ok()).unwrap();
        calls.set_read_timeout(Some(2 * TEST_TIMEOUT)).unwrap();
        let mut server = Self { calls, process, router };
        assert_eq!(server.recv(Duration::from_millis(1)), None);
        until("the router to take the port", || server.router.status().by_port[0].state == PortState::Serving);
        server
    }

    fn call<T: DeserializeOwned>(&mut self, call: Call) -> T {
        write(&mut self.calls, &call);
        read(&mut self.calls).unwrap_or_else(|| panic!("the server has gone: {}", self.process.output()))
    }
}

impl Endpoint for Preloaded {
    fn recv(&mut self, timeout: Duration) -> Option<Heard> {
        self.call::<Option<Datagram>>(Call::Recv(timeout)).map(Datagram::heard)
    }

    fn reply(&mut self, request: &Heard, payload: &[u8], tos: u8) {
        self.call(Call::Reply(Datagram::new(request.peer, request.local, tos, payload)))
    }

    fn send_to(&mut self, peer: SocketAddr, payload: &[u8]) {
        self.call(Call::SendTo(Datagram::new(peer, peer, 0, payload)))
    }

    /// A broadcast comes to the program's own socket, where the library finds it only once a thread has been woken.
    fn has_bypassed_datagram(&mut self) -> bool {
        self.call(Call::IsSocketReadable)
    }

    fn status(&self) -> Option<Status> {
        Some(self.router.status())
    }

    fn while_frozen(&self, action: &mut dyn FnMut()) {
        self.router.while_frozen(action);
    }
}

#[test]
#[ignore = "the other tests start it as a process"]
fn serve() {
    let (Ok(path), Ok(address)) = (env::var("CALLS"), env::var("ADDRESS")) else { return };
    let socket = UdpSocket::bind(address).unwrap();
    let own = socket.try_clone().unwrap();
    let mut socket = KernelSocket::new(socket);
    let (mut calls, _) = UnixListener::bind(path).unwrap().accept().unwrap();
    while let Some(call) = read(&mut calls) {
        match call {
            Call::Recv(timeout) => {
                let heard = socket.recv(timeout);
                write(
                    &mut calls,
                    &heard.map(|heard| Datagram::new(heard.peer, heard.local, heard.tos, &heard.payload.0)),
                );
            }
            Call::Reply(reply) => {
                let reply = reply.heard();
                socket.reply(&reply, &reply.payload.0, reply.tos);
                write(&mut calls, &());
            }
            Call::SendTo(Datagram { peer, payload, .. }) => {
                socket.send_to(peer.parse().unwrap(), &payload);
                write(&mut calls, &());
            }
            // `rustix` makes its system calls past the library.
            Call::IsSocketReadable => write(&mut calls, &(rustix::io::ioctl_fionread(&own).unwrap() > 0)),
        }
    }
}

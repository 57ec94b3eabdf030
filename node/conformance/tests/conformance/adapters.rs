//! Each adapter, with its library's own client on a plain socket.

use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::udp::{RecvMeta, Transmit};
use renet::{ConnectionConfig, DefaultChannel, RenetClient, RenetServer};
use renet_netcode::{ClientAuthentication, NetcodeClientTransport, ServerAuthentication, ServerConfig};
use rusty_enet::{Event, HostSettings, Packet};

use crate::place::{Place, bind, until};
use crate::socket::block_on;

everywhere!(renet_echoes, enet_echoes, quinn_echoes);

/// It takes several datagrams.
const MESSAGE: [u8; 10_000] = [64; _];

/// A resource of Bevy's must be so.
fn can_be_shared<T: Send + Sync>(value: T) -> T {
    value
}

fn renet_echoes(place: &Place) {
    let (server_addr, step) = (place.address(), Duration::from_millis(1));
    let config = ServerConfig {
        current_time: Duration::ZERO,
        max_clients: 1,
        protocol_id: 0,
        public_addresses: vec![server_addr],
        authentication: ServerAuthentication::Unsecure,
    };
    let mut transport = can_be_shared(net64_renet::ServerTransport::new(config, place.node()).unwrap());
    let mut server = RenetServer::new(ConnectionConfig::default());
    let login = ClientAuthentication::Unsecure { protocol_id: 0, client_id: 1, server_addr, user_data: None };
    let mut link = NetcodeClientTransport::new(Duration::ZERO, login, bind(Ipv4Addr::LOCALHOST)).unwrap();
    let mut client = RenetClient::new(ConnectionConfig::default());
    client.send_message(DefaultChannel::ReliableOrdered, MESSAGE.to_vec());

    let echo = until("the echo", || {
        client.update(step);
        link.update(step, &mut client).unwrap();
        if client.is_connected() {
            link.send_packets(&mut client).unwrap();
        }
        server.update(step);
        transport.update(step, &mut server).unwrap();
        if let Some(message) = server.receive_message(1, DefaultChannel::ReliableOrdered) {
            server.send_message(1, DefaultChannel::ReliableOrdered, message);
        }
        transport.send_packets(&mut server);
        client.receive_message(DefaultChannel::ReliableOrdered)
    });
    assert!(echo[..] == MESSAGE);
}

fn enet_echoes(place: &Place) {
    let settings = || HostSettings { peer_limit: 1, ..Default::default() };
    let mut server = net64_enet::Host::new(place.node(), settings()).unwrap();
    let mut client = rusty_enet::Host::new(bind(Ipv4Addr::LOCALHOST), settings()).unwrap();
    client.connect(place.address(), 1, 0).unwrap();

    let echo = until("the echo", || {
        if let Some(Event::Receive { peer, packet, .. }) = server.service().unwrap() {
            peer.send(0, &packet).unwrap();
        }
        match client.service().unwrap()? {
            Event::Connect { peer, .. } => peer.send(0, &Packet::reliable(&MESSAGE[..])).map(|()| None).unwrap(),
            Event::Receive { packet, .. } => Some(packet),
            Event::Disconnect { .. } => panic!("disconnected"),
        }
    });
    assert!(echo.data() == MESSAGE);
}

fn quinn_echoes(place: &Place) {
    let identity = rcgen::generate_simple_self_signed(["server.test".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = quinn::ServerConfig::with_single_cert(vec![identity.cert.der().clone()], key.into()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let trust = quinn::ClientConfig::with_root_certificates(Arc::new(roots)).unwrap();

    let echo = block_on(async {
        let server =
            net64_quinn::Transport::attach(place.node()).unwrap().endpoint(Default::default(), config).unwrap();
        tokio::spawn(async move {
            let connection = server.accept().await.unwrap().await.unwrap();
            let (mut send, mut receive) = connection.accept_bi().await.unwrap();
            send.write_all(&receive.read_to_end(MESSAGE.len()).await.unwrap()).await.unwrap();
            send.finish().unwrap();
            connection.closed().await;
        });
        let socket = Arc::new(PlainSocket(tokio::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap()));
        let runtime = Arc::new(quinn::TokioRuntime);
        let client = quinn::Endpoint::new_with_abstract_socket(Default::default(), None, socket, runtime).unwrap();
        let connection = client.connect_with(trust, place.address(), "server.test").unwrap().await.unwrap();
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        send.write_all(&MESSAGE).await.unwrap();
        send.finish().unwrap();
        receive.read_to_end(MESSAGE.len()).await.unwrap()
    });
    assert!(echo == MESSAGE);
}

/// A socket for quinn's client. Quinn's own asks for options that Wine does not have.
#[derive(Debug)]
struct PlainSocket(tokio::net::UdpSocket);

#[derive(Debug)]
struct Writable(Arc<PlainSocket>);

impl quinn::UdpPoller for Writable {
    fn poll_writable(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.0.poll_send_ready(context)
    }
}

impl quinn::AsyncUdpSocket for PlainSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn quinn::UdpPoller>> {
        Box::pin(Writable(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.0.try_send_to(transmit.contents, transmit.destination).map(drop)
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut buffer = tokio::io::ReadBuf::new(&mut buffers[0]);
        self.0.poll_recv_from(context, &mut buffer).map_ok(|addr| {
            let len = buffer.filled().len();
            metas[0] = RecvMeta { addr, len, stride: len, ..Default::default() };
            1
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

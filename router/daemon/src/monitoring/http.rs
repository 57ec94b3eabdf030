//! Enough of an HTTP server for scrapes and probes: one GET for each connection, and no caller can hold up another.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::sys::PollSet;

/// The most connections at once. With more, the oldest makes way.
const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

/// How long a caller has to send its request and read the answer.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// The pause after a failure to accept, as when the router is out of descriptors. The caller is still there, so without
/// one the server would be back at once.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Response {
    code: u16,
    content_type: &'static str,
    body: String,
}

impl Response {
    pub(super) fn ok(content_type: &'static str, body: String) -> Self {
        Self { code: 200, content_type, body }
    }

    /// Makes a response of one line of plain text.
    pub(super) fn text(code: u16, line: &str) -> Self {
        Self { code, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }

    fn to_bytes(&self, with_body: bool) -> Vec<u8> {
        let Self { code, content_type, body } = self;
        let reason = match code {
            200 => "OK",
            404 => "Not Found",
            405 => "Method Not Allowed",
            503 => "Service Unavailable",
            _ => "Bad Request",
        };
        let length = body.len();
        let body = if with_body { body } else { "" };
        let headers = format!(
            "Content-Type: {content_type}\r\nContent-Length: {length}\r\nAllow: GET, HEAD\r\nConnection: close"
        );
        format!("HTTP/1.1 {code} {reason}\r\n{headers}\r\n\r\n{body}").into_bytes()
    }
}

struct Connection {
    /// Names the connection in a wait. No two have the same.
    id: u64,
    stream: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    /// What has yet to be written, once the request has all come.
    response: Option<VecDeque<u8>>,
}

impl Connection {
    /// Returns what the connection waits for.
    fn interest(&self) -> PollFlags {
        if self.response.is_some() { PollFlags::OUT } else { PollFlags::IN }
    }

    /// Reads the request and writes the response, until that is done or the socket would block.
    fn advance(&mut self, get: &mut impl FnMut(&str) -> Response) -> io::Result<()> {
        while self.response.is_none() {
            let mut bytes = [0; 1024];
            match self.stream.read(&mut bytes)? {
                0 => return Ok(()),
                len => self.request.extend(&bytes[..len]),
            }
            self.response = respond(&self.request, get).map(Into::into);
        }

        while let Some(response) = &mut self.response
            && !response.is_empty()
        {
            let written = self.stream.write(response.as_slices().0)?;
            response.drain(..written);
        }
        Ok(())
    }
}

/// Returns the response to the bytes of a request, or `None` if there are more to come.
fn respond(bytes: &[u8], get: &mut impl FnMut(&str) -> Response) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let response = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(_) => Response::text(400, "that is no HTTP request, or is too long"),
        Ok(_) if matches!(request.method, Some("GET" | "HEAD")) => get(request.path?),
        Ok(_) => Response::text(405, "use GET"),
    };
    Some(response.to_bytes(request.method != Some("HEAD")))
}

/// What a wait has found ready.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Token {
    Stop,
    Listener,
    Connection(u64),
}

/// Answers with `get`, which is given each request's target, until `stop` is readable.
pub(super) fn serve(listener: &TcpListener, stop: &UnixStream, mut get: impl FnMut(&str) -> Response) {
    let mut connections = VecDeque::new();
    let mut next_id = 0;
    loop {
        let ready = wait(listener, stop, &connections);
        if ready.contains(&Token::Stop) {
            return;
        }

        connections.retain_mut(|connection| {
            if ready.contains(&Token::Connection(connection.id)) {
                match connection.advance(&mut get) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Ok(()) | Err(_) => return false,
                }
            }
            Instant::now() < connection.deadline
        });

        if ready.contains(&Token::Listener)
            && let Some(stream) = accept(listener)
        {
            if connections.len() == MAX_CONNECTIONS {
                connections.pop_front();
            }
            let deadline = Instant::now() + CONNECTION_TIMEOUT;
            connections.push_back(Connection { id: next_id, stream, deadline, request: Vec::new(), response: None });
            next_id += 1;
        }
    }
}

fn wait(listener: &TcpListener, stop: &UnixStream, connections: &VecDeque<Connection>) -> Vec<Token> {
    let mut set = PollSet::new();
    set.watch(stop.as_fd(), PollFlags::IN, Token::Stop);
    set.watch(listener.as_fd(), PollFlags::IN, Token::Listener);
    for connection in connections {
        set.watch(connection.stream.as_fd(), connection.interest(), Token::Connection(connection.id));
        set.wake_by(connection.deadline);
    }
    set.wait().unwrap_or_default()
}

fn accept(listener: &TcpListener) -> Option<TcpStream> {
    match listener.accept() {
        Ok((stream, _)) => {
            stream.set_nonblocking(true).ok()?;
            Some(stream)
        }
        Err(error) => {
            if error.kind() != ErrorKind::WouldBlock {
                std::thread::sleep(ACCEPT_RETRY_INTERVAL);
            }
            None
        }
    }
}

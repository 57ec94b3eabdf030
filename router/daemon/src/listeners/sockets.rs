//! All of a router's listening sockets, and the lock that gives it the right to their paths.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, anyhow};
use net64_attach::handshake;
use rustix::net::SocketType;
use tracing::warn;

use super::control_path::ControlPath;
use super::listener::Listener;
use super::lock::Lock;
use crate::config::Config;
use crate::monitoring::listen_for_http;
use crate::privileges::Account;
use crate::protocol::channel::Channel;
use crate::protocol::connect::admin_path;
use crate::sys::Caller;
use crate::users::Users;

/// The pause after a failure to accept. The caller is still there, so without one the router would be back at once.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Which of the two control sockets is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Node,
    Admin,
}

/// The descriptors that a running router shares with the one that takes over.
pub(crate) struct SharedListeners {
    pub(crate) lock: File,
    pub(crate) metrics: Option<TcpListener>,
}

pub(crate) struct Listeners {
    control: ControlPath,
    nodes: Listener,
    admin: Listener,
    metrics: Option<TcpListener>,
    /// Dropped last, so that no other router can start while the sockets are being removed.
    lock: Lock,
}

impl Listeners {
    /// Takes the control path and listens there, or returns `None` if another router has the path. `account` is the one
    /// that the router is about to become, if any.
    pub(crate) fn open(
        config: &Config,
        control: &ControlPath,
        users: &Users,
        account: Option<Account>,
    ) -> Result<Option<Self>> {
        let Some(lock) = Lock::take(control)? else { return Ok(None) };
        if let Some(account) = account {
            control.give_folder_to(account);
        }

        let mut listeners = Self::listen(config, control, users, lock, None)?;
        listeners.publish()?;
        Ok(Some(listeners))
    }

    /// Listens beside a running router. The sockets stay under other names until they are [published](Self::publish).
    pub(crate) fn open_beside(
        config: &Config,
        control: &ControlPath,
        users: &Users,
        shared: SharedListeners,
    ) -> Result<Self> {
        Self::listen(config, control, users, Lock::shared(control, shared.lock), shared.metrics)
    }

    fn listen(
        config: &Config,
        control: &ControlPath,
        users: &Users,
        lock: Lock,
        old_metrics: Option<TcpListener>,
    ) -> Result<Self> {
        let metrics = config.metrics.map(|address| listen_for_http(address, old_metrics)).transpose()?;
        let owner = users.starter();
        let admin = Listener::open(admin_path(control.path()), SocketType::STREAM, owner, users.admins().clone())?;
        let nodes =
            Listener::open(control.path().to_owned(), SocketType::SEQPACKET, owner, users.may_attach().clone())?;
        Ok(Self { control: control.clone(), nodes, admin, metrics, lock })
    }

    pub(crate) fn control(&self) -> &ControlPath {
        &self.control
    }

    pub(crate) fn metrics(&self) -> Option<&TcpListener> {
        self.metrics.as_ref()
    }

    pub(crate) fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// Returns a control socket, which is readable when [`accept`](Self::accept) has a caller.
    pub(crate) fn socket(&self, role: Role) -> BorrowedFd<'_> {
        self.listener(role).as_fd()
    }

    /// Puts the sockets at their paths, which are this router's to remove from then on.
    pub(crate) fn publish(&mut self) -> Result<()> {
        self.lock.set_ours(true);
        self.admin.publish()?;
        self.nodes.publish()
    }

    /// Leaves the paths to the router that has taken over.
    pub(crate) fn disown(&mut self) {
        self.lock.set_ours(false);
        self.admin.disown();
        self.nodes.disown();
    }

    /// Changes who may call from now on.
    pub(crate) fn allow(&mut self, users: &Users) {
        for (listener, allowed) in [(&mut self.nodes, users.may_attach()), (&mut self.admin, users.admins())] {
            if let Err(error) = listener.set_allowed(allowed.clone()) {
                warn!("{error:#}; `--takeover` can");
            }
        }
    }

    /// Takes a caller if there is one, and turns it away unless its user is allowed.
    pub(crate) fn accept(&self, role: Role) -> Option<Caller> {
        let listener = self.listener(role);
        let caller = match listener.accept() {
            Ok(caller) => caller?,
            Err(error) => {
                warn!("cannot accept a caller at {}: {error}", listener.path().display());
                std::thread::sleep(ACCEPT_RETRY_INTERVAL);
                return None;
            }
        };

        if !listener.admits(caller.user) {
            turn_away(caller, role);
            return None;
        }
        Some(caller)
    }

    fn listener(&self, role: Role) -> &Listener {
        match role {
            Role::Node => &self.nodes,
            Role::Admin => &self.admin,
        }
    }
}

fn turn_away(Caller { socket, user, .. }: Caller, role: Role) {
    match role {
        Role::Node => {
            let reason = format!("user {user} may not attach: start the router with `--allow-user {user}`");
            handshake::refuse(socket.as_fd(), &reason);
        }
        Role::Admin => {
            let reason = anyhow!("user {user} did not start this router: use sudo, or `--allow-admin {user}`");
            // The channel gets a copy, which is closed first, so that the connection ends in the background.
            if let Ok(copy) = socket.as_fd().try_clone_to_owned() {
                Channel::new(copy).refuse(&reason);
            }
        }
    }
}

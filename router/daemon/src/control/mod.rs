//! The control thread's event loop: it waits for signals, callers, nodes that end and changes to the network, and passes
//! each to the part that deals with it.

mod announce;

use std::ops::ControlFlow;

use anyhow::Result;
use rustix::event::PollFlags;
use tracing::{error, info};

use crate::admin_server::AdminServer;
use crate::listeners::{Call, CallerId, Listeners, Role, WaitingCallers};
use crate::losses::LossWatch;
use crate::monitoring::MetricsServer;
use crate::router::Router;
use crate::supervisor::{Signal, Supervisor};
use crate::sys::{PollSet, ServiceManager};
use crate::upgrade::Upgrade;

/// The most callers that are accepted at a socket between two waits. With only one, a user who filled the backlog would
/// keep others in it for as long as a thousand turns take.
const ACCEPT_BATCH: usize = 32;

/// What a wait has found ready. The parts that are checked after every wait need no token.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Token {
    Supervisor,
    /// A caller that has sent something.
    Caller(CallerId),
    /// A control socket that has a new caller.
    Listener(Role),
}

pub(crate) struct Control<'a> {
    router: Router<'a>,
    admin: AdminServer<'a>,
    upgrade: Upgrade,
    losses: LossWatch,
    metrics: Option<MetricsServer>,
    callers: WaitingCallers,
    listeners: &'a mut Listeners,
    supervisor: &'a mut dyn Supervisor,
    service_manager: ServiceManager,
}

impl<'a> Control<'a> {
    /// Starts the metrics' thread, if there is to be one, for a router that is live.
    pub(crate) fn new(
        router: Router<'a>,
        listeners: &'a mut Listeners,
        supervisor: &'a mut dyn Supervisor,
    ) -> Result<Self> {
        let threads = router.resources().threads;
        let metrics = match listeners.metrics() {
            Some(listener) => Some(MetricsServer::start(listener, threads.control_bell().clone())?),
            None => None,
        };
        Ok(Self {
            losses: LossWatch::new(&router),
            router,
            admin: AdminServer::new(threads, metrics.as_ref().map(MetricsServer::address)),
            upgrade: Upgrade::default(),
            metrics,
            callers: WaitingCallers::default(),
            listeners,
            supervisor,
            service_manager: ServiceManager::new(),
        })
    }

    /// Runs until the supervisor ends the router, or another router takes over.
    pub(crate) fn run(mut self) -> Result<()> {
        let metrics_address = self.metrics.as_ref().map(MetricsServer::address);
        announce::log_start(&self.router, self.listeners.control().path(), metrics_address);
        self.service_manager.ready();

        loop {
            let ready = self.wait()?;
            if ready.contains(&Token::Supervisor) && self.handle_signals().is_break() {
                return Ok(());
            }
            // A thread that is stuck never answers, and then systemd's watchdog ends the router.
            self.service_manager.keep_alive(|| self.router.resources().threads.ping());

            // This comes after the wait and before any request, so a node that ended before a request was sent has left.
            self.router.catch_up()?;
            if let Some(counters) = self.losses.review_if_due(&self.router) {
                self.router.datapath_mut().review_fast_path(counters);
                self.router.review_nodes();
            }
            self.admin.end_finished_captures();
            if let Some(metrics) = &self.metrics {
                metrics.answer(|| self.admin.status(&self.router));
            }

            for token in &ready {
                if let Token::Caller(id) = *token {
                    self.answer(id);
                }
            }
            self.callers.drop_overdue();

            if let Some(takeover) = self.upgrade.advance(&mut self.router) {
                self.listeners.disown();
                self.metrics = None;
                self.admin.end_all_captures();
                takeover.retire(&mut self.router);
                return Ok(());
            }

            if !self.upgrade.is_under_way() {
                self.router.serve_requests()?;
            }

            // This comes last, because it pauses when descriptors have run out.
            for token in ready {
                if let Token::Listener(role) = token {
                    self.accept(role);
                }
            }
        }
    }

    fn wait(&self) -> Result<Vec<Token>> {
        let mut set = PollSet::new();
        set.watch(self.supervisor.as_fd(), PollFlags::IN, Token::Supervisor);
        self.callers.watch(&mut set, Token::Caller);
        for role in [Role::Node, Role::Admin] {
            if self.callers.has_room(role) {
                set.watch(self.listeners.socket(role), PollFlags::IN, Token::Listener(role));
            }
        }

        self.router.watch(&mut set);
        if !self.upgrade.is_under_way() {
            self.router.watch_requests(&mut set);
        }
        self.losses.watch(&self.router, &mut set);
        self.admin.watch(&mut set);
        self.upgrade.watch(&mut set);
        if let Some(due) = self.service_manager.keep_alive_due() {
            set.wake_by(due);
        }
        set.wait()
    }

    fn accept(&mut self, role: Role) {
        for _ in 0..ACCEPT_BATCH {
            if !self.callers.has_room(role) {
                return;
            }
            let Some(caller) = self.listeners.accept(role) else { return };
            let is_trusted = self.router.users().is_trusted(caller.user);
            self.callers.add(caller, role, is_trusted);
        }
    }

    fn answer(&mut self, id: CallerId) {
        match self.callers.take(id) {
            Some(Call::Node(caller)) => self.router.answer_node(caller),
            Some(Call::Admin(call)) => self.admin.answer(call, &mut self.router, &mut self.upgrade, self.listeners),
            None => {}
        }
    }

    /// Acts on the supervisor's signals, up to the first that ends the router.
    fn handle_signals(&mut self) -> ControlFlow<()> {
        for signal in self.supervisor.signals() {
            match signal {
                Signal::Reload => {
                    self.reload();
                    continue;
                }
                Signal::Suspend => info!(event = "stopping", "stopping, and leaving the sessions to the next router"),
                Signal::Stop => {
                    info!(event = "stopping", "stopping");
                    self.router.resources().files.remove();
                }
            }
            self.service_manager.stopping();
            self.admin.end_all_captures();
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    fn reload(&mut self) {
        self.service_manager.reloading();
        self.router.forget_lost_memory();
        let outcome = self.supervisor.reload(&mut |config| {
            self.router.reload(config)?;
            self.listeners.allow(self.router.users());
            Ok(())
        });

        if let Err(error) = &outcome {
            error!(event = "reload_failed", "keeping the old settings: {error:#}");
        }
        self.admin.record_reload(outcome.is_ok());
        self.service_manager.ready();
    }
}

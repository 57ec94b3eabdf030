//! Answers requests on the admin socket.

mod captures;
mod ports;
mod report;
mod sessions;
mod tokens;

use std::net::SocketAddr;

use captures::Captures;
use report::Reporter;

use crate::listeners::{AdminCall, Listeners};
use crate::protocol::admin::Request;
use crate::protocol::lists::Changed;
use crate::protocol::status::Status;
use crate::router::Router;
use crate::sys::PollSet;
use crate::threads::Threads;
use crate::upgrade::Upgrade;

pub(crate) struct AdminServer<'a> {
    captures: Captures<'a>,
    reporter: Reporter,
}

impl<'a> AdminServer<'a> {
    /// Makes the server of a router whose metrics, if it has any, are at `metrics`.
    pub(crate) fn new(threads: &'a Threads, metrics: Option<SocketAddr>) -> Self {
        Self { captures: Captures::new(threads), reporter: Reporter::new(metrics) }
    }

    /// Carries out a request and answers it. A capture or a takeover keeps the connection, and all else hangs up.
    pub(crate) fn answer(
        &mut self,
        call: AdminCall,
        router: &mut Router<'_>,
        upgrade: &mut Upgrade,
        listeners: &Listeners,
    ) {
        let AdminCall { channel, user, request } = call;
        match request {
            Ok(Request::Status) => channel.answer(Ok(self.status(router))),
            Ok(Request::Drain { node, draining }) => {
                let in_words = |addresses: Vec<_>| Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" ");
                channel.answer(router.set_draining(&node, draining).map(in_words));
            }
            Ok(Request::Lists) => channel.answer(Ok(router.lists().entries())),
            // The new router has been sent the lists already, so that they are no part of the pause.
            Ok(Request::ChangeLists(_)) if upgrade.is_under_way() => channel.answer(Ok(None::<Changed>)),
            Ok(Request::ChangeLists(request)) => channel.answer(router.change_lists(request)),
            Ok(Request::AddTokens(order)) => channel.answer(tokens::add(router, &order)),
            Ok(Request::RevokeTokens { tokens }) => channel.answer(tokens::revoke(router, &tokens)),
            Ok(Request::Sessions { from }) => channel.answer(Ok(sessions::page(router, from))),
            Ok(Request::Kick { sessions }) => channel.answer(Ok(sessions::kick(router, &sessions))),
            Ok(Request::Capture { filter, snap }) => self.captures.begin(channel, &filter, snap, user),
            Ok(Request::Takeover) => upgrade.begin(channel, user, router, listeners),
            Err(error) => channel.refuse(&error),
        }
    }

    pub(crate) fn status(&self, router: &Router<'_>) -> Status {
        self.reporter.status(router)
    }

    /// Records whether a reload succeeded, for the status to show.
    pub(crate) fn record_reload(&mut self, succeeded: bool) {
        self.reporter.record_reload(succeeded);
    }

    /// Has the control thread woken when [`end_finished_captures`](Self::end_finished_captures) has work.
    pub(crate) fn watch<'fd, T>(&'fd self, set: &mut PollSet<'fd, T>) {
        self.captures.watch(set);
    }

    /// Ends the captures whose readers have asked for that, or have gone.
    pub(crate) fn end_finished_captures(&mut self) {
        self.captures.end_finished();
    }

    pub(crate) fn end_all_captures(&mut self) {
        self.captures.end_all();
    }
}

//! Clients that keep asking scripted nodes while a test does something to the router.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{mem, thread};

use crate::{Answer, Client, Sandbox, ScriptedNode, SetOnDrop, TEST_TIMEOUT, until};

/// Clients that each have a session with a [`ScriptedNode`].
#[derive(Default)]
pub struct Players {
    /// The players' sockets.
    pub clients: Vec<Client>,
    /// The first answer that each client got.
    pub answers: Vec<Answer>,
}

impl Players {
    /// Opens `count` sessions on a port, every other one over IPv6.
    pub fn join(sandbox: &Sandbox, port: u16, count: usize) -> Self {
        let mut players = Self::default();
        for number in 0..count {
            let client = sandbox.client_of((sandbox.server_ip(number % 2 == 1), port).into(), 0);
            players.answers.push(client.ask());
            players.clients.push(client);
        }
        players
    }

    /// Keeps the players of one node, and returns the others.
    pub fn keep_those_of(&mut self, node: &ScriptedNode) -> Self {
        let all = mem::take(self);
        let mut others = Self::default();
        for (client, answer) in all.clients.into_iter().zip(all.answers) {
            let group = if answer.node == node.id { &mut *self } else { &mut others };
            group.clients.push(client);
            group.answers.push(answer);
        }
        others
    }

    /// Plays from before `work` until after it. No packet may be lost, and nobody's node or session may change.
    pub fn lose_nothing_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.play_during(false, work)
    }

    /// Plays from before `work` until after it. Packets may be lost, but nobody's node or session may change.
    pub fn keep_their_sessions_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.play_during(true, work)
    }

    fn play_during<T>(&self, allows_loss: bool, work: impl FnOnce() -> T) -> T {
        let is_over = AtomicBool::new(false);
        let full_rounds = AtomicU64::new(0);
        thread::scope(|scope| {
            let _stop = SetOnDrop(&is_over);
            let playing = scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    if self.play_a_round(allows_loss) {
                        full_rounds.fetch_add(1, Ordering::Relaxed);
                    }
                    thread::sleep(Duration::from_millis(1));
                }
            });
            let wait_for_a_round = || {
                // The round that is under way began too early to count.
                let enough = full_rounds.load(Ordering::Relaxed) + 2;
                until("every player to be answered", || {
                    full_rounds.load(Ordering::Relaxed) >= enough || playing.is_finished()
                });
            };

            wait_for_a_round();
            let outcome = work();
            wait_for_a_round();
            outcome
        })
    }

    /// Has every player ask once, and returns whether all were answered.
    fn play_a_round(&self, allows_loss: bool) -> bool {
        let timeout = if allows_loss { Duration::from_millis(20) } else { TEST_TIMEOUT / 2 };
        let questions: Vec<_> = self.clients.iter().map(Client::send_question).collect();
        for ((client, question), first) in self.clients.iter().zip(questions).zip(&self.answers) {
            match client.recv_answer(question, timeout) {
                None if allows_loss => return false,
                answer => assert_eq!(answer, Some(*first)),
            }
        }
        true
    }
}

//! Follows a packet through a table, along every way that it can take.

use std::collections::{HashMap, HashSet};

use net64_userspace::nftables::{self, Action, Family, Lookup, Rule, Step, TableContents, Verdict};

use super::concern::Concern;
use super::packet::{Answer, Packet};

/// What can happen to a packet in one table.
#[derive(Default)]
pub struct Walk<'t> {
    /// The rules that the packet can reach and that a lease cannot fully honour. A rule may be listed several times.
    pub concerns: Vec<(&'t Rule, Concern)>,
    /// Whether a rule can exempt the packet from connection tracking.
    pub may_untrack: bool,
    /// A base chain that the packet enters and cannot pass.
    pub dropped_by: Option<&'t str>,
}

impl<'t> Walk<'t> {
    pub fn through(table: &'t TableContents, packet: &Packet<'_>) -> Self {
        let sees_packet = match table.table.family {
            // XDP on a bridge is above the bridge's own hooks, so they see every packet.
            Family::Arp | Family::Bridge => false,
            family => family.ip_version().is_none_or(|version| version == packet.version),
        };
        if !sees_packet {
            return Self::default();
        }

        let mut walker = Walker::new(table, packet);
        for chain in &table.chains {
            let Some(hook) = chain.hook.as_ref().filter(|hook| !hook.is_nat && packet.passes_hook(hook)) else {
                continue;
            };
            walker.visit(&chain.name, hook.accepts_by_default);
            if !walker.exits_of_chain(&chain.name).lead_to_acceptance(false, hook.accepts_by_default) {
                walker.walk.dropped_by.get_or_insert(&chain.name);
            }
        }
        walker.walk
    }
}

/// The ways in which a packet can leave a rule or a chain, other than by being dropped.
#[derive(Clone, Copy, Default)]
struct Exits {
    accepts: bool,
    /// The packet goes on to the next rule.
    continues: bool,
    /// The packet goes back to the calling chain, or to the base chain's policy.
    returns: bool,
}

impl Exits {
    /// Whether the packet can be accepted in the end, given whether it can be after it continues and after it returns.
    fn lead_to_acceptance(self, after_continuing: bool, after_returning: bool) -> bool {
        self.accepts || (self.continues && after_continuing) || (self.returns && after_returning)
    }
}

/// How a packet fares in some steps of a rule.
struct Trial<'t> {
    /// How many of the steps the packet can get past.
    steps_passed: usize,
    /// Whether the packet can fail a test, or get to the end with no verdict.
    continues: bool,
    verdicts: Vec<&'t Verdict>,
}

struct Walker<'t, 'p> {
    table: &'t TableContents,
    packet: &'p Packet<'p>,
    /// The sets to which some rule adds packets' keys.
    updated_sets: HashSet<&'t str>,
    exits_of_chains: HashMap<&'t str, Exits>,
    /// The arguments with which [`Self::visit`] has been called.
    visited: HashSet<(&'t str, bool)>,
    walk: Walk<'t>,
}

impl<'t, 'p> Walker<'t, 'p> {
    fn new(table: &'t TableContents, packet: &'p Packet<'p>) -> Self {
        let steps = table.rules.values().flatten().flat_map(|rule| &rule.steps);
        let updated_sets = steps.filter_map(|step| match step {
            Step::Update { set } => Some(set.as_str()),
            _ => None,
        });
        Self {
            table,
            packet,
            updated_sets: updated_sets.collect(),
            exits_of_chains: HashMap::new(),
            visited: HashSet::new(),
            walk: Walk::default(),
        }
    }

    /// Inspects each rule that the packet can reach in a chain, and in those that it calls.
    fn visit(&mut self, chain: &'t str, accepted_after_returning: bool) {
        if !self.visited.insert((chain, accepted_after_returning)) {
            return;
        }
        // Going backwards, this says whether the packet can be accepted if it goes on from the rule at hand.
        let mut accepted_after_continuing = accepted_after_returning;
        for (rule, exits) in self.reachable_rules(chain).into_iter().rev() {
            self.inspect(rule, accepted_after_continuing, accepted_after_returning);
            for verdict in self.try_steps(&rule.steps).verdicts {
                match verdict {
                    Verdict::Jump(target) => self.visit(target, accepted_after_continuing),
                    Verdict::Goto(target) => self.visit(target, accepted_after_returning),
                    _ => {}
                }
            }
            accepted_after_continuing = exits.lead_to_acceptance(accepted_after_continuing, accepted_after_returning);
        }
    }

    /// Notes the concerns of a rule that the packet has reached.
    fn inspect(&mut self, rule: &'t Rule, accepted_after_continuing: bool, accepted_after_returning: bool) {
        let steps = &rule.steps[..self.try_steps(&rule.steps).steps_passed];
        self.walk.may_untrack |= steps.contains(&Step::Act(Action::Untrack));

        for (index, step) in steps.iter().enumerate() {
            // Many rules have a counter that nobody reads. One matters only if counting is all that its rule does.
            if *step == Step::Act(Action::Count) && rule.steps.iter().any(has_effect) {
                continue;
            }
            for concern in self.concerns_of(step, rule) {
                let matters = if concern.only_observes() {
                    // A flow that is dropped gets no lease, so the rule sees all of its packets.
                    let exits = self.exits_of_steps(&rule.steps[index..]);
                    exits.lead_to_acceptance(accepted_after_continuing, accepted_after_returning)
                } else {
                    steps[index..].iter().any(has_effect)
                };
                if matters {
                    self.walk.concerns.push((rule, concern));
                }
            }
        }
    }

    fn concerns_of(&self, step: &Step, rule: &Rule) -> Vec<Concern> {
        let of_field = |field| Concern::of_field(field, self.packet.direction);
        match step {
            Step::Compare(comparison) => Vec::from_iter(of_field(comparison.operand.field)),
            Step::Test(field) | Step::Copy(field) => Vec::from_iter(of_field(*field)),
            Step::Act(action) => Vec::from_iter(Concern::of_action(*action, self.packet.direction)),
            Step::Update { .. } | Step::Verdict(_) => Vec::new(),
            Step::Lookup(lookup) => {
                let mut concerns = Vec::from_iter(lookup.key.iter().filter_map(|(_, part)| of_field(part.field)));
                let Some(set) = self.table.sets.get(&lookup.set) else { return concerns };
                concerns.extend(set.element_steps.iter().flat_map(|step| self.concerns_of(step, rule)));

                // An element that expires from a deny list only lets in a flow that had no lease.
                let is_deny_list = !lookup.inverted && rule.steps.last() == Some(&Step::Verdict(Verdict::Drop));
                if self.updated_sets.contains(set.name.as_str()) || (set.has_timeouts && !is_deny_list) {
                    concerns.push(Concern::UnannouncedSet);
                }
                concerns
            }
        }
    }

    /// Lists a chain's rules up to the first from which the packet cannot go on.
    fn reachable_rules(&mut self, chain: &str) -> Vec<(&'t Rule, Exits)> {
        let mut reachable = Vec::new();
        for rule in self.table.rules.get(chain).into_iter().flatten() {
            let exits = self.exits_of_steps(&rule.steps);
            reachable.push((rule, exits));
            if !exits.continues {
                break;
            }
        }
        reachable
    }

    fn exits_of_chain(&mut self, chain: &'t str) -> Exits {
        if let Some(&exits) = self.exits_of_chains.get(chain) {
            return exits;
        }
        // The kernel refuses loops. This entry would end one all the same.
        self.exits_of_chains.insert(chain, Exits::default());

        let rules = self.reachable_rules(chain);
        let reaches_end = rules.last().is_none_or(|(_, exits)| exits.continues);
        let exits = Exits {
            accepts: rules.iter().any(|(_, exits)| exits.accepts),
            continues: false,
            returns: reaches_end || rules.iter().any(|(_, exits)| exits.returns),
        };
        self.exits_of_chains.insert(chain, exits);
        exits
    }

    fn exits_of_steps(&mut self, steps: &'t [Step]) -> Exits {
        let trial = self.try_steps(steps);
        let mut exits = Exits { continues: trial.continues, ..Exits::default() };
        for verdict in trial.verdicts {
            match verdict {
                Verdict::Accept => exits.accepts = true,
                Verdict::Drop => {}
                Verdict::Continue => exits.continues = true,
                Verdict::Return => exits.returns = true,
                Verdict::Jump(target) => {
                    let called = self.exits_of_chain(target);
                    exits.accepts |= called.accepts;
                    exits.continues |= called.returns;
                }
                Verdict::Goto(target) => {
                    let called = self.exits_of_chain(target);
                    exits.accepts |= called.accepts;
                    exits.returns |= called.returns;
                }
            }
        }
        exits
    }

    fn try_steps(&self, steps: &'t [Step]) -> Trial<'t> {
        let mut trial = Trial { steps_passed: 0, continues: false, verdicts: Vec::new() };
        for step in steps {
            let (answer, verdicts) = match step {
                Step::Compare(comparison) => (self.packet.passes(comparison), Vec::new()),
                Step::Lookup(lookup) => self.look_up(lookup),
                Step::Test(_) | Step::Act(Action::Limit | Action::Quota | Action::LookUpIpset | Action::Other) => {
                    (Answer::Maybe, Vec::new())
                }
                Step::Act(Action::Queue) => (Answer::Yes, vec![&Verdict::Accept]),
                Step::Verdict(verdict) => (Answer::Yes, vec![verdict]),
                Step::Act(_) | Step::Copy(_) | Step::Update { .. } => (Answer::Yes, Vec::new()),
            };
            trial.continues |= answer != Answer::Yes;
            if answer == Answer::No {
                return trial;
            }
            trial.steps_passed += 1;
            if !verdicts.is_empty() {
                return Trial { verdicts, ..trial };
            }
        }
        Trial { continues: true, ..trial }
    }

    /// Returns whether the packet passes a look-up, and the verdicts that it can get from a verdict map.
    fn look_up(&self, lookup: &Lookup) -> (Answer, Vec<&'t Verdict>) {
        let (Some(set), Some(elements)) = (self.table.sets.get(&lookup.set), self.table.elements.get(&lookup.set))
        else {
            return (Answer::Maybe, Vec::new());
        };
        let mut verdicts = Vec::from_iter(elements.iter().filter_map(|element| element.verdict.as_ref()));
        let is_fixed = !self.updated_sets.contains(set.name.as_str()) && !set.has_timeouts;
        let Some(entries) = nftables::entries(elements.clone(), set.has_intervals).filter(|_| is_fixed) else {
            return (Answer::Maybe, verdicts);
        };

        let mut found = Answer::No;
        let mut possible_verdicts = HashSet::new();
        for entry in entries {
            let answer = self.packet.has_key_in(&lookup.key, &entry.keys);
            if answer != Answer::No {
                found = found.max(answer);
                possible_verdicts.extend(entry.verdict);
            }
        }
        verdicts.retain(|verdict| possible_verdicts.remove(*verdict));
        (found.inverted_if(lookup.inverted), verdicts)
    }
}

/// Whether a step does more than test, count or log the packet.
fn has_effect(step: &Step) -> bool {
    match step {
        Step::Compare(_) | Step::Test(_) => false,
        Step::Lookup(lookup) => lookup.gives_verdict,
        Step::Act(action) => matches!(action, Action::Queue | Action::Untrack | Action::Modify(_) | Action::Other),
        Step::Update { .. } | Step::Copy(_) | Step::Verdict(_) => true,
    }
}

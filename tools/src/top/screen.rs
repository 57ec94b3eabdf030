//! Drawing the figures.

use std::collections::VecDeque;
use std::time::Duration;

use net64_router::status::{NodeState, PortState, Waits};
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{RenderDirection, Row, Sparkline, Table, Widget};

use super::figures::{DropRow, Figures, NodeRow};
use crate::text;

/// How many readings the charts keep: more than any terminal has columns.
const HISTORY: usize = 512;

/// A way to sort the nodes. The node with the greatest key is on top.
struct SortOrder {
    name: &'static str,
    key: fn(&NodeRow) -> f64,
}

const ORDERS: [SortOrder; 5] = [
    SortOrder { name: "slot", key: |node| -f64::from(node.slot) },
    SortOrder { name: "packets", key: |node| node.received.unwrap_or(0.0) },
    SortOrder { name: "sessions", key: |node| node.sessions.into() },
    SortOrder { name: "inbox", key: |node| node.inbox },
    SortOrder { name: "wait", key: |node| node.wait.unwrap_or(0.0) },
];

pub(super) struct Screen {
    figures: Figures,
    /// Why the latest reading failed, if it did. The figures are then old.
    error: Option<String>,
    /// The rates in, out and dropped, the latest first.
    history: VecDeque<[u64; 3]>,
    /// The index of the nodes' order in [`ORDERS`].
    order: usize,
    /// How many nodes have been scrolled past.
    first_node: usize,
}

impl Screen {
    pub(super) fn new(figures: Figures) -> Self {
        Self { figures, error: None, history: VecDeque::new(), order: 0, first_node: 0 }
    }

    pub(super) fn update(&mut self, figures: Figures) {
        let rates = [figures.received, figures.sent, figures.dropped];
        self.history.push_front(rates.map(|rate| rate.unwrap_or(0.0).ceil() as u64));
        self.history.truncate(HISTORY);
        self.figures = figures;
        self.error = None;
    }

    /// Shows why a reading failed, until the next update.
    pub(super) fn show_error(&mut self, error: String) {
        self.error = Some(error);
    }

    pub(super) fn sort_by_next(&mut self) {
        self.order = (self.order + 1) % ORDERS.len();
        self.first_node = 0;
    }

    pub(super) fn scroll(&mut self, rows: isize) {
        self.first_node = self.first_node.saturating_add_signed(rows);
    }

    /// Returns how many lines it takes to show everything, without the line of keys.
    pub(super) fn full_height(&self) -> u16 {
        8 + self.middle_rows() + self.figures.nodes.len().max(1) as u16 + 1 + self.port_lines()
    }

    /// Returns how many lines the table of ports needs, with its header and the space above that.
    fn port_lines(&self) -> u16 {
        if self.figures.ports.is_empty() { 0 } else { self.figures.ports.len() as u16 + 2 }
    }

    /// Returns how many rows the tables of queues and of drops need, side by side.
    fn middle_rows(&self) -> u16 {
        self.figures.queues.len().max(self.figures.drops.len()).max(1) as u16
    }

    pub(super) fn draw(&mut self, buffer: &mut Buffer, is_live: bool) {
        // The nodes keep half of what is left, if they need it.
        let spare = buffer.area.height.saturating_sub(9 + u16::from(is_live));
        let middle = self.middle_rows().min(spare - (spare / 2).min(self.figures.nodes.len().max(1) as u16));
        let heights = [Length(4), Length(1), Length(middle + 1), Length(1), Fill(1), Length(is_live.into())];
        let [title, body] = Layout::vertical([Length(1), Fill(1)]).areas(buffer.area);
        let [rates, _, middle, _, nodes, keys] = Layout::vertical(heights).areas(body);
        // The ports get what the nodes leave, and a third of the room if they need it.
        let left_by_nodes = nodes.height.saturating_sub(self.figures.nodes.len().max(1) as u16 + 1);
        let port_lines = self.port_lines().min(left_by_nodes.max(nodes.height / 3));
        let [nodes, ports] = Layout::vertical([Fill(1), Length(port_lines)]).areas(nodes);
        let [queues, drops] = Layout::horizontal([Length(38), Length(38)]).spacing(3).areas(middle);

        let alarm = match &self.error {
            Some(error) => text::inert(error).red().bold(),
            None if !self.figures.is_ready => "no link or no address: ".red().bold(),
            None => Span::default(),
        };
        let rest = if self.error.is_some() { "" } else { &self.figures.title };
        Line::from_iter(["net64 ".bold(), alarm, rest.into()]).render(title, buffer);

        self.draw_rates(rates, buffer);
        self.draw_queues(queues, buffer);
        self.draw_drops(drops, buffer);
        self.draw_ports(ports, buffer);
        let shown = self.draw_nodes(nodes, buffer);
        format!("q quit   s sort (by {})   j/k scroll   {shown}", ORDERS[self.order].name).dim().render(keys, buffer);
    }

    fn draw_rates(&self, area: Rect, buffer: &mut Buffer) {
        let Figures { received, sent, dropped, .. } = self.figures;
        let rates = [
            ("in", received, Style::new().green()),
            ("out", sent, Style::new().cyan()),
            ("dropped", dropped, Style::new().red()),
        ];
        let mut rows = area.rows();
        for (column, ((name, value, style), row)) in rates.into_iter().zip(&mut rows).enumerate() {
            let [label, chart] = Layout::horizontal([Length(19), Fill(1)]).areas(row);
            format!("{name:<8} {:>6}/s", rate(value)).render(label, buffer);
            let history = self.history.iter().take(chart.width.into()).map(|rates| rates[column]);
            Sparkline::default()
                .data(history)
                .direction(RenderDirection::RightToLeft)
                .style(style)
                .render(chart, buffer);
        }
        if let Some(row) = rows.next() {
            format!("sessions  {}", self.figures.sessions).render(row, buffer);
        }
    }

    fn draw_queues(&self, area: Rect, buffer: &mut Buffer) {
        let mut queues: Vec<_> = self.figures.queues.iter().collect();
        // If there are more queues than fit, the busiest are shown.
        if queues.len() >= area.height.into() {
            queues.sort_by(|a, b| b.received.unwrap_or(0.0).total_cmp(&a.received.unwrap_or(0.0)));
        }
        let rows = queues.into_iter().map(|queue| {
            let numbers = [rate(queue.received), queue.waiting.to_string(), queue.empty_frames.to_string()];
            Row::new([queue.number.to_string().into()].into_iter().chain(numbers.map(right)))
        });
        let header = ["QUEUE".into(), right("IN/S"), right("RX RING"), right("FILL RING")];
        draw_table(header, [7, 8, 9, 11], rows.collect(), "none: packets come by socket", area, buffer);
    }

    fn draw_drops(&self, area: Rect, buffer: &mut Buffer) {
        let rows = self.figures.drops.iter().map(|DropRow { reason, rate: now, total }| {
            let row = Row::new([text::inert(reason).into(), right(rate(*now)), right(text::count(*total as f64))]);
            if now.is_some_and(|now| now > 0.0) { row.red() } else { row }
        });
        draw_table(
            ["DROPPED".into(), right("/S"), right("TOTAL")],
            [18, 8, 10],
            rows.collect(),
            "nothing",
            area,
            buffer,
        );
    }

    fn draw_ports(&self, area: Rect, buffer: &mut Buffer) {
        let [_, area] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        let rows = self.figures.ports.iter().map(|port| {
            let labels = [right(port.number.to_string()), port.state.to_string().into()];
            let row =
                Row::new(labels.into_iter().chain(port.rates.map(rate).map(right)).chain([port.name.clone().into()]));
            match port.state {
                PortState::Serving => row,
                PortState::Standby | PortState::Draining => row.yellow(),
                PortState::Stalled | PortState::Gone => row.red(),
            }
        });
        let header = [
            right("PORT"),
            "STATE".into(),
            right("IN/S"),
            right("BYTES/S"),
            right("OUT/S"),
            right("BYTES/S"),
            right("DROPPED/S"),
            "NAME".into(),
        ];
        draw_table(header, [5, 8, 7, 8, 7, 8, 10, area.width.saturating_sub(60)], rows.collect(), "", area, buffer);
    }

    /// Draws the table of nodes, and returns words that say which of them are shown.
    fn draw_nodes(&mut self, area: Rect, buffer: &mut Buffer) -> String {
        let nodes = &mut self.figures.nodes;
        let key = ORDERS[self.order].key;
        let room = usize::from(area.height.saturating_sub(1));
        nodes.sort_by(|a, b| key(b).total_cmp(&key(a)));
        self.first_node = self.first_node.min(nodes.len().saturating_sub(room));

        let rows = nodes.iter().skip(self.first_node).take(room).map(|node| {
            let row = Row::new([
                node.address.clone().into(),
                right(node.pid.to_string()),
                right(node.port.to_string()),
                node.state.to_string().into(),
                right(node.sessions.to_string()),
                right(rate(node.received)),
                right(format!("{:.0}%", 100.0 * node.inbox)),
                right(node.outbox.to_string()),
                right(node.wait.map_or("-".to_owned(), wait)),
                node.name.clone().into(),
            ]);
            match node.state {
                NodeState::Serving if node.inbox < 0.5 => row,
                NodeState::Stalled | NodeState::NotReady => row.red(),
                _ => row.yellow(),
            }
        });
        let rows: Vec<_> = rows.collect();

        let shown = match rows.len() {
            count if count < nodes.len() => {
                format!("nodes {}-{} of {}", self.first_node + 1, self.first_node + count, nodes.len())
            }
            count => format!("{count} of at most {} nodes", self.figures.max_nodes),
        };

        let header = [
            "NODE".into(),
            right("PID"),
            right("PORT"),
            "STATE".into(),
            right("SESS"),
            right("IN/S"),
            right("INBOX"),
            right("OUTBOX"),
            right("P99"),
            "NAME".into(),
        ];
        let name = area.width.saturating_sub(70);
        draw_table(header, [12, 7, 5, 8, 6, 5, 5, 6, 7, name], rows, "none has attached", area, buffer);
        shown
    }
}

fn draw_table<const N: usize>(
    header: [Line<'_>; N],
    widths: [u16; N],
    rows: Vec<Row<'_>>,
    if_empty: &str,
    area: Rect,
    buffer: &mut Buffer,
) {
    if rows.is_empty()
        && let Some(first_row) = area.rows().nth(1)
    {
        if_empty.dim().render(first_row, buffer);
    }
    Table::new(rows, widths).header(Row::new(header).reversed()).render(area, buffer);
}

fn right<'a>(text: impl Into<Line<'a>>) -> Line<'a> {
    text.into().right_aligned()
}

fn rate(rate: Option<f64>) -> String {
    rate.map_or("-".to_owned(), text::count)
}

fn wait(bound: f64) -> String {
    let longest = Waits::bounds().filter(|bound| bound.is_finite()).fold(0.0, f64::max);
    format!("{}{:?}", if bound > longest { '>' } else { '<' }, Duration::from_secs_f64(bound.min(longest)))
}

//! `net64 top`.

mod figures;
mod screen;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use figures::Figures;
use net64_router::status::Status;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Rect;
use screen::Screen;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::control::ControlArg;
use crate::settings::Timeout;
use crate::signals::Signals;

/// How often the screen looks for a new size or new figures.
const REDRAW_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The time between two readings
    #[arg(short = 'd', long, value_name = "TIME", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Print one screen as plain text, and exit. That also happens if the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    control: ControlArg,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse::<Timeout>().ok().and_then(|time| time.0);
    time.filter(|&time| time >= 2 * REDRAW_INTERVAL).ok_or("give a time of at least 100ms, with its unit")
}

struct Reading {
    when: Instant,
    status: Status,
}

fn read(control: Option<&Path>) -> Result<Reading> {
    Status::fetch(control).map(|status| Reading { when: Instant::now(), status })
}

pub fn run(Args { interval, once, control }: Args) -> Result<()> {
    let control = control.path();
    let first = read(control.as_deref())?;
    if once || !io::stdout().is_terminal() || !io::stdin().is_terminal() {
        std::thread::sleep(interval);
        return crate::unless_cut_off(print(Figures::new(Some(&first), &read(control.as_deref())?)));
    }

    let signals = Signals::catch(&[SIGINT, SIGTERM, SIGHUP])?;
    let mut terminal = ratatui::try_init().context("cannot use this terminal; try --once")?;
    let outcome = watch(&mut terminal, first, &keep_reading(control, interval), signals);

    // `ratatui::restore` and the terminal's `drop` would print their errors, which panics on a terminal that has hung
    // up.
    _ = terminal.show_cursor();
    _ = ratatui::try_restore();
    std::mem::forget(terminal);
    outcome
}

fn print(figures: Figures) -> io::Result<()> {
    let mut screen = Screen::new(figures);
    let mut buffer = Buffer::empty(Rect::new(0, 0, 160, screen.full_height()));
    screen.draw(&mut buffer, false);

    let mut out = io::stdout().lock();
    for row in buffer.content.chunks(buffer.area.width.into()) {
        let line: String = row.iter().map(|cell| cell.symbol()).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// Reads the status at every interval. That happens on a thread, so that the keys work while a router does not answer.
fn keep_reading(control: Option<PathBuf>, interval: Duration) -> Receiver<Result<Reading>> {
    let (report, readings) = mpsc::sync_channel(1);
    std::thread::spawn(move || {
        std::thread::sleep(interval);
        while report.send(read(control.as_deref())).is_ok() {
            std::thread::sleep(interval);
        }
    });
    readings
}

/// Reads the keys on a thread of its own. Crossterm's calls may never return: they wait for the rest of an escape
/// sequence, and they spin on a terminal that has hung up.
fn keep_reading_keys() -> Receiver<KeyEvent> {
    let (report, keys) = mpsc::channel();
    std::thread::spawn(move || {
        while let Ok(event) = event::read() {
            if let Event::Key(key) = event {
                _ = report.send(key);
            }
        }
    });
    keys
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut last: Reading,
    readings: &Receiver<Result<Reading>>,
    mut signals: Signals,
) -> Result<()> {
    let keys = keep_reading_keys();
    let mut screen = Screen::new(Figures::new(None, &last));
    // The size at which the screen was drawn; `None` if it must be drawn again.
    let mut drawn_at = None;
    loop {
        match readings.try_recv() {
            Ok(Ok(reading)) => {
                screen.update(Figures::new(Some(&last), &reading));
                last = reading;
                drawn_at = None;
            }
            Ok(Err(error)) => {
                screen.show_error(format!("{error:#}"));
                drawn_at = None;
            }
            Err(_) => {}
        }

        let size = terminal.size()?;
        if drawn_at != Some(size) {
            terminal.draw(|frame| screen.draw(frame.buffer_mut(), true))?;
            drawn_at = Some(size);
        }

        let first_key = match keys.recv_timeout(REDRAW_INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => bail!("cannot read from this terminal"),
            outcome => outcome.ok(),
        };
        if !signals.take().is_empty() || !io::stdin().is_terminal() {
            return Ok(());
        }
        for KeyEvent { code, modifiers, .. } in first_key.into_iter().chain(keys.try_iter()) {
            match code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('s') => screen.sort_by_next(),
                KeyCode::Down | KeyCode::Char('j') => screen.scroll(1),
                KeyCode::Up | KeyCode::Char('k') => screen.scroll(-1),
                KeyCode::PageDown => screen.scroll(10),
                KeyCode::PageUp => screen.scroll(-10),
                _ => {}
            }
            drawn_at = None;
        }
    }
}

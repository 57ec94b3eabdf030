//! The terminal of `play` and `watch`.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, ensure};
use glam::{DVec2, DVec3};
use net64_world::sim::{Kind, Mode};
use net64_world::space::Geodetic;
use net64_world::view::{Colours, Map, MapContent, Marker, Program, shard_colour};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Widget;

use super::stop::StopFlag;

/// Each press of `+` or `-` changes the scale by this factor.
const ZOOM_STEP: f64 = 1.5;

#[derive(clap::Args)]
pub struct Options {
    /// What the terminal can show [default: true if COLORTERM or TERM says so]
    #[arg(long, alias = "colors", value_enum)]
    colours: Option<Colours>,
    /// How to combine the layers, as a stack program. A number fades the top; over, add and multiply combine the top two
    #[arg(long, value_name = "PROGRAM", default_value = Program::DEFAULT)]
    layers: Program,
}

/// A full-screen map with a line above and below it. Dropping it, or a panic, gives the terminal back as it was.
pub struct Screen {
    terminal: Option<DefaultTerminal>,
    map: Map,
    colours: Colours,
    stop: StopFlag,
    pressed: Receiver<KeyEvent>,
    metres_per_pixel: f64,
}

impl Screen {
    pub fn open(Options { colours, layers }: Options, metres_per_pixel: f64) -> Result<Self> {
        ensure!(
            io::stdin().is_terminal() && io::stdout().is_terminal(),
            "this needs a terminal; over SSH, use `ssh -t`"
        );
        let stop = StopFlag::on_signals()?;
        let colours = colours.unwrap_or_else(Colours::of_terminal);
        let terminal = Some(ratatui::try_init().context("cannot use this terminal")?);
        Ok(Self {
            terminal,
            map: Map::new(layers, colours),
            colours,
            stop,
            pressed: keep_reading_keys(),
            metres_per_pixel,
        })
    }

    /// Returns the keys that were pressed since the last call, or `None` when it is time to quit. The keys for zoom and
    /// for layers are dealt with here, and are left out.
    pub fn keys(&mut self) -> Option<Vec<KeyCode>> {
        let mut keys = Vec::new();
        if self.stop.is_set() || !io::stdin().is_terminal() {
            return None;
        }
        for KeyEvent { code, modifiers, .. } in self.pressed.try_iter() {
            match code {
                KeyCode::Char('q') | KeyCode::Esc => return None,
                KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => return None,
                KeyCode::Char('+' | '=') => self.metres_per_pixel = (self.metres_per_pixel / ZOOM_STEP).max(0.25),
                KeyCode::Char('-') => self.metres_per_pixel = (self.metres_per_pixel * ZOOM_STEP).min(500.0),
                KeyCode::Char(digit @ '1'..='4') => self.map.toggle(digit as usize - '1' as usize),
                key => keys.push(key),
            }
        }
        Some(keys)
    }

    pub fn metres_per_pixel(&self) -> f64 {
        self.metres_per_pixel
    }

    /// Half of the map's width and height, in metres.
    fn half_size(&self) -> DVec2 {
        let size = self.terminal.as_ref().and_then(|terminal| terminal.size().ok()).unwrap_or_default();
        // A character cell is one pixel wide and two high.
        DVec2::new(f64::from(size.width) / 2.0, f64::from(size.height)) * self.metres_per_pixel
    }

    /// The distance from the middle of the map to its nearest edge, in metres.
    pub fn inner_radius(&self) -> f64 {
        self.half_size().min_element()
    }

    /// The distance from the middle of the map to its corners, in metres.
    pub fn outer_radius(&self) -> f64 {
        self.half_size().length()
    }

    pub fn colour_of_shard(&self, shard: u8) -> Color {
        self.colours.nearest(shard_colour(shard).map(|level| (255.0 * level) as u8))
    }

    /// Draws the status line, the map and the help on `keys`. Only the cells that have changed go to the terminal.
    pub fn draw(&mut self, content: Option<&MapContent<'_>>, status: Line<'_>, keys: &str) -> Result<()> {
        let Some(terminal) = &mut self.terminal else { return Ok(()) };
        terminal.draw(|frame| {
            let [top, middle, bottom] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(frame.area());
            status.render(top, frame.buffer_mut());
            if let Some(content) = content {
                self.map.draw(content, middle, frame.buffer_mut());
            }
            format!("{keys}  +/- zoom  1-4 layers  q quit").dim().render(bottom, frame.buffer_mut());
        })?;
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // The terminal's own `drop` prints an error if the terminal has hung up, and printing to it then panics.
        if let Some(mut terminal) = self.terminal.take() {
            _ = terminal.show_cursor();
            _ = ratatui::try_restore();
            std::mem::forget(terminal);
        }
    }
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

/// Returns the marker for an entity. A player gets the colour of `shard`, which is the one that has it.
pub fn marker(kind: Kind, mode: Mode, shard: u8, position: DVec3, heading: DVec3) -> Marker {
    let colour = match kind {
        Kind::Player => shard_colour(shard),
        Kind::Item => [0.95, 0.9, 0.1],
        Kind::Shot => [1.0, 0.1, 0.1],
    };
    let tail_pixels = if kind == Kind::Player && mode == Mode::Flying { 3 } else { 0 };
    Marker { position, colour, heading, tail_pixels }
}

/// Formats a point as its latitude and longitude.
pub fn place(point: DVec3) -> String {
    let Geodetic { latitude, longitude, .. } = Geodetic::of_ecef(point);
    format!("{latitude:.4},{longitude:.4}")
}

//! Colours, and what a terminal can show of them.

use ratatui::style::Color;

/// The levels of each side of the 256-colour cube.
const CUBE: [u8; 6] = [0, 95, 135, 175, 215, 255];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Colours {
    True,
    #[value(name = "256")]
    Indexed,
}

impl Colours {
    /// Guesses what the terminal can show. SSH passes `TERM` on but usually not `COLORTERM`, so some are known by name.
    pub fn of_terminal() -> Self {
        let has = |variable, words: &[&str]| {
            std::env::var(variable).is_ok_and(|value| words.iter().any(|word| value.contains(word)))
        };
        let is_known = has("TERM", &["direct", "kitty", "alacritty", "wezterm", "foot", "ghostty"]);
        if is_known || has("COLORTERM", &["truecolor", "24bit"]) { Self::True } else { Self::Indexed }
    }

    /// Returns the nearest colour that the terminal can show.
    pub fn nearest(self, colour @ [red, green, blue]: [u8; 3]) -> Color {
        if self == Self::True {
            return Color::Rgb(red, green, blue);
        }
        let [r, g, b] =
            colour.map(|level| (0..6).min_by_key(|&step| CUBE[usize::from(step)].abs_diff(level)).unwrap_or(0_u8));
        let grey = ((colour.map(u32::from).iter().sum::<u32>() / 3).saturating_sub(3) / 10).min(23) as u8;
        let miss =
            |other: [u8; 3]| (0..3).map(|part| u32::from(colour[part].abs_diff(other[part])).pow(2)).sum::<u32>();
        // Greys are closer together than colours, and would take over every dark hue if they were not held back.
        let is_grey = 3 * miss([8 + 10 * grey; 3]) < miss([r, g, b].map(|step| CUBE[usize::from(step)]));
        Color::Indexed(if is_grey { 232 + grey } else { 16 + 36 * r + 6 * g + b })
    }
}

/// Returns a shard's colour. Shards whose numbers are close get hues that are far apart.
pub fn shard_colour(shard: u8) -> [f32; 3] {
    let hue = 0.08 + 0.381_966 * f32::from(shard);
    [0.0, 1.0, 2.0].map(|third| 0.6 + 0.4 * (std::f32::consts::TAU * (hue - third / 3.0)).cos())
}

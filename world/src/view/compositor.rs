//! Combining layers with a small stack machine, eight pixels at a time.

use std::str::FromStr;

use arrayvec::ArrayVec;
use wide::f32x8;

/// The most layers that can be on the stack.
const DEPTH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layer {
    Terrain,
    Owners,
    Load,
    Entities,
}

impl Layer {
    pub(super) const ALL: [Self; 4] = [Self::Terrain, Self::Owners, Self::Load, Self::Entities];
    const NAMES: [&str; 4] = ["terrain", "owners", "load", "entities"];
}

/// The red, green, blue and opacity of eight pixels, from 0 to 1. The colours are premultiplied by the opacity.
type Block = [f32x8; 4];

#[derive(Default)]
pub(super) struct Image(Vec<[[f32; 8]; 4]>);

impl Image {
    /// Resizes the image to this many pixels, and makes them all transparent.
    pub(super) fn clear(&mut self, pixels: usize) {
        self.0.clear();
        self.0.resize(pixels.div_ceil(8), Default::default());
    }

    pub(super) fn set(&mut self, pixel: usize, [red, green, blue]: [f32; 3], opacity: f32) {
        for (plane, value) in self.0[pixel / 8].iter_mut().zip([red, green, blue, 1.0]) {
            plane[pixel % 8] = value * opacity;
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Instruction {
    Push(Layer),
    /// Scales the top layer's opacity.
    Fade(f32),
    /// Puts the top layer over the one under it.
    Over,
    /// Adds the top layer to the one under it.
    Add,
    /// Tints the layer under the top with the top.
    Multiply,
}

/// A program for the stack machine, such as `terrain owners 0.5 over`. A layer's name pushes it, a number fades the
/// top, and `over`, `add` and `multiply` combine the top two. Parsing checks the stack's depth, so running cannot fail.
#[derive(Clone, Debug)]
pub struct Program(Vec<Instruction>);

impl Program {
    pub const DEFAULT: &str = "terrain owners over load over entities over";

    /// Combines the layers, and returns each pixel's colour on black. A layer that is `None` is transparent.
    pub(super) fn run(&self, layers: [Option<&Image>; Layer::ALL.len()], pixels: usize) -> Vec<[u8; 3]> {
        let mut colours = Vec::with_capacity(pixels.next_multiple_of(8));
        for block in 0..pixels.div_ceil(8) {
            let mut stack = ArrayVec::<Block, DEPTH>::new();
            for &instruction in &self.0 {
                execute(instruction, &mut stack, |layer| layers[layer as usize].map(|image| image.0[block]));
            }
            let [red, green, blue, _] =
                stack[0].map(|plane| (plane.fast_min(f32x8::ONE) * 255.0).round_int().to_array());
            colours.extend((0..8).map(|lane| [red[lane] as u8, green[lane] as u8, blue[lane] as u8]));
        }
        colours.truncate(pixels);
        colours
    }
}

#[inline]
fn execute(
    instruction: Instruction,
    stack: &mut ArrayVec<Block, DEPTH>,
    read: impl Fn(Layer) -> Option<[[f32; 8]; 4]>,
) {
    let mut combine = |blend: fn(f32x8, f32x8, f32x8) -> f32x8| {
        let top = stack.pop().unwrap_or_default();
        let under = stack.pop().unwrap_or_default();
        std::array::from_fn(|plane| blend(under[plane], top[plane], f32x8::ONE - top[3]))
    };
    let result = match instruction {
        Instruction::Push(layer) => read(layer).unwrap_or_default().map(f32x8::from_array),
        Instruction::Over => combine(|under, top, clear| top + under * clear),
        Instruction::Add => combine(|under, top, _| (under + top).fast_min(f32x8::ONE)),
        Instruction::Multiply => combine(|under, top, clear| under * (top + clear)),
        Instruction::Fade(share) => stack.pop().unwrap_or_default().map(|plane| plane * share),
    };
    stack.push(result);
}

impl FromStr for Program {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut instructions = Vec::new();
        let mut depth = 0;
        for word in text.split_whitespace() {
            let layer = Layer::NAMES.iter().position(|name| *name == word);
            let (instruction, takes) = match (word, layer, word.parse()) {
                (_, Some(layer), _) => (Instruction::Push(Layer::ALL[layer]), 0),
                (.., Ok(share @ 0.0..=1.0)) => (Instruction::Fade(share), 1),
                ("over", ..) => (Instruction::Over, 2),
                ("add", ..) => (Instruction::Add, 2),
                ("multiply", ..) => (Instruction::Multiply, 2),
                _ => {
                    return Err(format!(
                        "{word:?} is none of {}, over, add, multiply or a number from 0 to 1",
                        Layer::NAMES.join(", ")
                    ));
                }
            };
            if depth < takes {
                return Err(format!("`{word}` needs {takes} before it on the stack"));
            }
            depth = depth - takes + 1;
            if depth > DEPTH {
                return Err(format!("the stack holds {DEPTH} layers"));
            }
            instructions.push(instruction);
        }
        if depth == 1 { Ok(Self(instructions)) } else { Err(format!("it must leave one layer, and leaves {depth}")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_blends_as_it_says() {
        let image = |colour, opacity| {
            let mut image = Image::default();
            image.clear(11);
            image.set(10, colour, opacity);
            image
        };
        let terrain = image([0.8, 0.4, 0.0], 1.0);
        let owners = image([0.0, 1.0, 0.5], 0.5);
        for (text, expected) in [
            ("terrain", [204, 102, 0]),
            ("terrain 0.5", [102, 51, 0]),
            ("terrain owners over", [102, 178, 64]),
            ("owners terrain over load over", [204, 102, 0]),
            ("terrain terrain add", [255, 204, 0]),
            ("terrain owners multiply", [102, 102, 0]),
        ] {
            let pixels = text.parse::<Program>().unwrap().run([Some(&terrain), Some(&owners), None, None], 11);
            assert_eq!((pixels.len(), pixels[9]), (11, [0; 3]));
            assert!(
                pixels[10].iter().zip(expected).all(|(&found, expected)| found.abs_diff(expected) <= 1),
                "{text}: {:?}",
                pixels[10]
            );
        }
    }

    #[test]
    fn a_program_that_could_not_run_is_refused() {
        for (text, reason) in [
            ("", "leaves 0"),
            ("load load", "leaves 2"),
            ("load over", "needs 2"),
            ("load 2", "from 0 to 1"),
            (&"load ".repeat(9), "holds 8"),
        ] {
            assert!(text.parse::<Program>().unwrap_err().contains(reason), "{text}");
        }
    }
}

//! The charts of the manual, as SVG.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use net64_bench_kit::Summary;
use plotters::coord::Shift;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::prelude::*;

const WIDTH: u32 = 900;
const FONT: (&str, u32) = ("sans-serif", 15);
const OURS: RGBColor = RGBColor(0, 114, 178);
const THEIRS: RGBColor = RGBColor(160, 160, 160);
const CURVE_COLOURS: [RGBColor; 5] =
    [OURS, RGBColor(86, 180, 233), RGBColor(0, 158, 115), RGBColor(213, 94, 0), THEIRS];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One panel of a bar chart.
pub struct BarPanel {
    pub title: String,
    pub bars: Vec<Bar>,
}

/// One server's figure.
pub struct Bar {
    pub name: &'static str,
    pub figure: Summary,
}

/// Draws panels of bars side by side, to one scale. A line over each bar marks the middle half of the rounds.
///
/// The chart becomes `NAME.svg` in `folder`. Nothing is drawn without a folder, or without a bar.
pub fn bars(folder: Option<&Path>, name: &str, unit: &str, panels: &[BarPanel]) -> Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    let rows = panels.first().map_or(0, |panel| panel.bars.len());
    if rows == 0 {
        return Ok(());
    }

    let all_bars = panels.iter().flat_map(|panel| &panel.bars);
    let end = all_bars.map(|bar| 1.05 * bar.figure.upper_quartile).fold(0.0, f64::max);
    write_svg(folder, name, 85 + 24 * rows as u32, |page| {
        for (area, panel) in page.split_evenly((1, panels.len())).iter().zip(panels) {
            draw_bar_panel(area, panel, unit, end)?;
        }
        Ok(())
    })
}

/// Draws one panel, with its first bar at the top and a scale from zero to `end`.
fn draw_bar_panel(area: &Area<'_>, BarPanel { title, bars }: &BarPanel, unit: &str, end: f64) -> Result<()> {
    let mut builder = ChartBuilder::on(area);
    builder.caption(title, FONT).margin(8).margin_right(24).x_label_area_size(40).y_label_area_size(100);
    let mut chart = builder.build_cartesian_2d(0.0..end, -0.5..bars.len() as f64 - 0.5)?;

    let label = |row: &f64| bars.iter().rev().nth(row.round() as usize).map_or("", |bar| bar.name).to_owned();
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().max_light_lines(0).x_labels(5).x_desc(unit).label_style(FONT);
    mesh.y_labels(bars.len()).y_label_formatter(&label).draw()?;

    for (row, Bar { name, figure }) in bars.iter().rev().enumerate() {
        let row = row as f64;
        let colour = if name.starts_with("net64") { OURS } else { THEIRS };
        chart.draw_series([Rectangle::new([(0.0, row - 0.35), (figure.median, row + 0.35)], colour.filled())])?;
        chart.draw_series([PathElement::new([(figure.lower_quartile, row), (figure.upper_quartile, row)], BLACK)])?;
    }
    Ok(())
}

/// One of the two panels of a chart of curves.
pub struct CurvePanel {
    pub title: &'static str,
    pub unit: &'static str,
}

/// One server's figures at a series of packet rates.
pub struct Curve {
    pub name: &'static str,
    pub points: Vec<Point>,
}

/// The figures at one packet rate.
pub struct Point {
    /// Packets a second.
    pub rate: f64,
    /// A figure for each of the two panels.
    pub figures: [f64; 2],
}

/// The scale of both axes of a chart of curves.
#[derive(Clone, Copy)]
pub enum Axes {
    FromZero,
    Logarithmic,
}

impl Axes {
    /// A range that holds all `values`, with a margin.
    fn range(self, values: &[f64]) -> Range<f64> {
        let start = match self {
            Self::FromZero => 0.0,
            Self::Logarithmic => values.iter().map(|value| value * 0.8).fold(f64::MAX, f64::min),
        };
        let end = values.iter().map(|value| value * 1.15).fold(0.0, f64::max);
        start..end
    }
}

/// Draws two panels of curves side by side. If they have the same unit, they have the same scale.
///
/// The chart becomes `NAME.svg` in `folder`. Nothing is drawn without a folder, or without a point.
pub fn curves(folder: Option<&Path>, name: &str, axes: Axes, panels: [CurvePanel; 2], curves: &[Curve]) -> Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    let points: Vec<&Point> = curves.iter().flat_map(|curve| &curve.points).collect();
    if points.is_empty() {
        return Ok(());
    }

    let rates: Vec<f64> = points.iter().map(|point| point.rate).collect();
    let figures_in = |unit: &str| {
        let mut figures = Vec::new();
        for (index, panel) in panels.iter().enumerate() {
            if panel.unit == unit {
                figures.extend(points.iter().map(|point| point.figures[index]));
            }
        }
        figures
    };

    write_svg(folder, name, 340, |page| {
        for (index, (area, panel)) in page.split_evenly((1, 2)).iter().zip(&panels).enumerate() {
            let x_range = axes.range(&rates);
            let y_range = axes.range(&figures_in(panel.unit));
            let mut builder = ChartBuilder::on(area);
            builder.caption(panel.title, FONT).margin(8).x_label_area_size(40).y_label_area_size(75);
            match axes {
                Axes::FromZero => {
                    let chart = builder.build_cartesian_2d(x_range, y_range)?;
                    draw_curve_panel(chart, panel.unit, curves, index, SeriesLabelPosition::LowerRight)?;
                }
                Axes::Logarithmic => {
                    let chart = builder.build_cartesian_2d(x_range.log_scale(), y_range.log_scale())?;
                    draw_curve_panel(chart, panel.unit, curves, index, SeriesLabelPosition::UpperLeft)?;
                }
            }
        }
        Ok(())
    })
}

/// Draws the panel with the index `panel`. Only the first panel has the legend.
fn draw_curve_panel<'a, 'b: 'a, Axis: Ranged<ValueType = f64> + ValueFormatter<f64>>(
    mut chart: ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>,
    unit: &str,
    curves: &[Curve],
    panel: usize,
    legend: SeriesLabelPosition,
) -> Result<()> {
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).x_labels(6).y_labels(6).x_desc("packets a second").y_desc(unit).label_style(FONT);
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).draw()?;

    for (curve, colour) in curves.iter().zip(CURVE_COLOURS) {
        let points = curve.points.iter().map(|point| (point.rate, point.figures[panel]));
        let stroke = colour.stroke_width(2);
        let series = chart.draw_series(LineSeries::new(points, stroke).point_size(2))?;
        series.label(curve.name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], stroke));
    }
    if panel == 0 {
        chart.configure_series_labels().position(legend).label_font(FONT).draw()?;
    }
    Ok(())
}

/// Has `draw` fill a white page, and writes that to `NAME.svg` in `folder`.
fn write_svg(folder: &Path, name: &str, height: u32, draw: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<()> {
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        draw(&page)?;
        page.present()?;
    }

    let path = folder.join(format!("{name}.svg"));
    let written = fs::create_dir_all(folder).and_then(|()| fs::write(&path, svg));
    written.with_context(|| format!("cannot write {}", path.display()))
}

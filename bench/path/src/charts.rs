//! The charts of the manual, as SVG.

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
const CURVES: [RGBColor; 5] = [OURS, RGBColor(86, 180, 233), RGBColor(0, 158, 115), RGBColor(213, 94, 0), THEIRS];

/// One panel of a bar chart.
pub struct Bars {
    pub title: String,
    pub bars: Vec<(&'static str, Summary)>,
}

/// One server's figure for each of two panels, by packets a second.
pub struct Curve {
    pub name: &'static str,
    pub points: Vec<(f64, [f64; 2])>,
}

/// Panels side by side, to one scale. A line over each bar marks the middle half of the rounds.
pub fn bars(folder: Option<&Path>, name: &str, unit: &str, panels: &[Bars]) -> Result<()> {
    let rows = panels.first().map_or(0, |panel| panel.bars.len());
    let end = panels.iter().flat_map(|panel| &panel.bars).map(|(_, bar)| 1.05 * bar.upper_quartile).fold(0.0, f64::max);
    draw(folder.filter(|_| rows > 0), name, 85 + 24 * rows as u32, |page| {
        for (area, Bars { title, bars }) in page.split_evenly((1, panels.len())).iter().zip(panels) {
            let mut builder = ChartBuilder::on(area);
            builder.caption(title, FONT).margin(8).margin_right(24).x_label_area_size(40).y_label_area_size(100);
            let mut chart = builder.build_cartesian_2d(0.0..end, -0.5..rows as f64 - 0.5)?;
            let label = |row: &f64| bars.iter().rev().nth(row.round() as usize).map_or("", |bar| bar.0).to_owned();
            let mut mesh = chart.configure_mesh();
            mesh.disable_y_mesh().max_light_lines(0).x_labels(5).x_desc(unit).label_style(FONT);
            mesh.y_labels(rows).y_label_formatter(&label).draw()?;
            for (row, (name, bar)) in bars.iter().rev().enumerate() {
                let (row, colour) = (row as f64, if name.starts_with("net64") { OURS } else { THEIRS });
                chart.draw_series([Rectangle::new([(0.0, row - 0.35), (bar.median, row + 0.35)], colour.filled())])?;
                chart.draw_series([PathElement::new([(bar.lower_quartile, row), (bar.upper_quartile, row)], BLACK)])?;
            }
        }
        Ok(())
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Axes {
    FromZero,
    Logarithmic,
}

/// Two panels side by side. Each has a title and a unit, and those of one unit have one scale.
pub fn curves(
    folder: Option<&Path>,
    name: &str,
    axes: Axes,
    panels: [(&str, &str); 2],
    curves: &[Curve],
) -> Result<()> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let range = |values: Vec<f64>| {
        let least = if axes == Axes::FromZero { 0.0 } else { values.iter().fold(f64::MAX, |a, b| a.min(b * 0.8)) };
        least..values.iter().fold(0.0, |a, b| f64::max(a, b * 1.15))
    };
    let rates = range(points().map(|point| point.0).collect());
    draw(folder.filter(|_| points().next().is_some()), name, 340, |page| {
        for (index, (area, (title, unit))) in page.split_evenly((1, 2)).iter().zip(panels).enumerate() {
            let alike = (0..2).filter(|&other| panels[other].1 == unit);
            let values = range(alike.flat_map(|other| points().map(move |point| point.1[other])).collect());
            let (mut builder, rates) = (ChartBuilder::on(area), rates.clone());
            builder.caption(title, FONT).margin(8).x_label_area_size(40).y_label_area_size(75);
            if axes == Axes::FromZero {
                plot(builder.build_cartesian_2d(rates, values)?, unit, curves, index, SeriesLabelPosition::LowerRight)?;
            } else {
                let chart = builder.build_cartesian_2d(rates.log_scale(), values.log_scale())?;
                plot(chart, unit, curves, index, SeriesLabelPosition::UpperLeft)?;
            }
        }
        Ok(())
    })
}

/// Only the first panel has the legend.
fn plot<'a, 'b: 'a, Axis: Ranged<ValueType = f64> + ValueFormatter<f64>>(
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
    for (curve, colour) in curves.iter().zip(CURVES) {
        let (points, stroke) =
            (curve.points.iter().map(|(rate, values)| (*rate, values[panel])), colour.stroke_width(2));
        let series = chart.draw_series(LineSeries::new(points, stroke).point_size(2))?;
        series.label(curve.name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], stroke));
    }
    if panel == 0 {
        chart.configure_series_labels().position(legend).label_font(FONT).draw()?;
    }
    Ok(())
}

/// Does nothing without a folder.
fn draw(
    folder: Option<&Path>,
    name: &str,
    height: u32,
    fill: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Result<()>,
) -> Result<()> {
    let Some(folder) = folder else { return Ok(()) };
    let (path, mut svg) = (folder.join(format!("{name}.svg")), String::new());
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        fill(&page)?;
        page.present()?;
    }
    let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, svg));
    written.with_context(|| format!("cannot write {}", path.display()))
}

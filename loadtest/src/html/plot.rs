//! Line plots as SVG. Their greys are fixed, so that the style sheet can find them and follow the reader's theme.

use plotters::{
    coord::ranged1d::{AsRangedCoord, ValueFormatter},
    prelude::*,
};

use super::escape;
use crate::numbers::rounded;

/// Told apart on light and on dark, and by most colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x3b, 0x82, 0xf6),
    RGBColor(0xe8, 0x83, 0x0c),
    RGBColor(0x10, 0xa3, 0x7f),
    RGBColor(0xb0, 0x62, 0xd6),
    RGBColor(0x22, 0xb8, 0xcf),
    RGBColor(0x9a, 0x8a, 0x50),
];
const TEXT: RGBColor = RGBColor(0x66, 0x66, 0x66);
const GRID: RGBColor = RGBColor(0xe5, 0xe5, 0xe5);
const TARGET: RGBColor = RGBColor(0xe5, 0x48, 0x4d);
/// Times that span more than this ratio get a logarithmic axis.
const WIDE: f64 = 30.0;

pub struct Line {
    pub server: usize,
    pub dashed: bool,
    pub points: Vec<(f64, f64)>,
}

pub struct Plot<'a> {
    pub title: &'a str,
    pub unit: &'a str,
    pub x_title: &'a str,
    /// Labels for x = 0, 1 and so on, in place of numbers.
    pub x_names: &'a [&'a str],
    pub may_be_logarithmic: bool,
    pub target: Option<f64>,
    pub lines: Vec<Line>,
}

pub fn css_colour(server: usize) -> String {
    let RGBColor(red, green, blue) = COLOURS[server % COLOURS.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// A card for each plot that has points.
pub fn draw_all(plots: &[Plot]) -> anyhow::Result<String> {
    plots.iter().filter(|plot| plot.points().next().is_some()).map(Plot::card).collect()
}

impl<'a> Plot<'a> {
    pub fn new(title: &'a str, unit: &'a str, x_title: &'a str, lines: Vec<Line>) -> Self {
        Self { title, unit, x_title, x_names: &[], may_be_logarithmic: false, target: None, lines }
    }

    pub fn of_times(title: &'a str, x_title: &'a str, lines: Vec<Line>) -> Self {
        Self { may_be_logarithmic: true, ..Self::new(title, "ms", x_title, lines) }
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.lines.iter().flat_map(|line| line.points.iter().copied())
    }

    fn card(&self) -> anyhow::Result<String> {
        let heights = || self.points().map(|point| point.1).chain(self.target);
        let (low, high) = (heights().fold(f64::MAX, f64::min), heights().fold(1e-3, f64::max));
        let (svg, scale) = if self.may_be_logarithmic && low > 0.0 && high > WIDE * low {
            let range = low / 1.5..high * 1.5;
            let marks = (-3..9).flat_map(|power| [1.0, 3.0].map(|digit| digit * 10f64.powi(power)));
            let marks = marks.filter(|mark| range.contains(mark)).collect();
            (self.svg(range.log_scale().with_key_points(marks))?, ", log scale")
        } else {
            (self.svg(0.0..high * 1.08)?, "")
        };
        let (title, unit) = (escape(self.title), escape(self.unit));
        Ok(format!(
            r#"<section class="card"><h3>{title} <small>{unit}{scale}</small></h3><div role="img" aria-label="{title}">{svg}</div></section>"#
        ))
    }

    fn svg<Y>(&self, heights: Y) -> anyhow::Result<String>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        let right = self.points().map(|point| point.0).fold(1e-3, f64::max) * 1.05;
        let left = if self.x_names.is_empty() { 0.0 } else { -0.15 };
        let x_label = |x: &f64| match self.x_names {
            [] => rounded(*x),
            names => names.get(x.round() as usize).copied().unwrap_or_default().to_owned(),
        };
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (400, 260)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .x_label_area_size(38)
                .y_label_area_size(44)
                .build_cartesian_2d(left..right, heights)?;
            let font = ("sans-serif", 15).into_font().color(&TEXT);
            chart
                .configure_mesh()
                .x_labels(if self.x_names.is_empty() { 7 } else { self.x_names.len() + 1 })
                .y_labels(7)
                .x_label_formatter(&x_label)
                .y_label_formatter(&|y| rounded(*y))
                .x_desc(self.x_title)
                .label_style(font.clone())
                .axis_desc_style(font)
                .axis_style(GRID)
                .bold_line_style(GRID)
                .max_light_lines(0)
                .draw()?;
            if let Some(target) = self.target {
                chart.draw_series(DashedLineSeries::new(
                    [(left, target), (right, target)],
                    2,
                    3,
                    TARGET.stroke_width(2),
                ))?;
            }
            for Line { server, dashed, points } in &self.lines {
                let (colour, points) = (COLOURS[server % COLOURS.len()], points.iter().copied());
                if *dashed {
                    chart.draw_series(DashedLineSeries::new(points.clone(), 6, 4, colour.stroke_width(1)))?;
                } else {
                    chart.draw_series(LineSeries::new(points.clone(), colour.stroke_width(2)))?;
                }
                let mark = if *dashed { colour.stroke_width(1) } else { colour.filled() };
                chart.draw_series(points.map(|point| Circle::new(point, 3, mark)))?;
            }
            area.present()?;
        }
        Ok(svg)
    }
}

//! A Gantt chart, whose size depends on the lanes and not on the tasks.

use std::io::{self, Write};

use super::{
    Time,
    path::CriticalPath,
    shortened,
    trace::{Category, Role, Trace},
};

/// In pixels.
const WIDTH: usize = 1000;
const MARGIN: f64 = 16.0;
const TOP: f64 = 58.0;
/// Anything narrower is merged with what shares its pixel.
const NARROWEST: f64 = 2.0;
/// What a letter of the font takes at most, near enough.
const LETTER: f64 = 7.0;

/// For the kinds that took longest, and then for the others, the runtime's own work, and transfers.
const COLOURS: [&str; 11] = [
    "#4e79a7", "#f2a93b", "#59a14f", "#b07aa1", "#76b7b2", "#9c755f", "#d6cf4b", "#f19cb5", "#8d99ae", "#444444",
    "#c9c9c9",
];
const OTHERS: usize = 8;
const CHORES: usize = 9;
const TRANSFERS: usize = 10;
const CRITICAL: &str = "#d00000";

fn escaped(name: &str, most: usize) -> String {
    shortened(name, most).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// Its start and end in pixels, its colour, and its name.
type Bar<'a> = (f64, f64, usize, &'a str);

struct Chart<'a> {
    out: &'a mut dyn Write,
    left: f64,
    row: f64,
    /// Pixels for a microsecond.
    scale: f64,
}

impl Chart<'_> {
    fn text(&mut self, x: f64, y: f64, anchor: &str, text: &str) -> io::Result<()> {
        writeln!(self.out, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
    }

    fn axis(&mut self, length: f64, bottom: f64) -> io::Result<()> {
        let decade = 10f64.powf((length / 8.0).log10().floor());
        let step = [1.0, 2.0, 5.0, 10.0]
            .map(|factor| factor * decade)
            .into_iter()
            .find(|step| length / step <= 10.0)
            .unwrap_or(length);
        for time in (0..=10).map(|index| f64::from(index) * step).filter(|&time| time <= length) {
            let x = self.left + time * self.scale;
            writeln!(self.out, r##"<path d="M{x:.1} {}V{bottom}" stroke="#e2e2e2"/>"##, TOP - 4.0)?;
            self.text(x, TOP - 9.0, "middle", &if time == 0.0 { "0".into() } else { Time(time).to_string() })?;
        }
        Ok(())
    }

    /// A column of merged tasks has the colour that took most of it, and is as high as they filled it.
    fn lane(&mut self, top: f64, bars: &[Bar<'_>]) -> io::Result<()> {
        let (left, height, mut columns) = (self.left, self.row * 0.8, vec![[0.0; COLOURS.len()]; WIDTH + 1]);
        for &(start, end, colour, name) in bars {
            if end - start < NARROWEST {
                for (column, shares) in columns.iter_mut().enumerate().take(end as usize + 1).skip(start as usize) {
                    shares[colour] += end.min(column as f64 + 1.0) - start.max(column as f64);
                }
                continue;
            }
            let (x, width, fill, title) = (left + start, end - start - 0.4, COLOURS[colour], escaped(name, 200));
            let title = format!("<title>{title}, {}</title>", Time((end - start) / self.scale));
            writeln!(
                self.out,
                r#"<rect x="{x:.1}" y="{top:.1}" width="{width:.1}" height="{height:.1}" fill="{fill}">{title}</rect>"#
            )?;
        }
        let look = |shares: &[f64; COLOURS.len()]| {
            let colour = (0..shares.len()).max_by(|&one, &other| shares[one].total_cmp(&shares[other])).unwrap_or(0);
            (colour, (shares.iter().sum::<f64>().min(1.0) * height).ceil().min(height))
        };
        let mut x = left;
        for run in Vec::from_iter(columns.iter().map(look)).chunk_by(PartialEq::eq) {
            let ((colour, filled), width) = (run[0], run.len());
            if filled > 0.0 {
                let (y, fill) = (top + height - filled, COLOURS[colour]);
                writeln!(
                    self.out,
                    r#"<rect x="{x:.1}" y="{y:.1}" width="{width}" height="{filled:.1}" fill="{fill}"/>"#
                )?;
            }
            x += width as f64;
        }
        Ok(())
    }

    /// A bar through the middle of each task on the path, and a thread between them. One that would move it on by less than a pixel
    /// is left out.
    fn critical(&mut self, steps: impl Iterator<Item = (f64, f64, f64)>) -> io::Result<()> {
        let (mut bars, mut reached) = (Vec::new(), f64::NEG_INFINITY);
        for (start, end, top) in steps {
            let ([start, end], y) = ([start, end].map(|time| self.left + time * self.scale), top + self.row * 0.4);
            if end - reached >= 1.0 {
                bars.push(format!("{:.1} {y:.1}H{end:.1}", start.min(end - 1.0)));
                reached = end;
            }
        }
        let style = format!(r#"fill="none" stroke="{CRITICAL}" pointer-events="none""#);
        if !bars.is_empty() {
            writeln!(self.out, r#"<path d="M{}" {style} stroke-width="0.8" stroke-dasharray="3 3"/>"#, bars.join("L"))?;
            writeln!(
                self.out,
                r#"<path d="M{}" {style} stroke-width="{:.1}"/>"#,
                bars.join("M"),
                (self.row / 8.0).max(1.5)
            )?;
        }
        Ok(())
    }
}

pub fn write(out: &mut dyn Write, trace: &Trace, path: &CriticalPath) -> io::Result<()> {
    let (scale, ranked) = (WIDTH as f64 / trace.length.max(1e-3), trace.by_time());
    let mut colours = vec![OTHERS; trace.kinds.len()];
    ranked.iter().take(OTHERS).enumerate().for_each(|(colour, &kind)| colours[kind] = colour);
    let (mut bars, mut is_used) = (vec![Vec::<Bar<'_>>::new(); trace.lanes.len()], [false; COLOURS.len()]);
    let steps = trace.steps.iter().filter_map(|step| {
        let colour = [Some(colours[step.kind]), Some(CHORES), Some(TRANSFERS), None][step.class as usize]?;
        Some((step.lane, step.start, step.end, colour, &trace.kinds[step.kind].name[..]))
    });
    for (lane, start, end, colour, name) in
        steps.chain(trace.copies.iter().map(|copy| (copy.lane, copy.start, copy.end, TRANSFERS, &copy.way[..])))
    {
        bars[lane].push((start * scale, end * scale, colour, name));
        is_used[colour] = true;
    }

    let shown = Vec::from_iter(
        (0..bars.len()).filter(|&lane| trace.lanes[lane].role == Role::Worker || !bars[lane].is_empty()),
    );
    let row = (1200.0 / shown.len().max(1) as f64).clamp(4.0, 40.0).floor();
    let mut tops = vec![TOP; bars.len()];
    shown.iter().enumerate().for_each(|(index, &lane)| tops[lane] = TOP + index as f64 * row);
    let longest = shown.iter().map(|&lane| shortened(&trace.lanes[lane].name, 40).chars().count()).max().unwrap_or(0);
    let (left, bottom) = (MARGIN + 8.0 + (LETTER * longest as f64).ceil(), TOP + shown.len() as f64 * row);

    let names = ranked.iter().map(|&kind| &trace.kinds[kind].name[..]).chain(std::iter::repeat("")).take(OTHERS);
    let names = names
        .chain(["other kinds", "the runtime", "transfers"])
        .zip(COLOURS)
        .zip(is_used)
        .filter(|&(_, is_used)| is_used);
    let (mut legend, mut x, mut y) = (Vec::new(), left, bottom + 12.0);
    for (name, colour) in names.map(|(entry, _)| entry).chain([("critical path", CRITICAL)]) {
        let width = 40.0 + LETTER * shortened(name, 48).chars().count() as f64;
        (x, y) = if x + width > left + WIDTH as f64 { (left, y + 20.0) } else { (x, y) };
        legend.push((x, y, name, colour));
        x += width;
    }

    let (width, height) = (left + WIDTH as f64 + 2.0 * MARGIN, y + 12.0 + MARGIN);
    let size = format!(r#"width="{width}" height="{height}""#);
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(out, r#"<rect {size} fill="white"/>"#)?;
    let mut chart = Chart { out, left, row, scale };
    let tasks = trace.steps.iter().filter(|step| step.class == Category::Task && !step.is_resumed).count();
    chart.text(
        left,
        22.0,
        "start",
        &format!("{tasks} tasks in {}, with a critical path of {}", Time(trace.length), Time(path.length)),
    )?;
    chart.axis(trace.length.max(1e-3), bottom)?;
    for (index, &lane) in shown.iter().enumerate() {
        if index % (14.0 / row).ceil() as usize == 0 {
            chart.text(left - 8.0, tops[lane] + row * 0.4 + 4.0, "end", &escaped(&trace.lanes[lane].name, 40))?;
        }
        chart.lane(tops[lane], &bars[lane])?;
    }
    chart.critical(
        path.steps.iter().map(|&step| &trace.steps[step]).map(|step| (step.start, step.end, tops[step.lane])),
    )?;
    for (x, y, name, colour) in legend {
        let height = if colour == CRITICAL { 4.0 } else { 12.0 };
        writeln!(
            chart.out,
            r#"<rect x="{x}" y="{}" width="14" height="{height}" fill="{colour}"/>"#,
            y + 6.0 - height / 2.0
        )?;
        chart.text(x + 20.0, y + 10.0, "start", &escaped(name, 48))?;
    }
    writeln!(chart.out, "</svg>")
}

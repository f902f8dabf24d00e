//! The task graph in Graphviz's language. The critical path is red, and what only orders tasks is a point.

use std::io::{self, Write};

use super::{
    Time,
    path::CriticalPath,
    shortened,
    trace::{Category, Trace},
};

/// Within quotes. Graphviz would also read an entity there.
fn escaped(name: &str) -> String {
    shortened(name, 1000).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

pub fn write(out: &mut dyn Write, trace: &Trace, path: &CriticalPath) -> io::Result<()> {
    let (mut is_critical, mut is_shown) = (vec![false; trace.steps.len()], vec![false; trace.steps.len()]);
    path.steps.iter().for_each(|&step| is_critical[step] = true);
    // A point is shown only if it lies between tasks.
    for &index in &trace.order {
        let step = &trace.steps[index];
        is_shown[index] = step.class == Category::Task || step.after.iter().any(|&before| is_shown[before]);
    }
    let mut is_needed = Vec::from_iter(trace.steps.iter().map(|step| step.class == Category::Task));
    for &index in trace.order.iter().rev() {
        is_shown[index] &= is_needed[index];
        trace.steps[index].after.iter().for_each(|&before| is_needed[before] |= is_shown[index]);
    }

    let names = Vec::from_iter(trace.kinds.iter().map(|kind| escaped(&kind.name)));
    writeln!(out, "digraph tasks {{\n  node [shape=box];")?;
    for (index, step) in trace.steps.iter().enumerate().filter(|&(index, _)| is_shown[index]) {
        let (name, colour) = (&names[step.kind], if is_critical[index] { ", color=red, penwidth=2" } else { "" });
        match step.class {
            Category::Task if step.failed => {
                writeln!(out, "  {index} [label=\"{name}\\nfailed or skipped\", style=dashed{colour}];")
            }
            Category::Task => writeln!(out, "  {index} [label=\"{name}\\n{}\"{colour}];", Time(step.length())),
            Category::Chore | Category::Transfer => writeln!(out, "  {index} [label=\"{name}\", shape=plaintext];"),
            Category::Order => writeln!(out, "  {index} [shape=point];"),
        }?;
        step.after
            .iter()
            .filter(|&&before| is_shown[before])
            .try_for_each(|before| writeln!(out, "  {before} -> {index};"))?;
    }
    writeln!(out, "}}")
}

//! A run as events of Chrome's trace format. docs/tracing.md lists them.

use std::{
    fmt,
    io::{self, Write},
};

use super::{
    replay::TracedTransfer,
    run::Run,
    steps::{StepClass, TracedStep},
};
use crate::base::{Direction, TraceNote};

/// A viewer becomes slow with more arrows than this, each of which is two events. Every step still lists what it
/// follows.
const MOST_ARROWS: usize = 200_000;
/// These lanes come after the workers'. Each device has two lanes for its copies.
const WAITS_LANE: usize = 2000;
const FIRST_COPY_LANE: usize = 3000;

/// Nanoseconds, written as microseconds.
#[derive(Clone, Copy)]
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("any text can be written as JSON")
}

struct EventWriter<'a> {
    out: &'a mut dyn Write,
    part: u32,
    /// The run's zero, in the file's time.
    shift: i64,
}

impl EventWriter<'_> {
    fn at(&self, time: u64) -> Micros {
        Micros(time.saturating_add_signed(self.shift))
    }

    fn event(&mut self, phase: char, lane: usize, time: u64, rest: fmt::Arguments<'_>) -> io::Result<()> {
        write!(
            self.out,
            ",\n{{\"ph\":\"{phase}\",\"pid\":{},\"tid\":{lane},\"ts\":{},{rest}}}",
            self.part,
            self.at(time)
        )
    }

    fn lane(&mut self, lane: usize, name: &str, role: &str) -> io::Result<()> {
        self.event(
            'M',
            lane,
            0,
            format_args!(r#""name":"thread_name","args":{{"name":{},"role":"{role}"}}"#, quoted(name)),
        )
    }

    /// Writes one end of an arrow. A viewer ties it to the slice that holds its time.
    fn arrow(&mut self, step: &TracedStep, is_head: bool, name: &str, id: fmt::Arguments<'_>) -> io::Result<()> {
        let (phase, time) = if is_head { ('f', step.start) } else { ('s', step.end.saturating_sub(1).max(step.start)) };
        self.event(phase, lane_of(step), time, format_args!(r#""cat":"{name}","name":"{name}","bp":"e","id":"{id}""#))
    }
}

/// Lanes count from 1, since viewers keep 0 for an idle thread.
fn lane_of(step: &TracedStep) -> usize {
    step.worker.map_or(WAITS_LANE, |worker| worker.index() + 1)
}

/// `workers` names the lanes of the cores and then the devices, and `cores` is the number of the former.
pub(crate) fn write(
    out: &mut dyn Write,
    run: &Run,
    (workers, cores): (&[String], usize),
    part: u32,
    shift: i64,
) -> io::Result<()> {
    let events = &mut EventWriter { out, part, shift };
    let (name, order) = run.rank.map_or((format!("runtime {part}"), 0), |rank| (rank.to_string(), rank.0));
    let until = events.at(run.end);
    events.event('M', 0, 0, format_args!(r#""name":"process_name","args":{{"name":"{name}","until":{until}}}"#))?;
    events.event('M', 0, 0, format_args!(r#""name":"process_sort_index","args":{{"sort_index":{order}}}"#))?;
    events.lane(WAITS_LANE, "submitters", "waits")?;
    for (index, name) in workers.iter().enumerate() {
        events.lane(index + 1, name, "worker")?;
        for (way, words) in ["to", "from"].iter().enumerate().filter(|_| index >= cores) {
            events.lane(FIRST_COPY_LANE + 2 * index + way, &format!("copies {words} worker {index}"), "copies")?;
        }
    }

    let mut arrows = 0;
    for (id, step) in run.steps.iter().enumerate() {
        let (category, name) = match step.class {
            StepClass::Task => ("task", &run.kinds[step.kind as usize][..]),
            StepClass::Chore => ("runtime", &run.kinds[step.kind as usize][..]),
            StepClass::Send => ("transfer", "send"),
            StepClass::Receive => ("transfer", "receive"),
            StepClass::Wait => ("order", "wait"),
            StepClass::Join => ("order", "join"),
        };
        let name = quoted(name);
        let flag = |is_on, text| if is_on { text } else { "" };
        let (resumed, failed) = (flag(step.is_resumed, r#","resumed":true"#), flag(step.failed, r#","failed":true"#));
        let (length, submitted, after) = (Micros(step.end - step.start), events.at(step.submitted), &step.after);
        let args = format_args!(r#""args":{{"id":{id},"after":{after:?},"submitted":{submitted}{resumed}{failed}}}"#);
        events.event(
            'X',
            lane_of(step),
            step.start,
            format_args!(r#""dur":{length},"cat":"{category}","name":{name},{args}"#),
        )?;
        for &before in after {
            arrows += 1;
            if arrows <= MOST_ARROWS {
                events.arrow(&run.steps[before as usize], false, "after", format_args!("{part}:{arrows}"))?;
                events.arrow(step, true, "after", format_args!("{part}:{arrows}"))?;
            }
        }
    }

    for (index, TracedTransfer { message, name, steps }) in run.transfers.iter().enumerate() {
        let ([first, last], bytes) = (steps.map(|id| &run.steps[id as usize]), message.bytes);
        let (way, step, id) = if message.is_sent { ("to", first, steps[0]) } else { ("from", last, steps[1]) };
        let head = format!(r#""cat":"message","name":"{way} {}","id2":{{"local":"{index:#x}"}}"#, message.peer);
        events.event(
            'b',
            WAITS_LANE,
            first.start,
            format_args!(r#"{head},"args":{{"bytes":{bytes},"{way}":"{name}","id":{id}}}"#),
        )?;
        events.event('e', WAITS_LANE, last.end, format_args!("{head}"))?;
        events.arrow(step, !message.is_sent, "message", format_args!("{name}"))?;
    }

    let mut alive = 0;
    for &(time, ref note) in &run.notes {
        match *note {
            TraceNote::BytesAlive { change } => {
                alive += change;
                let rest = format_args!(r#""cat":"memory","name":"declared data","args":{{"bytes":{alive}}}"#);
                events.event('C', 0, time, rest)?;
            }
            TraceNote::Copied { worker, link, bytes, seconds } => {
                let name = ["to the device", "from the device", "between devices"][link as usize];
                let (lane, length) = (
                    FIRST_COPY_LANE + 2 * worker.index() + usize::from(link == Direction::Out),
                    time.min((seconds * 1e9) as u64),
                );
                let rest =
                    format_args!(r#""dur":{},"cat":"copy","name":"{name}","args":{{"bytes":{bytes}}}"#, Micros(length));
                events.event('X', lane, time - length, rest)?;
            }
            TraceNote::Resized { ref context, workers } => {
                let name = quoted(&format!("context {context}"));
                events.event(
                    'C',
                    0,
                    time,
                    format_args!(r#""cat":"resize","name":{name},"args":{{"workers":{workers}}}"#),
                )?;
            }
            TraceNote::Opened(_) | TraceNote::RanOnDevice { .. } | TraceNote::EventCompleted { .. } => {}
        }
    }

    let (tasks, arrows) = (run.dropped, arrows.saturating_sub(MOST_ARROWS));
    if tasks > 0 || arrows > 0 {
        let end = run.steps.iter().map(|step| step.end).max().unwrap_or(0);
        events.event(
            'i',
            WAITS_LANE,
            end,
            format_args!(r#""cat":"dropped","name":"dropped","s":"p","args":{{"tasks":{tasks},"arrows":{arrows}}}"#),
        )?;
    }
    Ok(())
}

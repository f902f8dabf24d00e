//! Trace files.
//!
//! When a runtime ends, its recording becomes a [`run`]. The task graph is worked out only then, so that it doesn't
//! depend on which tasks had finished when.
//!
//! - [`replay`] reads each flow's journal, and builds the graph of [`steps`].
//! - [`nodes`] puts each access through the histories of the `graph` layer, which infer the dependencies as they do for
//!   a running flow.
//! - [`events`] writes the run in Chrome's trace format, and [`file`](mod@file) adds that to the file.
//! - [`headroom`] stops the replay with an error when memory is running out.

mod events;
mod file;
mod headroom;
mod nodes;
mod replay;
mod run;
mod steps;

use std::{path::PathBuf, sync::Arc};

use self::{file::TraceFile, run::Run};
use crate::{
    base::{Clock, Error, Mutex, Recorder, Recording, warn},
    schedule::{Runtime, Service},
};

/// Writes one runtime's trace when it ends.
pub(crate) struct TraceWriter {
    recorder: Arc<Recorder>,
    /// The names of the workers, and how many of them are cores.
    lanes: (Vec<String>, usize),
    /// It is taken when the trace is written.
    unwritten: Mutex<Option<UnwrittenTrace>>,
}

struct UnwrittenTrace {
    file: TraceFile,
    /// What [`Recorder::stop`] returned, if an attempt to write it has found no memory.
    stopped: Option<(Recording, u64)>,
}

impl TraceWriter {
    pub(crate) fn new(path: PathBuf, recorder: Arc<Recorder>, lanes: (Vec<String>, usize)) -> Result<Self, Error> {
        let file = TraceFile::open(path, recorder.clock().origin())?;
        Ok(Self { recorder, lanes, unwritten: Mutex::new(Some(UnwrittenTrace { file, stopped: None })) })
    }

    /// Empties the file, unless this process has done so.
    pub(crate) fn claim(path: PathBuf) -> Result<(), Error> {
        TraceFile::open(path, Clock::new().origin()).map(drop)
    }

    /// Stops recording, and writes what there is. Later calls do nothing, unless this one finds no memory.
    fn write(&self) -> Result<(), Error> {
        let Some(UnwrittenTrace { file, stopped }) = self.unwritten.lock().take() else { return Ok(()) };
        let ((mut recording, stopped_at), clock) =
            (stopped.unwrap_or_else(|| self.recorder.stop()), self.recorder.clock());
        let run = match Run::new(&self.recorder, &mut recording, stopped_at) {
            Ok(run) => run,
            Err(refusal) => {
                *self.unwritten.lock() = Some(UnwrittenTrace { file, stopped: Some((recording, stopped_at)) });
                return Err(refusal.needed_to("write the trace; free some, or lower TASKLANE_TRACE_MEMORY"));
            }
        };
        drop(recording);
        let lack = format_args!("the trace lacks the last {} tasks", run.dropped);
        match self.recorder.refusal() {
            _ if run.dropped == 0 => {}
            Some(refusal) => warn(format_args!("{lack}, because recording them {refusal}")),
            None => warn(format_args!("{lack}; raise TASKLANE_TRACE_MEMORY to keep them")),
        }
        file.append(|out, part, origin| {
            events::write(out, &run, (&self.lanes.0, self.lanes.1), part, clock.zero() + run.offset - origin)
        })
    }
}

impl Service for TraceWriter {
    fn finish(&self) {
        self.write().unwrap_or_else(|error| warn(format_args!("{error}")));
    }
}

impl Runtime {
    /// Ends the [trace](crate::Builder::trace), if there is one, and writes it now. The runtime's end does so too,
    /// but can only warn of a failure. If there is no memory to write it, the recording is kept for another attempt.
    pub fn end_trace(&self) -> Result<(), Error> {
        self.scheduler().check_process()?;
        self.scheduler().service::<TraceWriter>().map_or(Ok(()), TraceWriter::write)
    }
}

//! Trace files.
//!
//! When a runtime ends, its recording becomes a [`run`]. The task graph is worked out only then, so that it doesn't
//! depend on which tasks had finished when.
//!
//! - [`replay`] reads each flow's journal, and builds the graph of [`steps`].
//! - [`nodes`] puts each access through the histories of the `graph` layer, which infer the dependencies as they do for
//!   a running flow. [`geometry`] tells them which nodes overlap.
//! - [`events`] writes the run in Chrome's trace format, and [`file`](mod@file) adds that to the file.

mod events;
mod file;
mod geometry;
mod nodes;
mod replay;
mod run;
mod steps;

use std::{path::PathBuf, sync::Arc};

use self::{file::TraceFile, run::Run};
use crate::{
    base::{Clock, Error, Mutex, Recorder, warn},
    schedule::{Runtime, Service},
};

/// Writes one runtime's trace when it ends.
pub(crate) struct TraceWriter {
    recorder: Arc<Recorder>,
    /// The names of the workers, and how many of them are cores.
    lanes: (Vec<String>, usize),
    /// It is taken when the trace is written.
    file: Mutex<Option<TraceFile>>,
}

impl TraceWriter {
    pub(crate) fn new(path: PathBuf, recorder: Arc<Recorder>, lanes: (Vec<String>, usize)) -> Result<Self, Error> {
        let file = Mutex::new(Some(TraceFile::open(path, recorder.clock().origin())?));
        Ok(Self { recorder, lanes, file })
    }

    /// Empties the file, unless this process has done so.
    pub(crate) fn claim(path: PathBuf) -> Result<(), Error> {
        TraceFile::open(path, Clock::new().origin()).map(drop)
    }

    /// Stops recording, and writes what there is. Later calls do nothing.
    fn write(&self) -> Result<(), Error> {
        let Some(file) = self.file.lock().take() else { return Ok(()) };
        let (run, clock) = (Run::new(&self.recorder), self.recorder.clock());
        if run.dropped > 0 {
            warn(format_args!(
                "the trace lacks the last {} tasks; raise TASKLANE_TRACE_MEMORY to keep them",
                run.dropped
            ));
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
    /// but can only warn of a failure.
    pub fn end_trace(&self) -> Result<(), Error> {
        self.scheduler().check_process()?;
        self.scheduler().service::<TraceWriter>().map_or(Ok(()), TraceWriter::write)
    }
}

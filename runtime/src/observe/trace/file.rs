//! The file that all the runtimes of a run share, in one process or in many.
//!
//! A process empties the file when it first traces to it. Each runtime adds its part when it ends, under the file's
//! lock. All the ranks that talk to each other have begun before any of them can end. So none empties the file after a
//! part has been added, and they needn't send a message about it.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    path::{self, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde::Deserialize;

use crate::base::{Error, ErrorKind};

/// The version of the format. `tasklane report` reads every version up to this.
const VERSION: u32 = 1;
/// The first line is padded to this length, so that it can be rewritten.
const HEADER_LEN: usize = 96;
const OPENING: &str =
    "\n\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":1,\"name\":\"process_labels\",\"args\":{\"labels\":\"tasklane\"}}";
const CLOSING: &str = "\n]}\n";

/// The file's first line.
#[derive(Deserialize)]
struct FileHeader {
    /// What the file's times count from, in nanoseconds since 1970.
    origin: i64,
    parts: u32,
}

pub(crate) struct TraceFile {
    path: PathBuf,
    origin: i64,
}

impl TraceFile {
    pub(super) fn open(path: PathBuf, origin: i64) -> Result<Self, Error> {
        static EMPTIED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let this = Self { path: path::absolute(&path).unwrap_or(path), origin };
        let mut emptied = EMPTIED.lock().unwrap_or_else(PoisonError::into_inner);
        if !emptied.contains(&this.path) {
            this.lock()
                .and_then(|mut file| this.reset(&mut file))
                .map_err(|error| this.explain(ErrorKind::InvalidSetting, &error))?;
            emptied.insert(this.path.clone());
        }
        Ok(this)
    }

    fn explain(&self, kind: ErrorKind, error: &io::Error) -> Error {
        Error::new(kind, format!("can't write the trace to {}: {error}", self.path.display()))
    }

    fn lock(&self) -> io::Result<File> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it isn't a regular file"));
        }
        file.lock().map(|()| file)
    }

    fn reset(&self, file: &mut File) -> io::Result<FileHeader> {
        let header = FileHeader { origin: self.origin, parts: 0 };
        file.set_len(0)?;
        header.write(file)?;
        write!(file, "{OPENING}{CLOSING}").map(|()| header)
    }

    /// `write` is given the number of its part, and the file's origin. After a failure the file is as it was.
    pub(super) fn append(self, write: impl FnOnce(&mut dyn Write, u32, i64) -> io::Result<()>) -> Result<(), Error> {
        let append = || {
            let (mut file, mut text) = (self.lock()?, String::new());
            _ = (&file).take(HEADER_LEN as u64).read_to_string(&mut text);
            // The user may have moved the file away since the last runtime.
            let header = serde_json::from_str(&format!("{}}}", text.trim_end_matches([' ', ','])));
            let mut header: FileHeader = header.or_else(|_| self.reset(&mut file))?;
            header.parts += 1;
            let (end, mut out) =
                (file.seek(SeekFrom::End(-(CLOSING.len() as i64)))?, BufWriter::with_capacity(1 << 16, &file));
            let written = write(&mut out, header.parts, header.origin)
                .and_then(|()| write!(out, "{CLOSING}"))
                .and_then(|()| out.flush());
            drop(out.into_parts());
            if written.is_err() {
                file.set_len(end).and_then(|()| file.seek(SeekFrom::End(0))).and_then(|_| write!(file, "{CLOSING}"))?;
            }
            written.and_then(|()| header.write(&mut file))
        };
        append().map_err(|error| self.explain(ErrorKind::OutOfResources, &error))
    }
}

impl FileHeader {
    fn write(&self, file: &mut File) -> io::Result<()> {
        let line = format!(
            r#"{{"tasklane":{VERSION},"displayTimeUnit":"ns","origin":{},"parts":{},"#,
            self.origin, self.parts
        );
        file.rewind()?;
        file.write_all(format!("{line:HEADER_LEN$}").as_bytes())
    }
}

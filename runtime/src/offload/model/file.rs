//! The models on disk: JSON, with a format name and a version.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process,
};

use serde::{Deserialize, Serialize};

use super::{Measure, curve::Curve};
use crate::base::{Error, ErrorKind, warn};

const FORMAT: &str = "tasklane-models";
const VERSION: u64 = 1;
/// A larger file isn't one of ours: saving stops short of this, and leaves out first what the run had no use for.
const MOST_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ModelKey {
    pub(super) kind: String,
    pub(super) measure: Measure,
    pub(super) worker: String,
}

pub(crate) type Curves = BTreeMap<ModelKey, Curve>;

#[derive(Deserialize)]
struct Heading {
    format: String,
    version: u64,
}

#[derive(Deserialize)]
struct ModelsFile {
    models: Vec<StoredModel>,
}

#[derive(Serialize, Deserialize)]
struct StoredModel {
    #[serde(flatten)]
    entry: ModelKey,
    #[serde(flatten)]
    curve: Curve,
}

enum FileFault {
    Damaged(String),
    /// It can't be used, but there may be nothing wrong with it.
    Refused(String),
}

/// Returns the file's own path, which no change of directory and no link will lead astray, and what it holds.
pub(crate) fn open(given: PathBuf) -> Result<(PathBuf, Curves), Error> {
    let refuse = |fault| Error::new(ErrorKind::InvalidSetting, format!("the models file {given:?} {fault}"));
    let path = fs::canonicalize(&given).or_else(|_| std::path::absolute(&given));
    let path = path.map_err(|error| refuse(format!("has no place: {error}")))?;
    match read(&path) {
        Ok(entries) => Ok((path, entries)),
        Err(FileFault::Refused(fault)) => Err(refuse(fault)),
        Err(FileFault::Damaged(fault)) => {
            let names = (1..).map(|number| path.with_added_extension(format!("damaged-{number}")));
            let aside = { names }.find(|name| !name.exists()).expect("the numbers go on");
            match fs::rename(&path, &aside) {
                // Another process has just done the same.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                moved => moved.map_err(|error| refuse(format!("is damaged ({fault}), and can't be moved: {error}")))?,
            }
            warn(format_args!("the models file {path:?} is damaged ({fault}); it is now {aside:?}"));
            Ok((path, Curves::new()))
        }
    }
}

fn read(path: &Path) -> Result<Curves, FileFault> {
    let (unreadable, mut bytes) = (|error| FileFault::Refused(format!("can't be read: {error}")), Vec::new());
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Curves::new()),
        Ok(found) if !found.is_file() => return Err(FileFault::Refused("is not a plain file; name one".into())),
        Ok(found) if found.len() > MOST_BYTES as u64 => {
            return Err(FileFault::Refused(format!(
                "has {} bytes, and the limit is {MOST_BYTES}; name another",
                found.len()
            )));
        }
        _ => File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)).map_err(unreadable)?,
    };
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if text.trim_ascii().is_empty() {
        return Ok(Curves::new());
    }
    let damaged = |error: serde_json::Error| FileFault::Damaged(format!("it is not our UTF-8 JSON: {error}"));
    match serde_json::from_slice(text).map_err(damaged)? {
        Heading { format, .. } if format != FORMAT => {
            return Err(FileFault::Damaged(format!("its format is {format:?}")));
        }
        Heading { version: VERSION, .. } => {}
        Heading { version, .. } => {
            return Err(FileFault::Refused(format!(
                "has version {version}, and this tasklane reads {VERSION}; name another"
            )));
        }
    }
    let ModelsFile { models } = serde_json::from_slice(text).map_err(damaged)?;
    let check = |StoredModel { entry, curve }| match curve.is_sound() {
        true => Ok((entry, curve)),
        false => Err(FileFault::Damaged(format!("the figures for {:?} are impossible", entry.kind))),
    };
    models.into_iter().map(check).collect()
}

/// A reader finds the old file or the new one, whole, even after a crash.
pub(crate) fn save(path: &Path, entries: impl Iterator<Item = (ModelKey, Curve)>) -> Result<(), Error> {
    let (mut text, mut separator) = (format!(r#"{{"format": "{FORMAT}", "version": {VERSION}, "models": ["#), "");
    for (entry, curve) in entries {
        let line = serde_json::to_string(&StoredModel { entry, curve }).expect("it has only strings and numbers");
        if text.len() + line.len() + 16 <= MOST_BYTES {
            text.extend([std::mem::replace(&mut separator, ","), "\n", &line]);
        }
    }
    text += "\n]}\n";

    let draft = path.with_added_extension(format!("{}-{:08x}.tmp", process::id(), fastrand::u32(..)));
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create_new(&draft)?;
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&draft, path))
    };
    write().map_err(|error| {
        _ = fs::remove_file(&draft);
        Error::new(ErrorKind::InvalidSetting, format!("the models file {path:?} can't be written: {error}"))
    })
}

//! What the runtime has learnt about how long things take. Each kind of task, and each kind of copy, has a [`curve`]
//! for each class of worker.
//!
//! There is no calibration. A class that knows too little is given a real task as a *trial*, one at a time. One that
//! has been passed over gets another when the work done elsewhere makes its cost negligible, so no class is ruled out
//! for ever.

pub(super) mod copies;
mod curve;
mod file;

use std::{borrow::Cow, path::PathBuf, sync::Arc};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use self::{
    curve::Curve,
    file::{Curves, ModelKey},
};
use crate::base::{Error, Label, Mutex, SourceLine};

/// Past this many names, a task's kind is its source line, so that a name for each task doesn't fill the memory.
const MOST_NAMES: usize = 4096;
/// A class is tried again when the work elsewhere is this many times its own cost. That doubles with each try.
const PATIENCE: f64 = 32.0;
const MOST_DOUBLINGS: i32 = 5;

/// Workers that are alike: the CPU's cores, or the devices with one driver and one name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Class(usize);

impl Class {
    pub(crate) const CPU: Self = Self(0);
}

/// What a size counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Measure {
    Flops,
    Bytes,
    BytesCopied,
}

/// One kind of task or of copy, by class.
pub(crate) struct Kind(Mutex<Vec<Experience>>);

#[derive(Default)]
struct Experience {
    curve: Curve,
    is_on_trial: bool,
    retrials: i32,
    /// Seconds of this kind on other classes, since it was last measured.
    elsewhere: f64,
}

pub(crate) struct Forecast {
    /// None until there has been a measurement.
    pub(super) seconds: Option<f64>,
    /// A trial is due if it would cost less than this.
    pub(super) trial_budget: f64,
}

impl Kind {
    fn with_curve<R>(&self, Class(class): Class, look: impl FnOnce(&Curve) -> R) -> R {
        look(&self.0.lock()[class].curve)
    }

    pub(super) fn forecast(&self, class: Class, size: f64) -> Forecast {
        let Experience { curve, is_on_trial, retrials, elsewhere } = &self.0.lock()[class.0];
        // A core's time scales with the size. A device's small tasks show only its latency.
        let is_ignorant = curve.samples < 2 || class != Class::CPU && curve.is_far_from(size);
        let budget = if is_ignorant { f64::INFINITY } else { elsewhere / PATIENCE / 2_f64.powi(*retrials) };
        Forecast { seconds: curve.predict(size, f64::INFINITY), trial_budget: if *is_on_trial { 0.0 } else { budget } }
    }

    pub(super) fn record(&self, Class(class): Class, size: f64, seconds: f64) {
        let classes = &mut *self.0.lock();
        classes.iter_mut().for_each(|other| other.elsewhere += seconds);
        let own = &mut classes[class];
        own.retrials = MOST_DOUBLINGS.min(own.retrials + i32::from(own.is_on_trial && own.curve.samples >= 2));
        own.elsewhere = 0.0;
        own.curve.record(size, seconds);
    }
}

/// Keeps further trials of a kind away from a class.
pub(crate) struct Trial(Arc<Kind>, Class);

impl Trial {
    pub(super) fn begin(kind: &Arc<Kind>, class: Class) -> Self {
        kind.0.lock()[class.0].is_on_trial = true;
        Self(kind.clone(), class)
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.0.0.lock()[self.1.0].is_on_trial = false;
    }
}

pub(crate) struct Models {
    /// What the file calls each class.
    classes: Vec<String>,
    file: Option<PathBuf>,
    kinds: Mutex<ModelIndex>,
}

#[derive(Default)]
struct ModelIndex {
    /// By measure, and then by name.
    named: [FxHashMap<Cow<'static, str>, Arc<Kind>>; 3],
    /// Shortcuts to those that are named for a source line, by its address.
    lines: FxHashMap<(usize, usize), Arc<Kind>>,
    /// The file's curves that this run has had no use for.
    stored: Curves,
}

impl Models {
    /// For the CPU and these devices, whose classes are returned too.
    pub(super) fn new(
        devices: impl Iterator<Item = String>,
        file: Option<PathBuf>,
    ) -> Result<(Self, Vec<Class>), Error> {
        let mut classes = vec![String::from("cpu")];
        let classify = |name: String| {
            Class(classes.iter().position(|known| *known == name).unwrap_or_else(|| {
                classes.push(name);
                classes.len() - 1
            }))
        };
        let devices = devices.map(classify).collect();
        let (file, stored) = file.map(file::open).transpose()?.unzip();
        let kinds = Mutex::new(ModelIndex { stored: stored.unwrap_or_default(), ..ModelIndex::default() });
        Ok((Self { classes, file, kinds }, devices))
    }

    fn find(&self, kinds: &mut ModelIndex, name: Cow<'static, str>, measure: Measure) -> Arc<Kind> {
        let kind = kinds.named[measure as usize].entry(name).or_insert_with_key(|name| {
            let experience = |worker: &String| {
                let entry = ModelKey { kind: name.to_string(), measure, worker: worker.clone() };
                Experience { curve: kinds.stored.remove(&entry).unwrap_or_default(), ..Experience::default() }
            };
            Arc::new(Kind(Mutex::new(self.classes.iter().map(experience).collect())))
        });
        kind.clone()
    }

    fn link(&self, name: &'static str) -> Arc<Kind> {
        self.find(&mut self.kinds.lock(), name.into(), Measure::BytesCopied)
    }

    pub(super) fn task(&self, label: &Label, measure: Measure) -> Arc<Kind> {
        let kinds = &mut *self.kinds.lock();
        let named = &kinds.named[measure as usize];
        if let Some(name) = label.name.as_ref().filter(|&name| named.len() < MOST_NAMES || named.contains_key(name)) {
            return named.get(name).cloned().unwrap_or_else(|| self.find(kinds, name.clone(), measure));
        }
        let line = (std::ptr::from_ref(label.location).addr(), measure as usize);
        kinds.lines.get(&line).cloned().unwrap_or_else(|| {
            let kind = self.find(kinds, SourceLine(label.location).to_string().into(), measure);
            kinds.lines.entry(line).or_insert(kind).clone()
        })
    }

    /// Seconds, by flops if that kind has had any, and otherwise by bytes.
    pub(super) fn predict(&self, name: &str, class: Class, size: f64) -> Option<f64> {
        let kinds = self.kinds.lock();
        [Measure::Flops, Measure::Bytes].into_iter().find_map(|measure| match kinds.named[measure as usize].get(name) {
            Some(kind) => kind.forecast(class, size).seconds,
            None => {
                let entry = ModelKey { kind: name.into(), measure, worker: self.classes[class.0].clone() };
                kinds.stored.get(&entry)?.predict(size, f64::INFINITY)
            }
        })
    }

    /// Does nothing without a file.
    pub(super) fn save(&self) -> Result<(), Error> {
        let Some(path) = &self.file else { return Ok(()) };
        let (kinds, mut fresh) = (self.kinds.lock(), Curves::new());
        for (measure, named) in [Measure::Flops, Measure::Bytes, Measure::BytesCopied].into_iter().zip(&kinds.named) {
            for (name, kind) in named {
                let experience = kind.0.lock();
                let measured = self.classes.iter().zip(&*experience).filter(|(_, own)| own.curve.samples > 0);
                let entry = |worker: &String| ModelKey { kind: name.to_string(), measure, worker: worker.clone() };
                fresh.extend(measured.map(|(worker, own)| (entry(worker), own.curve.clone())));
            }
        }
        let stored = kinds.stored.clone();
        drop(kinds);
        file::save(path, fresh.into_iter().chain(stored))
    }
}

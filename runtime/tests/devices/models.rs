//! The models file.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use tasklane::{Error, ErrorKind, Runtime, devices::Device};

use crate::{
    CORE, FIRST, builder,
    harness::expect,
    raising,
    rig::{Rig, mock::Mock},
};

/// A file of version 1, which every later release must read.
const VERSION_1: &str = r#"{"format": "tasklane-models", "version": 1, "models": [
{"kind":"gemm","measure":"flops","worker":"cpu","samples":7,"points":[{"size":100.0,"seconds":0.5},{"size":900.0,"seconds":2.5}]},
{"kind":"gemm","measure":"flops","worker":"cuda: Another Card","samples":2,"points":[{"size":100.0,"seconds":0.125}]}
]}
"#;

/// A path in an empty folder.
pub fn scratch_file(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("models").join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder.join("models.json")
}

fn open(file: &Path) -> Result<Runtime, Error> {
    builder(&Mock::pair()[..1]).models(file).build()
}

fn files_beside(file: &Path) -> Vec<String> {
    let names =
        fs::read_dir(file.parent().unwrap()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    std::collections::BTreeSet::from_iter(names).into_iter().collect()
}

#[test]
fn what_one_run_learns_the_next_starts_with() {
    let (file, name) = (scratch_file("kept").join("new folder/models.json"), "a \"name\",\nwith ünïcode");
    let runtime = open(&file).unwrap();
    runtime.scope(|flow| raising::<Mock, _>(flow.task(flow.own(0_u64).update()).name(name)).submit()).unwrap();
    let (learnt, latency) = (runtime.predict(name, FIRST, 8).unwrap(), crate::status(&runtime).uploads.latency);
    drop(runtime);
    let runtime = open(&file).unwrap();
    assert!(runtime.predict(name, FIRST, 8).unwrap().abs_diff(learnt) <= Duration::from_nanos(1));
    assert!(crate::status(&runtime).uploads.latency.unwrap().abs_diff(latency.unwrap()) <= Duration::from_nanos(1));
    assert_eq!(files_beside(&file), ["models.json"]);
}

#[test]
fn a_file_reads_as_people_save_it_and_keeps_what_this_machine_has_no_use_for() {
    let file = scratch_file("saved");
    for text in [VERSION_1.into(), format!("\u{feff}{VERSION_1}"), VERSION_1.replace('\n', "\r\n\t")] {
        fs::write(&file, text).unwrap();
        let runtime = open(&file).unwrap();
        assert_eq!(runtime.predict("gemm", CORE, 500), Some(Duration::from_millis(1500)));
        drop(runtime);
        assert_eq!(fs::read_to_string(&file).unwrap(), VERSION_1);
    }
    fs::write(&file, "").unwrap();
    assert!(open(&file).is_ok() && files_beside(&file) == ["models.json"]);
}

#[test]
fn a_damaged_file_is_set_aside_whole() {
    let file = scratch_file("damaged");
    let texts = [
        &VERSION_1[..150],
        "my notes",
        &VERSION_1.replace("0.5", "-0.5"),
        &VERSION_1.replace("900.0", "9.0"),
        &VERSION_1.replace("tasklane-models", "other"),
        &"[".repeat(100_000),
    ];
    for (number, text) in (1..).zip(texts) {
        fs::write(&file, text).unwrap();
        assert_eq!(open(&file).unwrap().predict("gemm", CORE, 500), None);
        assert_eq!(fs::read_to_string(file.with_added_extension(format!("damaged-{number}"))).unwrap(), text);
    }
}

#[test]
fn a_file_that_is_not_ours_to_replace_is_an_error_and_is_left_alone() {
    let (file, newer) = (scratch_file("refused"), VERSION_1.replace("\"version\": 1", "\"version\": 2"));
    fs::write(&file, &newer).unwrap();
    expect(open(&file), ErrorKind::InvalidSetting, &["models.json", "has version 2"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), newer);
    expect(open(file.parent().unwrap()), ErrorKind::InvalidSetting, &["not a plain file"]);
    fs::File::create(&file).unwrap().set_len(17 << 20).unwrap();
    expect(open(&file), ErrorKind::InvalidSetting, &["the limit is 16777216"]);

    fs::remove_file(&file).unwrap();
    let runtime = open(&file).unwrap();
    fs::create_dir(&file).unwrap();
    expect(runtime.save_models(), ErrorKind::InvalidSetting, &["can't be written"]);
    assert_eq!(files_beside(&file), ["models.json"]);
}

/// A file that release 0.1.0 wrote on a machine with one OpenCL device.
const RELEASED: &str = include_str!("../stored/models-v1.json");

#[derive(Debug, Deserialize)]
struct Model {
    kind: String,
    measure: String,
    worker: String,
    samples: u64,
    points: Vec<Point>,
}

#[derive(Debug, Deserialize)]
struct Point {
    size: f64,
    seconds: f64,
}

/// Reads a file's models without the runtime's help, in a fixed order.
fn models_in(text: &str) -> Vec<Model> {
    let mut file: serde_json::Value = serde_json::from_str(text).unwrap();
    let mut models: Vec<Model> = serde_json::from_value(file["models"].take()).unwrap();
    models.sort_by_key(|model| (model.kind.clone(), model.worker.clone()));
    models
}

/// Checks that a runtime which was opened on `text` saves every figure of it again, and has set no file aside.
fn assert_saved_whole(runtime: &Runtime, file: &Path, text: &str) {
    assert_eq!(files_beside(file), ["models.json"]);
    fs::remove_file(file).unwrap();
    runtime.save_models().unwrap();
    let (saved, stored) = (models_in(&fs::read_to_string(file).unwrap()), models_in(text));
    assert_eq!((saved.len(), stored.len()), (8, 8));
    for (saved, stored) in saved.iter().zip(&stored) {
        let [found, expected] =
            [saved, stored].map(|it| (&it.kind, &it.measure, &it.worker, it.samples, it.points.len()));
        assert_eq!(found, expected);
        // Reading a number from JSON may change its last bit.
        let is_same = |(a, b): (&Point, &Point)| a.size == b.size && (a.seconds / b.seconds - 1.0).abs() < 1e-12;
        assert!(saved.points.iter().zip(&stored.points).all(is_same), "{saved:?} was {stored:?}");
    }
}

#[test]
fn the_released_file_opens_whole_and_loses_nothing_when_it_is_saved() {
    let file = scratch_file("released");
    fs::write(&file, RELEASED).unwrap();
    let runtime = open(&file).unwrap();
    for (kind, bytes, nanos) in [("advance", 16472, 696), ("apply", 14408, 1913), ("turn", 8208, 257)] {
        assert_eq!(runtime.predict(kind, CORE, bytes), Some(Duration::from_nanos(nanos)), "{kind}");
        assert_eq!(runtime.predict(kind, FIRST, bytes), None, "the file's device is not this one");
    }
    assert_saved_whole(&runtime, &file, RELEASED);
}

#[test]
fn the_released_file_gives_its_figures_to_a_device_of_the_same_name() {
    // The mock can take the device's name, but not that of its driver.
    let (file, text) = (scratch_file("released device"), RELEASED.replace("opencl: ", "mock: "));
    fs::write(&file, &text).unwrap();
    let mut mock = Mock::new(0);
    mock.properties.name = "pthread-haswell-AMD EPYC".into();
    let runtime = builder(&[Device::new(mock)]).models(&file).build().unwrap();
    for (kind, bytes, nanos) in [("advance", 16472, 14030), ("apply", 14408, 19721), ("turn", 8208, 24434)] {
        assert_eq!(runtime.predict(kind, FIRST, bytes), Some(Duration::from_nanos(nanos)), "{kind}");
    }
    // The stored copies of 8 bytes took 11.418 µs in and 28.024 µs out, which is nearly all latency.
    let status = crate::status(&runtime);
    assert_eq!([status.uploads, status.downloads].map(|link| link.latency.unwrap().as_micros()), [11, 28]);
    assert_saved_whole(&runtime, &file, &text);
}

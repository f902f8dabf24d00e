//! The `tasklane` command, as a user runs it.
#![cfg(not(loom))]

mod report;

use std::{fs, path::PathBuf, process::Command};

fn folder(name: &str) -> PathBuf {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("command").join(name);
    fs::create_dir_all(&folder).map(|()| folder).unwrap()
}

/// Runs it among these files. Returns whether it succeeded, its output and its errors.
fn tasklane(name: &str, files: &[(&str, &str)], arguments: &str) -> (bool, String, String) {
    let folder = folder(name);
    files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    let output =
        Command::new(env!("CARGO_BIN_EXE_tasklane")).current_dir(folder).args(arguments.split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

const PLATFORM: &str = "<platform version='4.1'><cluster radical='0-3' speed='1Gf' bw='1kBps' lat='0'/></platform>";

#[test]
fn replay_ends_with_the_simulated_time() {
    let files = [("p.xml", PLATFORM), ("t.txt", "0 compute 1e9\n0 send 1 0 984\n0 send 1 4 1\n1 recv 0 0 984\n")];
    let (ok, out, errors) =
        tasklane("replay", &files, "replay --platform p.xml --factors 0:1:0.5 --cross-traffic 0 t.txt");
    assert!(ok && out.starts_with("ranks: 2\n") && out.ends_with("\nsimulated time: 3.000000000000\n"), "{out}");
    assert_eq!(errors, "warning: rank 1 never received 1 bytes with tag 4 that rank 0 sent at t.txt:3\n");
    assert!(tasklane("replay", &files, "replay --platform p.xml --ranks 9 t.txt").1.starts_with("ranks: 9\n"));

    for (arguments, cause) in [
        ("p.xml --ranks 1 t.txt", "error: t.txt:4: rank 1 is out of range"),
        ("p.xml --detach-below 0 t.txt", "t.txt:3: rank 0 waits for rank 1 to receive"),
        ("t.txt p.xml", "error: t.txt:1: this isn't well-formed XML"),
        ("p.xml none.txt", "error: none.txt: No such file"),
        ("p.xml --factors 1:2 t.txt", "give three numbers"),
    ] {
        let (ok, out, errors) = tasklane("replay", &files, &format!("replay --platform {arguments}"));
        assert!(!ok && out.is_empty() && errors.contains(cause), "{errors}");
    }
}

#[test]
fn the_doctor_sees_a_narrow_mask_spares_a_trace_and_fails_on_a_bad_setting() {
    let trace = folder("doctor").join("run.json");
    fs::write(&trace, "the user's").unwrap();
    let doctor = |workers| {
        let mut command = Command::new("taskset");
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let cpu =
            status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start().split(['-', ',', '\n']).next().unwrap();
        let output = command
            .args(["-c", cpu, env!("CARGO_BIN_EXE_tasklane"), "doctor"])
            .env("TASKLANE_WORKERS", workers)
            .env("TASKLANE_TRACE", &trace)
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    let (ok, out) = doctor("3");
    let topics = [
        "1 usable",
        "widen the mask",
        "quota:",
        "huge pages:",
        "/dev/shm:",
        "OpenCL",
        "CUDA",
        "MPI:",
        "passed: 16000 tasks on 3 workers",
    ];
    assert!(ok && topics.iter().all(|topic| out.contains(topic)), "{out}");
    assert_eq!(fs::read_to_string(&trace).unwrap(), "the user's");
    let (ok, out) = doctor("many");
    assert!(!ok && out.contains("FAILED: TASKLANE_WORKERS is \"many\""), "{out}");
}

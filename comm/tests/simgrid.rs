//! Fresh traces on fresh platforms take the time that SimGrid itself gives. It needs `smpirun`, from Debian's `libsimgrid-dev`.
//!
//! `SEEDS=5000 cargo test --release -p tasklane-comm --features sim --test simgrid` looks harder.

use std::{env, fmt::Write, fs, path::Path, process::Command};

use fastrand::Rng;
use tasklane_comm::sim::{Platform, Simulation, Trace};

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn platform(rng: &mut Rng) -> String {
    let (hosts, mut body) = (rng.usize(1..13), String::new());
    let link = |rng: &mut Rng, [bandwidth, latency, sharing]: [&str; 3], policies: &[&str]| {
        let rates = ["10MBps", "1Gbps", "300MiBps", "2.5e9Bps"];
        let (rate, delay, policy) =
            (pick(rng, &rates), pick(rng, &["0s", "900ns", "50us", "2ms", "30ms"]), pick(rng, policies));
        format!("{bandwidth}='{rate}' {latency}='{delay}' {sharing}='{policy}'")
    };
    let host = |rng: &mut Rng| {
        format!("speed='{}' core='{}'", pick(rng, &["1Gf", "350Mf", "4e9f"]), pick(rng, &["1", "1", "2", "3"]))
    };
    if rng.bool() {
        let (host, own) = (host(rng), link(rng, ["bw", "lat", "sharing_policy"], &["SPLITDUPLEX", "SHARED"]));
        let backbone = link(rng, ["bb_bw", "bb_lat", "bb_sharing_policy"], &["SHARED", "FATPIPE"]);
        // Where transfers of unequal weights fill a fatpipe, SimGrid's result hangs on its rounding. So none do here.
        let (backbone, loopback) = (pick(rng, &["", &backbone]), "loopback_bw='5GBps' loopback_lat='1us'");
        let loopback = if backbone.contains("FATPIPE") || rng.bool() { loopback } else { "" };
        body = format!(
            "<cluster id='c' prefix='n' suffix='' radical='0-{}' {host} {own} {backbone} {loopback}/>",
            hosts - 1
        );
    } else {
        (0..hosts).for_each(|id| _ = writeln!(body, "<host id='h{id}' {}/>", host(rng)));
        let links = Vec::from_iter((0..6).map(|_| match rng.u8(..5) {
            0 => "bandwidth='1PBps' latency='1ms' sharing_policy='FATPIPE'".into(),
            _ => link(rng, ["bandwidth", "latency", "sharing_policy"], &["SHARED", "SPLITDUPLEX"]),
        }));
        links.iter().enumerate().for_each(|(id, link)| _ = writeln!(body, "<link id='l{id}' {link}/>"));
        for (from, to) in (0..hosts).flat_map(|from| (0..from).map(move |to| (from, to))) {
            _ = write!(body, "<route src='h{from}' dst='h{to}'>");
            let count = rng.usize(1..4);
            for id in rng.choose_multiple(0..links.len(), count) {
                let direction = if links[id].contains("SPLIT") { pick(rng, &["UP", "DOWN"]) } else { "NONE" };
                _ = write!(body, "<link_ctn id='l{id}' direction='{direction}'/>");
            }
            body += "</route>\n";
        }
        body = format!("<zone id='z' routing='Full'>\n{body}</zone>");
    }
    let prologue = "<?xml version='1.0'?>\n<!DOCTYPE platform SYSTEM \"https://simgrid.org/simgrid.dtd\">";
    format!("{prologue}\n<platform version='4.1'>\n{body}\n</platform>\n")
}

fn trace(rng: &mut Rng, ranks: usize) -> String {
    let mut lines = vec![vec!["init".to_owned()]; ranks];
    let size = |rng: &mut Rng| {
        (2f64.powf(rng.f64() * 20.0) as u64 - 1, pick(rng, &["0", "1", "2", "3", "4", "5", "6", "7", "11", "24"]))
    };
    for _ in 0..rng.usize(1..12) {
        let ((count, kind), root, flops) = (size(rng), rng.usize(..ranks), rng.u32(..3) * 1_000_000);
        let everywhere = match rng.u8(..9) {
            0 => "barrier".into(),
            1 => format!("bcast {count} {root} {kind}"),
            2 => format!("reduce {count} {flops} {root} {kind}"),
            3 => format!("allreduce {count} {flops} {kind}"),
            4 if ranks.is_power_of_two() => format!("alltoall {count} {count} {kind} {kind}"),
            _ => {
                // The ranks meet their messages in one order, so none of these deadlocks.
                let mut waits = Vec::new();
                for _ in 0..rng.usize(1..3 * ranks) {
                    let (from, to, tag, (count, kind)) =
                        (rng.usize(..ranks), rng.usize(..ranks), rng.u8(..3), size(rng));
                    lines[from].extend(rng.bool().then(|| format!("compute {}", rng.u32(..20_000_000))));
                    for (me, peer, action) in [(from, to, "send"), (to, from, "recv")] {
                        let is_started = from == to || rng.u8(..4) > 0;
                        lines[me]
                            .push(format!("{}{action} {peer} {tag} {count} {kind}", if is_started { "i" } else { "" }));
                        waits.extend((is_started && rng.bool()).then(|| (me, format!("wait {from} {to} {tag}"))));
                    }
                }
                waits.into_iter().for_each(|(me, wait)| lines[me].push(wait));
                "waitall 1".into()
            }
        };
        lines.iter_mut().for_each(|lines| lines.push(everywhere.clone()));
    }
    let of_rank = |(rank, lines): (usize, Vec<String>)| {
        lines.into_iter().chain(["finalize".into()]).map(move |line| format!("{rank} {line}\n"))
    };
    lines.into_iter().enumerate().flat_map(of_rank).collect()
}

fn simgrid(folder: &Path, ranks: usize) -> f64 {
    let algorithms =
        ["barrier:ompi_recursivedoubling", "bcast:binomial_tree", "reduce:binomial", "allreduce:rdb", "alltoall:pair"];
    fs::write(folder.join("list"), "trace.txt\n").unwrap();
    let mut command = Command::new("smpirun");
    command.current_dir(folder).args(["-np", &ranks.to_string(), "-platform", "platform.xml", "-replay", "list"]);
    command.args(algorithms.map(|choice| format!("--cfg=smpi/{choice}"))).arg("--log=smpi_replay.fmt:%.12r%e%m%n");
    // Its lazy updates now and then miss a link, when two transfers begin at one moment.
    command.args(["--cfg=network/optim:Full", "--cfg=network/maxmin-selective-update:no"]);
    let log = String::from_utf8(command.output().expect("this test needs SimGrid's smpirun").stderr).unwrap();
    let time = log.lines().rev().find_map(|line| line.split_once(" Simulation time")?.0.parse().ok());
    time.unwrap_or_else(|| panic!("{log}"))
}

#[test]
fn random_traces_take_the_time_that_simgrid_gives() {
    let differences = (0..env::var("SEEDS").map_or(150, |seeds| seeds.parse().unwrap())).filter_map(|seed| {
        let (mut rng, folder) =
            (Rng::with_seed(seed), Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("simgrid/{seed}")));
        let ranks = if rng.bool() { 1 << rng.usize(1..5) } else { rng.usize(1..14) };
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("platform.xml"), platform(&mut rng)).unwrap();
        fs::write(folder.join("trace.txt"), trace(&mut rng, ranks)).unwrap();

        let simulation = Simulation::new(&Platform::read(folder.join("platform.xml")).unwrap());
        let ours = simulation.replay(&Trace::read(folder.join("trace.txt"), None).unwrap(), |_| ()).unwrap().seconds;
        let theirs = simgrid(&folder, ranks);
        if (ours - theirs).abs() > 1e-5 * theirs + 1e-8 {
            return Some(format!("{}: {ours:.12} in place of {theirs:.12}", folder.display()));
        }
        fs::remove_dir_all(folder).map(|()| None).unwrap()
    });
    let differences = Vec::from_iter(differences);
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

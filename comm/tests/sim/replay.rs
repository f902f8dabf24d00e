use std::{collections::BTreeSet, fs, path::Path};

use tasklane_comm::{
    Error, ErrorKind,
    sim::{Network, Platform, Report, Simulation, Trace},
};

use crate::{assert_near, cluster, suite::assert_fails};

pub const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sim/cases");

fn replay(simulation: &Simulation, text: &str) -> Result<Report<()>, Error> {
    simulation.replay(&Trace::from_text("t", text, None)?, |_| ())
}

/// A byte takes a second, and so does a flop.
fn slow(hosts: usize) -> Simulation {
    let xml =
        format!("<platform version='4.1'><cluster radical='0-{}' speed='1f' bw='1Bps' lat='0'/></platform>", hosts - 1);
    let network = Network::default().factors([]).header(0).cross_traffic(0.0).detach_below(0);
    Simulation::new(&Platform::from_xml("slow", &xml).unwrap()).network(network)
}

#[test]
fn every_recorded_case_takes_the_time_that_simgrid_gave() {
    let (cases, table) = (Path::new(CASES), fs::read_to_string(format!("{CASES}/expected.csv")).unwrap());
    for row in table.lines().skip(1) {
        let [_, trace, platform, ranks, seconds] = *row.split(',').collect::<Vec<_>>() else { panic!("{row}") };
        let trace = Trace::read(cases.join(trace), ranks.parse::<usize>().unwrap()).unwrap();
        let (simulation, mut begun) = (Simulation::new(&Platform::read(cases.join(platform)).unwrap()), 0);
        let report = simulation.replay(&trace, |count| begun = count).unwrap();
        println!("{row}");
        assert_near(report.seconds, seconds.parse().unwrap());
        assert_eq!((begun, report.leftovers), (trace.actions(), vec![]));
    }
    assert_eq!(table.lines().count(), 27);
}

#[test]
fn the_further_actions_take_the_time_of_their_algorithms() {
    for (action, seconds) in [
        ("sleep 2.5", 2.5),
        ("sendRecv 5 RIGHT 5 LEFT 1 1", 20.0),
        ("allgather 2 2", 6.0),
        ("allgatherv OWN 1 2 3 4", 12.0),
        ("gather 2 2 1", 6.0),
        ("gatherv OWN 1 2 3 4 1", 8.0),
        ("scatter 1e1 1e1 3 0 0", 240.0),
        ("scatterv 1 2 3 4 OWN", 9.0),
        ("alltoallv 8 2 2 2 2 8 2 2 2 2", 6.0),
        ("reducescatter 2 2 2 2 7", 13.0),
        ("scan 3 1", 7.0),
        ("exscan 3 0 1", 24.0),
        ("init doubles\nME bcast 1", 16.0),
        ("location main.c 7\nME comm_size\nME comm_split\nME comm_dup\nME compute 1", 1.0),
    ] {
        let line = |me: usize| {
            let words = [("ME", me), ("RIGHT", (me + 1) % 4), ("LEFT", (me + 3) % 4), ("OWN", me + 1)];
            words.iter().fold(format!("ME {action}\n"), |line, (word, value)| line.replace(word, &value.to_string()))
        };
        println!("{action}");
        assert_near(replay(&slow(4), &(0..4).map(line).collect::<String>()).unwrap().seconds, seconds);
    }
}

#[test]
fn a_test_never_blocks_and_a_wait_may_follow_it() {
    let trace = "0 isend 1 0 10\n0 test 0 1 0\n0 compute 4\n0 wait 0 1 0\n\
                 1 irecv 0 0 10\n1 compute 11\n1 test 0 1 0\n1 wait 0 1 0";
    let report = replay(&slow(2), trace).unwrap();
    assert_eq!([report.ranks[0].finish, report.ranks[0].waiting(), report.seconds], [10.0, 6.0, 11.0]);
}

#[test]
fn transfers_on_one_route_share_it_equally_as_they_come_and_go() {
    // Two transfers have 8 and 18 bytes left when the third joins them. They end after 3 × 1, 2 × 7 and 10 more seconds.
    let sender = "0 isend 1 0 10\n0 isend 1 1 20\n0 sleep 4\n0 isend 1 2 1\n";
    let receiver = "1 irecv 0 0 10\n1 irecv 0 1 20\n1 irecv 0 2 1\n";
    for (tag, end) in [(2, 7.0), (0, 21.0), (1, 31.0)] {
        let trace = format!("{sender}{receiver}1 wait 0 1 {tag}\n1 sleep 100");
        assert_near(replay(&slow(2), &trace).unwrap().seconds, 100.0 + end);
    }
}

#[test]
fn a_wildcard_may_take_any_of_many_senders_first() {
    const SENDERS: usize = 40;
    let lines = (1..=SENDERS).map(|rank| format!("{rank} send 0 0 1\n0 sleep 1\n0 recv -333 0 1\n"));
    let (trace, mut firsts) = (String::from_iter(lines), BTreeSet::new());
    for seed in 1..400 {
        let report = replay(&slow(SENDERS + 1).seed(seed), &trace).unwrap();
        firsts.extend(report.ranks.iter().position(|rank| rank.finish < 2.5));
    }
    assert_eq!(firsts.len(), SENDERS);
}

#[test]
fn a_deadlock_gives_each_rank_with_its_line() {
    let outcome = replay(&slow(3), "0 send 1 7 1\n1 compute 2\n1 recv 2 7 1\n2 init");
    let expected = "deadlock after 2.000000000 s of simulated time:\n  \
                    t:1: rank 0 waits for rank 1 to receive 1 bytes with tag 7\n  \
                    t:3: rank 1 waits for a message from rank 2 with tag 7, but rank 2 has finished";
    assert_fails(outcome, ErrorKind::Deadlock, expected);
    assert_fails(
        replay(&slow(2), "0 barrier\n1 bcast 1 0"),
        ErrorKind::Deadlock,
        "t:2: rank 1 waits for a message from rank 0 in bcast",
    );
}

#[test]
fn a_message_that_nobody_receives_is_reported() {
    let report = replay(&cluster(2), "0 send 1 7 3\n1 init").unwrap();
    assert_eq!(report.leftovers, ["rank 1 never received 3 bytes with tag 7 that rank 0 sent at t:1"]);
}

//! What each rank reports at a wait, and how the reports show that the ranks have run different programs.

use serde::{Deserialize, Serialize};
use tasklane_comm::Rank;

use super::remote_error::RemoteError;

/// The rank that collects the reports, announces aborts and looks for deadlocks.
pub(crate) const COORDINATOR: Rank = Rank(0);

/// Sums up the uses that a rank and one peer have made of each other's data. Both must have the same count and digest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PeerSummary {
    pub(super) peer: usize,
    pub(super) count: u64,
    pub(super) digest: u64,
    /// The source line of the last use.
    pub(super) last: String,
}

/// What a rank sends the coordinator when its own tasks have finished.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Whether the rank is at the flow's end, and not in a wait.
    pub(super) is_last: bool,
    /// The rank's earliest failure, with its task's sequence number.
    pub(super) failure: Option<(u64, RemoteError)>,
    pub(super) failures: u64,
    pub(super) skipped: u64,
    /// How many data have been registered, and a digest of their shapes and owners.
    pub(super) data: [u64; 2],
    /// These are sorted by peer, and leave out the peers with which no data have been shared.
    #[serde(rename = "dealings")]
    pub(super) peer_summaries: Vec<PeerSummary>,
}

/// Describes the first sign that the ranks have not run the same program. The reports are in the order of the ranks.
pub(crate) fn find_divergence(reports: &[Report]) -> Option<String> {
    let (first, nothing) = (reports.first()?, PeerSummary { last: "none".into(), ..PeerSummary::default() });
    for (rank, report) in (0..).map(Rank).zip(reports) {
        if report.data != first.data {
            let (theirs, ours) = (report.data[0], first.data[0]);
            return Some(format!(
                "{rank} has registered {theirs} data and {COORDINATOR} {ours}, or with other shapes or owners"
            ));
        }
        for ours in &report.peer_summaries {
            let all = &reports.get(ours.peer)?.peer_summaries;
            let theirs = all.binary_search_by_key(&rank.0, |theirs| theirs.peer).map_or(&nothing, |at| &all[at]);
            if (ours.count, ours.digest) != (theirs.count, theirs.digest) {
                let side = |rank, side: &PeerSummary| format!("{} on {rank} (the last: {})", side.count, side.last);
                let (here, there) = (side(rank, ours), side(Rank(ours.peer), theirs));
                return Some(format!(
                    "the uses that two ranks make of each other's data aren't the same: {here}, and {there}"
                ));
            }
        }
        if report.is_last != first.is_last {
            let (ends, waits) = if report.is_last { (rank, COORDINATOR) } else { (COORDINATOR, rank) };
            return Some(format!("{waits} is in a wait while {ends} is at the flow's end"));
        }
    }
    None
}

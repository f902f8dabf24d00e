//! Runs the calling test again as the ranks of an MPI job, on loopback and within a time limit.

use std::{
    env,
    process::{Command, Output},
    sync::Mutex,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    SharedMemory,
    /// The nearest thing to a cluster: TCP under Open MPI, and a node for each rank under MPICH.
    Remote,
}

pub fn is_open_mpi() -> bool {
    tasklane_comm::Mpi::library().starts_with("Open MPI")
}

/// In a rank, the size that its world must have.
pub fn expected_ranks() -> Option<usize> {
    Some(env::var("EXPECTED_RANKS").ok()?.parse().unwrap())
}

pub fn launch(ranks: usize, network: Network, seconds: u32) -> Output {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let (debian_name, flags) = match (is_open_mpi(), network) {
        (true, Network::SharedMemory) => ("mpiexec.openmpi", "--mca btl self,vader"),
        (true, Network::Remote) => ("mpiexec.openmpi", "--mca btl self,tcp --mca osc pt2pt"),
        (false, Network::SharedMemory) => ("mpiexec.mpich", ""),
        (false, Network::Remote) => ("mpiexec.mpich", "-genv MPIR_CVAR_NOLOCAL 1"),
    };
    let always = match is_open_mpi() {
        true => {
            "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo"
        }
        false => "-launcher fork -hosts 127.0.0.1 -genv UCX_NET_DEVICES lo -genv UCX_TLS self,sm",
    };
    let mut command = Command::new("timeout");
    command.args(["-k", "5", &seconds.to_string(), &env::var("MPIEXEC").unwrap_or(debian_name.into())]);
    command.args(always.split_whitespace()).args(flags.split_whitespace()).args(["-n", &ranks.to_string()]);
    command.arg(env::current_exe().unwrap()).args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env("EXPECTED_RANKS", ranks.to_string()).output().unwrap()
}

pub fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into_owned()
}

/// Launches each of the `jobs`, and calls `rank` in their processes with the size that the world must have.
pub fn on(jobs: &[(usize, Network)], rank: impl FnOnce(usize)) {
    if let Some(ranks) = expected_ranks() {
        return rank(ranks);
    }
    for &(ranks, network) in jobs {
        let output = launch(ranks, network, 120);
        let (status, text) = (output.status, text(&output));
        assert!(
            status.success() && text.matches("1 passed").count() == ranks,
            "{ranks} ranks, {network:?}: {status}\n{text}"
        );
    }
}

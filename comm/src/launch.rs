//! Running a rank's entry function, on whichever back end the program was built and started for.

use alloc::string::String;
use std::{
    env,
    panic::{self, AssertUnwindSafe},
};

use crate::{BoxError, Comm, Error, ErrorKind, Local, error::error};

/// Runs `main` as this process's rank, or ranks.
///
/// | If | The ranks are |
/// |---|---|
/// | `TASKLANE_RANKS` is set | that many threads, as with [`Local`] |
/// | the feature `mpi` is on | MPI's, as with `Mpi` |
/// | neither | just one |
pub fn run(main: impl Fn(&Comm) -> Result<(), BoxError> + Send + Sync + 'static) -> Result<(), Error> {
    let ranks = match env::var_os("TASKLANE_RANKS").filter(|text| !text.is_empty()) {
        Some(text) => text
            .to_string_lossy()
            .trim()
            .parse()
            .map_err(|_| error!(InvalidArgument, "TASKLANE_RANKS is {text:?}, which isn't a number of ranks"))?,
        #[cfg(feature = "mpi")]
        None => return crate::Mpi::new().run(main),
        #[cfg(not(feature = "mpi"))]
        None => 1,
    };
    if let Some(launched) = launched_ranks() {
        return Err(error!(
            InvalidArgument,
            "a launcher started {launched} processes that wouldn't meet; build with the feature `mpi`, and unset TASKLANE_RANKS"
        ));
    }
    Local::new(ranks).run(main).map(drop)
}

/// How many processes Open MPI's or MPICH's launcher started, if it was more than one.
pub(crate) fn launched_ranks() -> Option<usize> {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
        .filter(|&ranks| ranks > 1)
}

/// Calls an entry function, and turns whatever escapes it into an error that names the rank.
pub(crate) fn enter<T>(comm: &Comm, main: impl FnOnce(&Comm) -> Result<T, BoxError>) -> Result<T, Error> {
    let rank = comm.rank();
    match panic::catch_unwind(AssertUnwindSafe(|| main(comm))) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(cause)) => Err(Error::caused_by(ErrorKind::RankFailed, alloc::format!("{rank} failed: {cause}"), cause)),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
            Err(error!(RankFailed, "{rank} panicked: {}", text.unwrap_or("(with no message)")))
        }
    }
}

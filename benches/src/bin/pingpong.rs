//! A message to and fro between two ranks, through `Comm` and through `MPI_Send` and `MPI_Recv`, in turn.

use mpi::ffi;
use tasklane::comm::{Comm, Error, Mpi, Rank, RawComm};
use tasklane_benches::timing::{race, seconds};

fn through_comm(comm: &Comm, buffer: &mut [u8], trips: usize) -> Result<(), Error> {
    let (me, other) = (comm.rank().0, Rank(1 - comm.rank().0));
    (0..2 * trips).try_for_each(|leg| {
        if leg % 2 == me { comm.send(other, 0, buffer) } else { comm.receive(other, 0, buffer).map(drop) }
    })
}

fn through_mpi(raw: RawComm, me: usize, buffer: &mut [u8], trips: usize) {
    let (data, count, other) = (buffer.as_mut_ptr().cast(), buffer.len() as i32, 1 - me as i32);
    for leg in 0..2 * trips {
        // SAFETY: the handle is alive, and both ranks' buffers have this length.
        let code = unsafe {
            match leg % 2 == me {
                true => ffi::MPI_Send(data, count, ffi::RSMPI_UINT8_T, other, 0, raw),
                false => ffi::MPI_Recv(data, count, ffi::RSMPI_UINT8_T, other, 0, raw, ffi::RSMPI_STATUS_IGNORE),
            }
        };
        assert_eq!(code, 0);
    }
}

fn main() -> Result<(), Error> {
    Mpi::new().run(|comm| {
        if comm.size() != 2 {
            return Err(format!("this needs 2 ranks, and has {}", comm.size()).into());
        }
        for (bytes, trips) in [(8, 5_000), (1 << 20, 50)] {
            let mut buffer = vec![1u8; bytes];
            let [raw, ours] = race(41, |side| {
                comm.barrier()?;
                let taken = seconds(|| match side {
                    0 => comm.with_raw(|raw| through_mpi(raw, comm.rank().0, &mut buffer, trips)),
                    _ => through_comm(comm, &mut buffer, trips),
                });
                taken.map(|taken| taken * 1e9 / (2 * trips) as f64)
            })?;
            if comm.rank() == Rank(0) {
                println!(
                    r#"{{"bytes": {bytes}, "raw_ns": {raw:.0}, "tasklane_ns": {ours:.0}, "ratio": {:.3}}}"#,
                    ours / raw
                );
            }
        }
        Ok(())
    })
}

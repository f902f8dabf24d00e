//! The conformance suite on MPI, and what only MPI has. Each test launches its own jobs, and fails if it can't.

mod launcher;
mod suite;

use std::time::{Duration, SystemTime};

use launcher::{
    Network::{Remote, SharedMemory},
    on,
};
use mpi::{ffi, traits::*};
use suite::{Outcome, assert_fails};
use tasklane_comm::{Comm, ErrorKind, Mpi, Op, Rank, Threading, TokenLock, Window};

fn conform(world: &Comm, ranks: usize) -> Outcome {
    assert_eq!(world.size(), ranks);
    macro_rules! run {
        ($($module:ident::$case:ident,)*) => {$(
            if world.rank() == Rank(0) {
                eprintln!("{:.3?} {}", world.now(), stringify!($case));
            }
            let comm = world.duplicate()?;
            suite::$module::$case(&comm)?;
            comm.close()?;
        )*};
    }
    suite::for_each_case!(run);
    Ok(())
}

#[test]
fn the_suite_passes_on_one_node() {
    on(&[(1, SharedMemory), (2, SharedMemory), (4, SharedMemory)], |ranks| {
        Mpi::new().run(|comm| conform(comm, ranks)).unwrap();
    });
}

#[test]
fn the_suite_passes_over_a_network() {
    on(&[(2, Remote), (4, Remote)], |ranks| Mpi::new().run(|comm| conform(comm, ranks)).unwrap());
}

#[test]
fn the_suite_passes_with_thread_multiple() {
    on(&[(2, SharedMemory)], |ranks| {
        Mpi::new().threading(Threading::Multiple).run(|comm| conform(comm, ranks)).unwrap();
    });
}

#[test]
fn messages_and_windows_over_2_gib_arrive_whole() {
    const LEN: usize = (1 << 28) + 12_345;
    on(&[(2, SharedMemory)], |ranks| {
        let job = Mpi::new().run(|comm| {
            assert_eq!(comm.size(), ranks);
            let marks = || (0..LEN).step_by(4099).chain([LEN - 1]);
            let marked = |data: &[usize]| data.len() == LEN && marks().all(|at| data[at] == at);
            if comm.rank() == Rank(0) {
                let mut data = vec![0; LEN];
                marks().for_each(|at| data[at] = at);
                comm.send(Rank(1), 0, &data)?;
                comm.send(Rank(1), 0, &data[..3])?;
                let mut window = Window::new(comm, 0)?;
                window.put(Rank(1), 0, &data)?;
                return Ok(window.access(|_| ())?);
            }
            assert_eq!(comm.probe(Rank(0), 0)?.count::<usize>(), LEN);
            let (mut data, _) = comm.receive_vec(Rank(0), 0)?;
            assert!(marked(&data));
            assert_eq!(comm.receive(Rank(0), 0, &mut data)?.count::<usize>(), 3);
            drop(data);
            assert!(Window::new(comm, LEN)?.access(|part| marked(part))?);
            Ok(())
        });
        job.unwrap();
    });
}

/// The others sleep for longer than the launcher may take, so only an abort ends them.
fn a_failure_ends_the_job(fail: fn() -> Outcome, message: &str) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    if let Some(ranks) = launcher::expected_ranks() {
        let job = Mpi::new().run(|comm| {
            assert_eq!(comm.size(), ranks);
            let (_window, _progress) = (Window::<u8>::new(comm, 1)?, comm.progress().start()?);
            match comm.rank().0 {
                0 => comm.barrier()?,
                1 => std::thread::sleep(Duration::from_secs(1000)),
                _ => eprintln!("\nfailing at {} s", now()),
            }
            fail()
        });
        unreachable!("{job:?}");
    }
    let output = launcher::launch(3, SharedMemory, 60);
    let (ended, text) = (now(), launcher::text(&output));
    assert!(
        output.status.code().is_some_and(|code| (1..124).contains(&code)) && text.contains(message),
        "{}\n{text}",
        output.status
    );
    let failed: f64 = text.split("failing at ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(ended - failed < 5.0);
}

#[test]
fn an_error_ends_the_job() {
    a_failure_ends_the_job(|| Err("no input".into()), "rank 2 failed: no input");
}

#[test]
fn a_panic_ends_the_job() {
    a_failure_ends_the_job(|| panic!("no input"), "rank 2 panicked: no input");
}

#[test]
fn a_detached_send_outlives_its_ranks_function_and_handles_outlive_mpi() {
    on(&[(2, SharedMemory), (2, Remote)], |ranks| {
        let job = Mpi::new().run(|comm| {
            assert_eq!(comm.size(), ranks);
            let (window, lock) = (Window::<u8>::new(comm, 1)?, TokenLock::over_rma(comm, Rank(0))?);
            let kept = (
                comm.clone(),
                window,
                lock.ticket()?,
                comm.start_receive(Rank(0), 9, vec![0u8])?,
                comm.progress().start()?,
            );
            match comm.rank().0 {
                0 => comm.send_detached(Rank(1), 0, vec![3u8; 1 << 22])?,
                _ => assert!(comm.receive_vec::<u8>(Rank(0), 0)?.0 == vec![3; 1 << 22]),
            }
            Ok(kept)
        });
        let (comm, window, _ticket, receive, _guard) = job.unwrap();
        assert_fails(comm.barrier(), ErrorKind::Closed, "finalised");
        assert_fails(window.put(Rank(0), 0, &[1]), ErrorKind::Closed, "finalised");
        assert_fails(receive.wait(), ErrorKind::Closed, "finalised");
        assert!(!comm.progress().statistics().running);
        assert_fails(Mpi::new().run(|_| Ok(())), ErrorKind::InvalidArgument, "only once");
    });
}

#[test]
fn the_progress_thread_can_be_stopped_within_with_raw() {
    on(&[(1, SharedMemory)], |ranks| {
        let job = Mpi::new().run(|comm| {
            assert_eq!(comm.size(), ranks);
            let (guard, receive) = (comm.progress().start()?, comm.start_receive(Rank(0), 0, vec![0u8])?);
            comm.with_raw(|_| {
                drop(receive);
                std::thread::sleep(Duration::from_millis(20));
                drop(guard);
            })?;
            Ok(comm.poll()?)
        });
        job.unwrap();
    });
}

#[test]
fn a_chore_that_calls_with_raw_gets_an_error() {
    on(&[(1, SharedMemory)], |_| {
        let job = Mpi::new().run(|comm| {
            let (own, (sender, receiver)) = (comm.clone(), std::sync::mpsc::channel());
            let guard = comm.progress().start()?;
            comm.on_poll(move || sender.send(own.with_raw(|_| ())).is_err());
            assert_fails(receiver.recv()?, ErrorKind::Deadlock, "a chore called `with_raw`");
            comm.with_raw(|_| ())?;
            Ok(guard.stop()?)
        });
        job.unwrap();
    });
}

#[test]
fn a_rank_that_gives_up_leaves_no_other_inside_mpi() {
    on(&[(2, SharedMemory)], |ranks| {
        let job = Mpi::new().run(|world| {
            assert_eq!(world.size(), ranks);
            let (comm, is_late) = (world.duplicate()?, world.rank() == Rank(0));
            if is_late {
                world.receive::<u8>(Rank(1), 0, &mut [])?;
            } else {
                // A chore runs only while a call waits, so this says that rank 1 is in the constructor.
                let sender = world.clone();
                world.on_poll(move || {
                    sender.send::<u8>(Rank(0), 0, &[]).unwrap();
                    false
                });
            }
            let made = comm.with_time_limit(Duration::from_secs(if is_late { 0 } else { 1 })).duplicate();
            // Rank 0 gives up at its first wait, if it has one. Either way, both ranks must come out and meet again.
            assert!(made.err().is_none_or(|error| error.kind() == ErrorKind::TimedOut));
            assert_eq!(world.all_gather(&[world.rank().0])?, [0, 1]);
            Ok(())
        });
        job.unwrap();
    });
}

/// Adopts the application's communicator in each way, and leaves everything open for the application's own finalising.
fn adopt(level: mpi::Threading, ranks: usize) -> Outcome {
    // SAFETY: a constant.
    assert_fails(unsafe { Comm::adopt_raw(ffi::RSMPI_COMM_WORLD) }, ErrorKind::InvalidArgument, "hasn't been started");
    let (universe, given) = mpi::initialize_with_threading(level).unwrap();
    let world = universe.world();
    assert_eq!((given, world.size() as usize), (level, ranks));
    assert_fails(Mpi::new().run(|_| Ok(())), ErrorKind::InvalidArgument, "Comm::adopt");

    let comm = Comm::adopt(&world)?;
    // SAFETY: the handles are alive.
    let twin = unsafe {
        assert_fails(Comm::adopt_raw(ffi::RSMPI_COMM_NULL), ErrorKind::InvalidArgument, "null");
        Comm::adopt_fortran(comm.to_fortran()?)?
    };
    assert_eq!(twin.all_gather(&[world.rank()])?, Vec::from_iter(0..world.size()));
    twin.close()?;
    // SAFETY: the handle is alive, and nothing is sent.
    let send = |raw| unsafe { ffi::MPI_Send(std::ptr::null(), 0, ffi::RSMPI_UINT8_T, world.rank() ^ 1, 4, raw) };
    assert_eq!(comm.with_raw(send)?, 0);
    assert_eq!(comm.receive::<u8>(Rank(comm.rank().0 ^ 1), 4, &mut [])?.bytes, 0);
    if level == mpi::Threading::Multiple {
        // SAFETY: the handles are MPI's own.
        unsafe { ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN) };
    }
    suite::messages::a_wrong_size_or_address_is_an_error_and_the_next_message_is_whole(&comm)?;

    let guard = comm.progress().start();
    if level != mpi::Threading::Multiple {
        assert_fails(guard.as_ref().map_err(Clone::clone), ErrorKind::Threading, "call `poll` instead");
        assert_fails(comm.with_raw(|_| comm.poll())?, ErrorKind::Threading, "with_raw");
    }
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| comm.poll()).join().unwrap());
    assert_eq!(elsewhere.is_ok(), level >= mpi::Threading::Serialized);

    let (lock, window) = (TokenLock::over_rma(&comm, Rank(0))?, Window::<u32>::new(&comm, 1)?);
    let token = lock.lock()?;
    window.fetch_and_op(Rank(0), 0, Op::Sum, 1)?;
    std::thread::spawn(|| drop(token)).join().unwrap();
    while window.fetch_and_op(Rank(0), 0, Op::Sum, 0)? < ranks as u32 {
        comm.poll()?;
    }
    comm.barrier()?;
    drop(universe);
    assert!(!comm.progress().statistics().running);
    assert_fails(comm.poll(), ErrorKind::Closed, "finalised");
    Ok(())
}

#[test]
fn an_adopted_funnelled_mpi_is_called_by_its_main_thread_alone() {
    on(&[(2, SharedMemory), (2, Remote)], |ranks| adopt(mpi::Threading::Funneled, ranks).unwrap());
}

#[test]
fn an_adopted_serialised_mpi_gets_no_background_calls() {
    on(&[(2, Remote)], |ranks| adopt(mpi::Threading::Serialized, ranks).unwrap());
}

#[test]
fn an_adopted_mpi_ends_the_progress_thread_when_it_is_finalised() {
    on(&[(2, SharedMemory)], |ranks| adopt(mpi::Threading::Multiple, ranks).unwrap());
}

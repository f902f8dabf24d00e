use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tasklane::{
    Flow, Owners, Reduction, Split,
    comm::{Comm, Rank},
    each,
};

use crate::{Outcome, builder};

pub fn tasks_run_where_their_data_are_and_only_owners_allocate(comm: &Comm) -> Outcome {
    let (made, ran, mut own) = (AtomicUsize::new(0), AtomicUsize::new(0), 0);
    builder().build()?.scope_on(comm, |flow| {
        let (made, mark) = (&made, |bit: usize| {
            let ran = &ran;
            move || _ = ran.fetch_or(1 << bit, Relaxed)
        });
        let declare = |owner| flow.declare_on(Rank(owner), move || 10 * owner + made.fetch_add(1, Relaxed));
        let ([a, b, c], own) = ([declare(0)?, declare(1)?, declare(2)?], flow.data(&mut own));
        let marks = [0, 1, 2, 3, 4].map(mark);
        flow.task((a.read(), b.update())).run(move |_| marks[0]());
        flow.task((c.read(), a.read())).run(move |_| marks[1]());
        flow.task(c.update()).on_rank(Rank(0)).run(move |_| marks[2]());
        flow.task(()).run(move |()| marks[3]());
        flow.task((own.write(), b.read(), c.read())).run(move |(own, b, c)| (*own = b + c, marks[4]()).0);
        assert_eq!((flow.owner(b)?, flow.owner(own)?), (Rank(1), flow.rank()));
        assert_eq!(flow.read_on(Rank(1), c)?.as_deref(), (flow.rank() == Rank(1)).then_some(&20));
        Ok(())
    })?;
    assert_eq!((made.into_inner(), ran.into_inner(), own), (1, [0b11100, 0b11001, 0b11010][comm.rank().0], 30));
    Ok(())
}

pub fn a_version_goes_to_a_rank_once(comm: &Comm) -> Outcome {
    for len in [3, 50_000] {
        let traffic = builder().build()?.scope_on(comm, |flow| {
            let x = flow.declare_slice_on(Rank(0), len, |_| 0u32)?;
            for version in 1..=4 {
                (0..2).for_each(|_| _ = flow.task(x.update()).run(move |x| x.fill(version)));
                for reader in [1, 2, 1, 0, 2, 1] {
                    flow.task(x.read()).on_rank(Rank(reader)).run(move |x| assert!(x.iter().all(|&x| x == version)));
                }
            }
            flow.wait().map(|()| flow.traffic())
        })?;
        let transfers = if comm.rank() == Rank(0) { 8 } else { 0 };
        assert_eq!((traffic.transfers, traffic.bytes), (transfers, transfers * 4 * len as u64));
    }
    Ok(())
}

pub fn a_write_outdates_just_the_copies_that_overlap_it(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let x = flow.declare_slice_on(Rank(0), 402, |_| 0u8)?;
        let halos = (0..100).map(|block| flow.chunk(x, 4 * block..4 * block + 6)).collect::<Result<Vec<_>, _>>()?;
        // The first round makes the copies. The whole is among them.
        for (written, transfers) in [(0..0, 101), (41..45, 4), (42..44, 2), (7..7, 0), (0..402, 101)] {
            let before = flow.traffic().transfers;
            flow.task(flow.chunk(x, written)?.update()).run(|_| ());
            halos.iter().chain([&x]).try_for_each(|&datum| flow.fetch(datum, Rank(1)))?;
            flow.wait()?;
            assert_eq!(flow.traffic().transfers - before, if flow.rank() == Rank(0) { transfers } else { 0 });
        }
        Ok(())
    })?)
}

/// Only in the simulator is the number of messages exact.
pub fn a_change_of_owner_takes_few_messages_however_many_parts_there_are(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let x = flow.declare_slice_on(Rank(0), 5000, |_| 0u8)?;
        let parts = flow.chunks(x, Split::Every(1))?;
        flow.task(parts[7].update()).try_run(|_| Err("spoilt".into()));
        flow.set_owner(x, Rank(1))?;
        assert!(flow.read(parts[7]).is_err() && flow.read(parts[8]).is_ok() && flow.wait().is_err());
        assert!(!comm.is_simulated() || flow.traffic().messages < 10, "{:?}", flow.traffic());
        Ok(())
    })?)
}

pub fn copies_are_evicted_alike_at_both_ends(comm: &Comm) -> Outcome {
    for (room, expected) in [(4, 4), (2, 12), (0, 12)] {
        // The lower setting counts.
        let runtime = builder().copy_memory(if comm.rank() == Rank(1) { room * 1000 } else { 1 << 20 }).build()?;
        let traffic = runtime.scope_on(comm, |flow| {
            let data =
                (0..4).map(|at| flow.declare_slice_on(Rank(0), 1000, move |_| at)).collect::<Result<Vec<_>, _>>()?;
            for (at, datum) in (0u8..).zip(&data).cycle().take(12) {
                flow.task(datum.read()).on_rank(Rank(1)).run(move |datum| assert_eq!(datum[999], at));
            }
            flow.wait().map(|()| flow.traffic())
        })?;
        assert!(comm.rank() == Rank(1) || traffic.transfers == expected, "{traffic:?} with room for {room}");
    }
    Ok(())
}

pub fn a_task_writes_data_of_several_owners(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let cuts = (Split::Parts(3), Split::Parts(1));
        let tiles = flow.declare_tiles_on(|row, _| Rank(row), (300, 100), cuts, |row, column| row * 1000 + column)?;
        // These have gaps between their columns, and are too large for the stream.
        let halves = tiles.iter().map(|tile| Ok(flow.tiles(tile, Split::Parts(2), Split::Parts(1))?[(1, 0)]));
        let halves = halves.collect::<Result<Vec<_>, tasklane::Error>>()?;
        flow.task(each(halves.iter().map(|half| half.update()))).run(|mut halves| {
            let [a, b, c] = &mut halves[..] else { unreachable!() };
            (a[(0, 99)], b[(49, 0)], c[(1, 1)]) = (c[(1, 1)], a[(0, 99)], b[(49, 0)]);
        });
        let at = |tile, place| flow.read(tiles[(tile, 0)]).map(|tile| tile[place]);
        assert_eq!(
            [at(0, (50, 99))?, at(1, (99, 0))?, at(2, (51, 1))?, at(2, (49, 1))?],
            [251_001, 50_099, 199_000, 249_001]
        );
        Ok(())
    })?)
}

pub fn packed_values_travel_and_are_reduced(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let (text, lens) =
            (flow.declare_packed_on(Rank(0), || "é".to_string())?, flow.declare_packed_on(Rank(1), Vec::<u32>::new)?);
        let join = Reduction::ordered(String::new, |text, more| *text += &more);
        for n in 0..4 {
            flow.task(text.reduce(&join)).on_rank(Rank(n % 2)).run(move |text| *text = n.to_string());
        }
        flow.task((lens.update(), text.read())).run(|(lens, text)| *lens = vec![text.len() as u32; 100_000]);
        assert!(*flow.read(text)? == "é0123" && *flow.read(lens)? == vec![6; 100_000]);
        Ok(())
    })?)
}

pub fn reductions_have_the_same_bits_on_any_number_of_ranks(comm: &Comm) -> Outcome {
    fn sum(flow: &Flow<'_, '_>, is_ordered: bool) -> Result<[u64; 2], tasklane::Error> {
        let add = |total: &mut f64, part| *total += part;
        let reduction = if is_ordered { Reduction::ordered(|| 0.0, add) } else { Reduction::new(|| 0.0, add) };
        let total = flow.declare_on(Rank(0), || 0.1)?;
        for n in 0..300 {
            let term = flow.declare_on(Owners::block_cyclic(flow.rank_count(), 1).of(n, 0), move || {
                (-1.7f64).powi(n as i32 % 50) / 3.0
            })?;
            flow.task((total.reduce(&reduction), term.read())).run(|(total, term)| *total += term);
            flow.release(term)?;
        }
        let bits = flow.read(total)?.to_bits();
        flow.wait().map(|()| [bits, flow.traffic().transfers])
    }
    let runtime = builder().workers(2).build()?;
    let [alone, _] = runtime.try_scope(|flow| sum(flow, true))?;
    for ranks in 1..=comm.size() {
        let Some(part) = comm.split((comm.rank().0 < ranks).then_some(0), 0)? else { continue };
        assert_eq!(runtime.scope_on(&part, |flow| sum(flow, true))?[0], alone);
        let [bits, transfers] = runtime.scope_on(&part, |flow| sum(flow, false))?;
        assert!((f64::from_bits(bits) / f64::from_bits(alone) - 1.0).abs() < 1e-9);
        assert_eq!(part.all_gather(&[bits])?, vec![bits; ranks]);
        assert_eq!(transfers, if part.rank() == Rank(0) { ranks as u64 - 1 } else { 1 });
    }
    Ok(())
}

pub fn an_ordered_reduction_merges_each_result_once(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let smooth = Reduction::ordered(|| 0.0, |mean: &mut f64, sample| *mean = 0.5 * *mean + 0.5 * sample);
        let means = flow.declare_slice_on(Rank(0), 2, |_| 0.0)?;
        for (rank, sample) in [(0, 8.0), (1, 16.0), (0, 32.0)] {
            flow.task(means.reduce(&smooth))
                .on_rank(Rank(rank))
                .run(move |own| own.copy_from_slice(&[sample, -sample]));
        }
        assert_eq!(*flow.read(means)?, [21.0, -21.0]);
        Ok(())
    })?)
}

pub fn data_change_hands_and_borrowed_ones_come_back(comm: &Comm) -> Outcome {
    let mut lent = (comm.rank() == Rank(1)).then(|| vec![0; 5000]);
    builder().build()?.scope_on(comm, |flow| {
        let (x, me) = (flow.data_on(Rank(1), (5000, 1), lent.as_deref_mut())?, flow.rank().0);
        let halves = flow.chunks(x, Split::Parts(2))?;
        assert!(flow.set_owner(halves[0], Rank(0)).is_err() && flow.set_owner(x, Rank(3)).is_err());
        for owner in [2, 1, 0, 0] {
            flow.fetch(halves[1], None)?;
            flow.set_owner(x, Rank(owner))?;
            flow.task(halves[1].update()).run(move |half| half[0] = 10 * half[0] + me + 1);
            assert_eq!(flow.owner(halves[0])?, Rank(owner));
        }
        Ok(())
    })?;
    assert!(lent.is_none_or(|lent| lent[2500] == 3211));
    Ok(())
}

pub fn ranks_may_leave_out_tasks_and_outnumber_tiles(comm: &Comm) -> Outcome {
    Ok(builder().build()?.scope_on(comm, |flow| {
        let (x, y) = (flow.declare_on(Rank(0), || 0u32)?, flow.declare_on(Rank(1), || 0u32)?);
        if flow.rank() == Rank(0) {
            (0..1000).for_each(|_| _ = flow.task(x.update()).run(|x| *x += 1));
        }
        if flow.rank() != Rank(2) {
            flow.task((y.update(), x.read())).run(|(y, x)| *y += x);
        }
        assert_eq!(*flow.read(y)?, 1000);
        Ok(())
    })?)
}

pub fn two_flows_run_on_overlapping_communicators(comm: &Comm) -> Outcome {
    let me = comm.rank().0;
    let pairs = [comm.split((me != 2).then_some(0), 0)?, comm.split((me != 0).then_some(0), 0)?];
    let runtime = builder().build()?;
    let relay = |pair: &Comm, step: u64| {
        runtime.scope_on(pair, |flow| {
            let ends = [flow.declare_on(Rank(0), || 0)?, flow.declare_on(Rank(1), || 0)?];
            for turn in 0..200 {
                flow.task((ends[turn % 2].write(), ends[1 - turn % 2].read())).run(move |(to, from)| *to = from + step);
            }
            Ok(*flow.read(ends[1])?)
        })
    };
    std::thread::scope(|threads| {
        for (step, pair) in (1..).zip(&pairs).filter_map(|(step, pair)| Some((step, pair.as_ref()?))) {
            threads.spawn(move || assert_eq!(relay(pair, step).unwrap(), 200 * step));
        }
    });
    Ok(())
}

pub fn guards_on_copies_act_as_those_on_the_owner(comm: &Comm) -> Outcome {
    Ok(builder().copy_memory(0).build()?.scope_on(comm, |flow| {
        let (x, y) = (flow.declare_on(Rank(0), || 1u8)?, flow.declare_on(Rank(0), || 2u8)?);
        let guard = flow.read(x)?;
        assert!(flow.release(x).is_err());
        flow.task(()).try_run(|()| Err("unrelated".into()));
        assert!(flow.wait().is_err());
        flow.task(x.read()).on_rank(Rank(1)).run(|x| assert_eq!(*x, 1));
        let second = flow.read(x)?;
        assert_eq!((*flow.read(y)?, *guard, *second), (2, 1, 1));
        Ok(())
    })?)
}

pub fn each_rank_has_its_own_statics_in_its_tasks_too(comm: &Comm) -> Outcome {
    tasklane::rank_local!(static SUM: std::sync::Mutex<[usize; 1]> = std::sync::Mutex::new([100]));
    builder().helping(false).build()?.scope_on(comm, |flow| {
        comm.ranks().for_each(|rank| {
            _ = flow.task(()).on_rank(rank).run(move |()| SUM.with(|sum| sum.lock().unwrap()[0] += rank.0));
        });
        Ok(())
    })?;
    SUM.with(|sum| {
        let sum = &mut *sum.lock().unwrap();
        assert_eq!(*sum, [100 + comm.rank().0]);
        comm.all_reduce(sum, |a, b| a + b).map(|()| assert_eq!(*sum, [303]))
    })?;
    Ok(())
}

pub fn every_rank_gets_a_datum_that_is_taken(comm: &Comm) -> Outcome {
    let mut lent = 1u8;
    Ok(builder().build()?.scope_on(comm, |flow| {
        let (sums, sum) = (flow.declare_slice_on(Rank(1), 5000, |_| 0u64)?, Reduction::new(|| 0, |a, b| *a += b));
        comm.ranks().for_each(|rank| _ = flow.task(sums.reduce(&sum)).on_rank(rank).run(|sums| sums.fill(2)));
        assert_eq!(flow.take_slice(sums)?, [6; 5000]);
        assert!(flow.read(sums).is_err());

        let borrowed = flow.data_on(Rank(0), (1, 1), Some(&mut lent))?;
        assert!(flow.take(borrowed).unwrap_err().to_string().contains("is borrowed"));
        assert_eq!((*flow.read(borrowed)?, flow.take(flow.own(comm.rank()))?), (1, comm.rank()));
        Ok(())
    })?)
}

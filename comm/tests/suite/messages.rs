use std::{sync::Arc, time::Duration};

use tasklane_comm::{ANY_RANK, ANY_TAG, Buffer, BufferMut, Comm, ErrorKind, MAX_TAG, Rank};

use super::{Outcome, assert_fails, neighbours};

/// Elements in a message that no back end buffers.
const LONG: usize = 300_001;

fn contents(from: Rank, len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| index ^ (from.0 as u32) << 24).collect()
}

pub fn a_ring_carries_empty_odd_and_long_messages(comm: &Comm) -> Outcome {
    let (left, right) = neighbours(comm);
    for comm in [comm.clone(), comm.with_time_limit(Duration::from_secs(60))] {
        for len in [0, 1, 3, 1023, 16_385, LONG] {
            let mut buffer = vec![7; len + 1];
            let envelope =
                comm.send_receive(right, MAX_TAG, &contents(comm.rank(), len), left, MAX_TAG, &mut buffer)?;
            assert_eq!((envelope.from, envelope.tag, envelope.count::<u32>()), (left, MAX_TAG, len));
            assert!(buffer.pop() == Some(7) && buffer == contents(left, len));

            let receive = comm.start_receive(left, 1, buffer)?;
            comm.send(right, 1, &contents(Rank(9), len))?;
            assert!(receive.wait()?.0 == contents(Rank(9), len));
        }
    }
    Ok(())
}

pub fn wildcards_and_probes_keep_each_senders_order(comm: &Comm) -> Outcome {
    assert_eq!(comm.try_probe(ANY_RANK, ANY_TAG)?, None);
    comm.barrier()?;
    (0..5).try_for_each(|tag| comm.send_detached(Rank(0), tag, vec![comm.rank().0 as u8; tag as usize]))?;
    if comm.rank() == Rank(0) {
        assert_eq!(comm.receive_vec::<u8>(Rank(0), 4)?.0, [0; 4]);
        let mut next = vec![0; comm.size()];
        for _ in 1..5 * comm.size() {
            let seen = comm.probe(ANY_RANK, ANY_TAG)?;
            assert_eq!(comm.try_probe(seen.from, ANY_TAG)?, Some(seen));
            let (data, envelope) = comm.receive_vec::<u8>(ANY_RANK, ANY_TAG)?;
            assert_eq!(
                (envelope.tag, data),
                (next[envelope.from.0], vec![envelope.from.0 as u8; envelope.tag as usize])
            );
            next[envelope.from.0] += 1;
        }
    }
    Ok(())
}

pub fn many_messages_and_receives_wait_and_match_in_any_order(comm: &Comm) -> Outcome {
    const TAGS: u32 = 50;
    let (left, right) = neighbours(comm);
    let send_all = || (0..2 * TAGS).try_for_each(|number| comm.send_detached(right, number % TAGS, vec![number]));
    send_all()?;
    for tag in (0..TAGS).rev() {
        assert_eq!(comm.receive_vec::<u32>(ANY_RANK, tag)?.0, [tag]);
    }
    for number in TAGS..2 * TAGS {
        assert_eq!(comm.receive_vec::<u32>(left, ANY_TAG)?.0, [number]);
    }

    // Each tag has three receives, of which the second is withdrawn.
    let post = || (0..TAGS).rev().map(|tag| comm.start_receive(left, tag, vec![0u32])).collect::<Result<Vec<_>, _>>();
    comm.barrier()?;
    let (mut receives, withdrawn, later) = (post()?, post()?, post()?);
    drop(withdrawn);
    comm.barrier()?;
    send_all()?;
    receives.splice(..0, later);
    for (number, receive) in (0..).zip(receives.into_iter().rev()) {
        assert_eq!(receive.wait()?.0, [number]);
    }
    Ok(())
}

pub fn requests_return_their_buffers(comm: &Comm) -> Outcome {
    let (left, right) = neighbours(comm);
    let mut receive = comm.start_receive(ANY_RANK, ANY_TAG, vec![0u32; LONG])?;
    // A wildcard never takes a collective call's messages.
    comm.barrier()?;
    assert!(!receive.poll()?);
    comm.barrier()?;
    let data: Arc<[u32]> = contents(comm.rank(), LONG).into();
    let mut send = comm.start_send(right, 3, data.clone())?;
    while !(send.poll()? & receive.poll()?) {
        std::thread::yield_now();
    }
    assert!(Arc::ptr_eq(&send.wait()?, &data));
    let (buffer, envelope) = receive.wait()?;
    assert!(buffer == contents(left, LONG) && (envelope.from, envelope.tag) == (left, 3));
    Ok(())
}

pub fn detached_sends_arrive(comm: &Comm) -> Outcome {
    let ((left, right), data) = (neighbours(comm), Arc::new(contents(comm.rank(), LONG)));
    (0..20).try_for_each(|_| comm.send_detached(right, 0, data.clone()))?;
    for _ in 0..20 {
        assert!(comm.receive_vec::<u32>(left, 0)?.0 == contents(left, LONG));
    }
    while Arc::strong_count(&data) > 1 {
        comm.poll()?;
    }
    Ok(())
}

pub fn dropped_and_forgotten_requests_are_harmless(comm: &Comm) -> Outcome {
    let (left, right) = neighbours(comm);
    drop(comm.start_receive(left, 0, vec![0u32; LONG])?);
    std::mem::forget(comm.start_receive(left, 2, vec![0u32; LONG])?);
    comm.barrier()?;
    drop(comm.start_send(right, 0, contents(comm.rank(), LONG))?);
    std::mem::forget(comm.start_send(right, 1, contents(comm.rank(), LONG))?);
    // These would take the place of any buffer that had been freed.
    let decoys = vec![vec![u32::MAX; LONG]; 4];
    comm.send(right, 2, &contents(comm.rank(), LONG))?;
    for tag in [0, 1] {
        assert!(comm.receive_vec::<u32>(left, tag)?.0 == contents(left, LONG));
    }
    comm.barrier()?;
    assert!(decoys.iter().flatten().all(|&word| word == u32::MAX));
    Ok(())
}

/// A buffer that checks, on drop, that its spare capacity up to this length is still zero.
struct Watched(Vec<u8>, usize);

// SAFETY: it is a vector.
unsafe impl Buffer for Watched {
    type Item = u8;

    fn items(&self) -> &[u8] {
        &self.0
    }
}

// SAFETY: it is a vector.
unsafe impl BufferMut for Watched {
    fn items_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let room = self.0.len();
        // SAFETY: the bytes were initialised before the vector was cut short.
        unsafe { self.0.set_len(self.1) };
        assert!(self.0[room..].iter().all(|&byte| byte == 0), "a receive wrote past its buffer");
    }
}

pub fn a_wrong_size_or_address_is_an_error_and_the_next_message_is_whole(comm: &Comm) -> Outcome {
    let (left, right) = neighbours(comm);
    assert_fails(comm.send(Rank(comm.size()), 0, &[0u8]), ErrorKind::InvalidArgument, "there is no rank");
    assert_fails(comm.receive(left, MAX_TAG + 1, &mut [0u8]), ErrorKind::InvalidArgument, "32767");
    for len in [12, LONG] {
        comm.send_detached(right, 5, vec![1u8; len])?;
        let mut buffer = vec![0u8; len];
        assert_fails(comm.receive(left, 5, &mut buffer[..8]), ErrorKind::Truncated, &format!("from {left} with tag 5"));
        assert!(buffer[8..].iter().all(|&byte| byte == 0));
    }
    comm.barrier()?;
    for (room, len) in [(0, 1), (0, LONG), (8, 9), (8, 11), (8, LONG), (LONG - 1, LONG), (LONG / 2, LONG)] {
        let mut buffer = vec![0u8; len];
        buffer.truncate(room);
        let receive = comm.start_receive(left, 6, Watched(buffer, len))?;
        comm.barrier()?;
        comm.send(right, 6, &vec![1u8; len])?;
        assert_fails(receive.wait(), ErrorKind::Truncated, &format!("from {left} with tag 6"));
    }
    [3, 3, 4].into_iter().try_for_each(|len| comm.send_detached(right, 5, vec![1u8; len]))?;
    assert_fails(comm.receive(left, 5, &mut [0u32; 2]), ErrorKind::Truncated, "whole number of `u32`s");
    assert_fails(comm.receive_vec::<u16>(left, 5), ErrorKind::Truncated, "3 bytes");
    assert_eq!(comm.receive_vec::<u32>(left, 5)?.0, [0x0101_0101]);
    comm.send_detached(right, 5, vec![1u8; LONG])?;
    assert_fails(comm.receive_vec::<()>(left, 5), ErrorKind::Truncated, "tag 5");
    Ok(())
}

pub fn a_time_limit_names_what_is_missing_and_loses_nothing(comm: &Comm) -> Outcome {
    let ((left, right), moment) = (neighbours(comm), Duration::from_millis(5));
    let hasty = comm.with_time_limit(moment);
    assert_fails(hasty.receive(left, 1, &mut [0u8]), ErrorKind::TimedOut, &format!("a message from {left} with tag 1"));
    assert_fails(hasty.probe(ANY_RANK, 1), ErrorKind::TimedOut, "any rank");
    let mut kept = comm.start_receive(left, 2, vec![0u8])?;
    assert_fails(kept.wait_timeout(moment), ErrorKind::TimedOut, "tag 2");
    comm.barrier()?;
    let mut data = contents(comm.rank(), LONG);
    assert_fails(hasty.send(right, 1, &data), ErrorKind::TimedOut, &format!("{right} to receive"));
    data.fill(0);
    comm.barrier()?;
    comm.send(right, 2, &[9u8])?;
    assert!(comm.receive_vec::<u32>(left, 1)?.0 == contents(left, LONG));
    assert_eq!(kept.wait()?.0, [9]);
    Ok(())
}

pub fn threads_share_a_communicator(comm: &Comm) -> Outcome {
    let (left, right) = neighbours(comm);
    let exchange = |thread: usize| {
        let lens = (0..50).map(|round| {
            comm.send_detached(right, 0, vec![1u8; thread * 50 + round]).unwrap();
            comm.receive_vec::<u8>(left, 0).unwrap().0.len()
        });
        lens.sum::<usize>()
    };
    let total: usize = std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|thread| scope.spawn(move || exchange(thread)))
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    assert_eq!(total, (0..150).sum());
    Ok(())
}

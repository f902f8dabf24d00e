//! Copies. OpenCL's rectangles are row-major, so its rows are our runs.

use core::ptr::{self, NonNull};
use std::{format, vec::Vec};

use opencl3::{
    command_queue::{
        enqueue_copy_buffer, enqueue_copy_buffer_rect, enqueue_read_buffer, enqueue_read_buffer_rect,
        enqueue_write_buffer, enqueue_write_buffer_rect,
    },
    event::Event,
    types::{CL_BLOCKING, CL_NON_BLOCKING, cl_bool, cl_command_queue},
};

use super::{
    OpenCl,
    call::{Checked, cl_block},
    queue::{Commands, when_over},
};
use crate::{
    Error, ErrorKind,
    driver::{Place, Transfer},
};

/// # Safety
///
/// As for [`Driver::copy`](crate::Driver::copy).
pub(super) unsafe fn enqueue(queue: &Commands, transfer: Transfer<'_, OpenCl>) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    let event = unsafe {
        match (&transfer.from, &transfer.to) {
            (&Place::Device(peer, ..), &Place::Device(own, ..)) if !ptr::eq(peer, own) => relay(queue, peer, transfer),
            // OpenCL refuses two pitches within one buffer.
            (&Place::Device(own, block, from), &Place::Device(_, other, to))
                if block == other && transfer.from_pitch != transfer.to_pitch =>
            {
                let Transfer { from_pitch, to_pitch, bytes, runs, .. } = transfer;
                return (0..runs).try_for_each(|run| {
                    let [from, to] =
                        [from + run * from_pitch, to + run * to_pitch].map(|at| Place::Device(own, block, at));
                    enqueue(queue, Transfer { from, from_pitch: bytes, to, to_pitch: bytes, bytes, runs: 1 })
                });
            }
            _ => within_context(queue.raw(), CL_NON_BLOCKING, transfer),
        }
    };
    event.map(|event| queue.note(event))
}

/// Copies from another context, through the host. The first half blocks: chaining the two would take a user event, and
/// while one is pending OpenCL forbids every thread to release any object.
///
/// # Safety
///
/// As for [`enqueue`].
unsafe fn relay(queue: &Commands, peer: &OpenCl, transfer: Transfer<'_, OpenCl>) -> Result<Event, Error> {
    let Transfer { from, from_pitch, to, to_pitch, bytes, runs } = transfer;
    let mut staging = Vec::<u8>::new();
    let refuse =
        |_| Error::new(ErrorKind::OutOfMemory, format!("the host has no room to relay {} bytes", bytes * runs));
    staging.try_reserve_exact(bytes * runs).map_err(refuse)?;
    let start = NonNull::from(staging.spare_capacity_mut()).cast();

    let down = Transfer { from, from_pitch, to: Place::Host(start), to_pitch: bytes, bytes, runs };
    let up = Transfer { from: Place::Host(start), from_pitch: bytes, to, to_pitch, bytes, runs };
    // SAFETY: the staging has room, is full before it is read, and is kept until the second half is over.
    let event = unsafe {
        within_context(peer.open()?.errands.get(), CL_BLOCKING, down)?;
        within_context(queue.raw(), CL_NON_BLOCKING, up)?
    };
    if let Err(_staging) = when_over(&event, staging, drop) {
        _ = event.wait();
    }
    Ok(event)
}

/// # Safety
///
/// As for [`enqueue`], and the blocks are of the queue's context.
unsafe fn within_context(
    queue: cl_command_queue,
    blocks: cl_bool,
    transfer: Transfer<'_, OpenCl>,
) -> Result<Event, Error> {
    let (dense, Transfer { from, from_pitch, to, to_pitch, bytes, runs }) = (transfer.dense_len(), transfer);
    let corner = |place: &Place<'_, OpenCl>, pitch: usize| match *place {
        Place::Host(_) => [0; 3],
        Place::Device(_, _, offset) => [offset % pitch, offset / pitch, 0],
    };
    let corners = [corner(&from, from_pitch), corner(&to, to_pitch), [bytes, runs, 1]];
    let ([source, target, region], none) = (corners.each_ref().map(|corner| corner.as_ptr()), ptr::null());

    // SAFETY: the caller's promise. The corners are read during the call.
    let event = unsafe {
        match (from, to) {
            (Place::Host(host), Place::Device(_, block, offset)) => {
                let (host, block) = (host.as_ptr().cast_const().cast(), cl_block(block));
                match dense {
                    Some(len) => enqueue_write_buffer(queue, block, blocks, offset, len, host, 0, none),
                    None => enqueue_write_buffer_rect(
                        queue, block, blocks, target, source, region, to_pitch, 0, from_pitch, 0, host, 0, none,
                    ),
                }
            }
            (Place::Device(_, block, offset), Place::Host(host)) => {
                let (host, block) = (host.as_ptr().cast(), cl_block(block));
                match dense {
                    Some(len) => enqueue_read_buffer(queue, block, blocks, offset, len, host, 0, none),
                    None => enqueue_read_buffer_rect(
                        queue, block, blocks, source, target, region, from_pitch, 0, to_pitch, 0, host, 0, none,
                    ),
                }
            }
            (Place::Device(_, from, from_offset), Place::Device(_, to, to_offset)) => {
                let (from, to) = (cl_block(from), cl_block(to));
                match dense {
                    Some(len) => enqueue_copy_buffer(queue, from, to, from_offset, to_offset, len, 0, none),
                    None => enqueue_copy_buffer_rect(
                        queue, from, to, source, target, region, from_pitch, 0, to_pitch, 0, 0, none,
                    ),
                }
            }
            (Place::Host(_), Place::Host(_)) => return Err(Error::invalid("both ends of the copy are on the host")),
        }
    };
    event.map(Event::new).checked("enqueueing a copy")
}

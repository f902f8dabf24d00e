//! Tasks for a device, their copies, and their performance models.

use tasklane::{Handle, Runtime, Split, devices::Device, each};

use crate::{
    Dimension,
    host_driver::HostDriver,
    parts::zeros,
    setup::{Program, builder, counters, run_held_on, run_on},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "devices/chain", items: 3_000, run: |n| run_on(&with_device(), n, chain) },
    Dimension { name: "devices/queued", items: 2_000, run: |n| run_held_on(&with_device(), n, queued) },
    Dimension { name: "devices/priorities", items: 2_000, run: |n| run_on(&with_device(), n, priorities) },
    Dimension { name: "devices/kinds", items: 300, run: |n| run_held_on(&with_device(), n, kinds) },
    Dimension { name: "devices/accesses", items: 2_000, run: |n| run_held_on(&with_device(), n, accesses) },
    Dimension { name: "devices/tiles_then_whole", items: 2_000, run: |n| run_on(&with_device(), n, tiles_then_whole) },
    Dimension { name: "devices/clean_parts", items: 2_000, run: |n| run_on(&with_device(), n, clean_parts) },
    Dimension { name: "devices/clean_ranges", items: 2_000, run: |n| run_on(&with_device(), n, clean_ranges) },
    Dimension { name: "devices/halos", items: 1_000, run: |n| run_on(&with_device(), n, halos) },
    Dimension { name: "devices/overwritten", items: 2_000, run: |n| run_on(&with_device(), n, overwritten) },
    Dimension { name: "devices/evictions", items: 2_000, run: |n| run_on(&with_memory(n / 4 * 256), n, queued) },
];

fn with_device() -> Runtime {
    with_memory(usize::MAX)
}

fn with_memory(bytes: usize) -> Runtime {
    builder().device(Device::new(HostDriver::new())).device_memory(bytes).build().unwrap()
}

fn update_on_device(program: &Program, part: Handle<'static, [u64]>) {
    program.task(part.update()).on::<HostDriver>(|_, _| Ok(())).submit();
}

fn read_on_device(program: &Program, part: Handle<'static, [u64]>) {
    program.task(part.read()).on::<HostDriver>(|_, _| Ok(())).submit();
}

/// A slice, and a chunk for each element.
fn split(program: &Program, parts: usize) -> (Handle<'static, [u64]>, Vec<Handle<'static, [u64]>>) {
    let whole = zeros(program, parts);
    (whole, program.flow.chunks(whole, Split::Every(1)).unwrap())
}

fn chain(program: &Program, tasks: usize) {
    let datum = zeros(program, 1);
    (0..tasks).for_each(|_| update_on_device(program, datum));
}

fn queued(program: &Program, tasks: usize) {
    (0..tasks).for_each(|_| update_on_device(program, zeros(program, 1)));
}

/// Each task has a priority of its own, lower than those before, and may run on the cores too.
fn priorities(program: &Program, tasks: usize) {
    let _pause = program.flow.runtime().pause();
    for priority in (0..tasks as i32).rev() {
        program.flow.task(()).priority(priority).cpu(|()| ()).on::<HostDriver>(|_, ()| Ok(())).submit();
    }
}

/// Each task has a name of its own, and so a model that knows nothing yet.
fn kinds(program: &Program, tasks: usize) {
    for task in 0..tasks {
        program.task(()).name(format!("kind {task}")).cpu(|()| ()).on::<HostDriver>(|_, ()| Ok(())).submit();
    }
}

/// A few tasks that each update all the data.
fn accesses(program: &Program, data: usize) {
    let data = counters(&program.flow, data);
    for _ in 0..3 {
        program.task(each(data.iter().map(|datum| datum.update()))).on::<HostDriver>(|_, _| Ok(())).submit();
    }
}

/// One read on the host waits for the write-back of every part.
fn tiles_then_whole(program: &Program, parts: usize) {
    let (whole, parts) = split(program, parts);
    parts.into_iter().for_each(|part| update_on_device(program, part));
    program.task(whole.read()).run(|whole| assert!(whole.iter().all(|&element| element == 0)));
}

/// The host reads the whole again and again, while the device has a clean replica of each part.
fn clean_parts(program: &Program, parts: usize) {
    let (whole, parts) = split(program, parts);
    for part in parts {
        read_on_device(program, part);
        program.task(whole.read()).run(|_| ());
    }
}

/// The device reads rectangles that all differ, and that all have one element in common.
fn clean_ranges(program: &Program, ranges: usize) {
    let side = ranges.isqrt() + 1;
    let whole = zeros(program, 2 * side + 1);
    for range in 0..ranges {
        read_on_device(program, program.flow.chunk(whole, range % side..=side + range / side).unwrap());
    }
}

/// Blocks are changed on the device, and then read there with their halos.
fn halos(program: &Program, blocks: usize) {
    let whole = zeros(program, 4 * blocks + 2);
    for (offset, len, submit) in
        [(1, 4, update_on_device as fn(&_, _)), (0, 6, read_on_device), (1, 4, update_on_device)]
    {
        for start in (0..blocks).map(|block| 4 * block + offset) {
            submit(program, program.flow.chunk(whole, start..start + len).unwrap());
        }
    }
}

/// The host overwrites a whole whose parts only the device has.
fn overwritten(program: &Program, parts: usize) {
    let (whole, parts) = split(program, parts);
    parts.into_iter().for_each(|part| update_on_device(program, part));
    program.task(whole.write()).run(|whole| whole.fill(1));
}

//! Chunks, tiles and ranges of one datum.

use std::{mem, ops::Range};

use tasklane::{Handle, MatrixBuf, Split};

use crate::{
    Dimension,
    setup::{Program, run, run_held},
};

pub const DIMENSIONS: &[Dimension] = &[
    Dimension { name: "parts/chunks", items: 3_000, run: |n| run(n, chunks) },
    Dimension { name: "parts/chunks_held", items: 3_000, run: |n| run_held(n, chunks) },
    Dimension { name: "parts/halos_1d", items: 3_000, run: |n| run(n, halos_1d) },
    Dimension { name: "parts/halos_1d_held", items: 3_000, run: |n| run_held(n, halos_1d) },
    Dimension { name: "parts/halos_2d", items: 3_000, run: |n| run(n, halos_2d) },
    Dimension { name: "parts/halos_2d_held", items: 3_000, run: |n| run_held(n, halos_2d) },
    Dimension { name: "parts/peeling", items: 3_000, run: |n| run(n, peeling) },
    Dimension { name: "parts/peeling_held", items: 3_000, run: |n| run_held(n, peeling) },
    Dimension { name: "parts/alternating", items: 3_000, run: |n| run(n, alternating) },
    Dimension { name: "parts/alternating_held", items: 3_000, run: |n| run_held(n, alternating) },
    Dimension { name: "parts/sliding", items: 3_000, run: |n| run(n, sliding) },
    Dimension { name: "parts/sliding_held", items: 3_000, run: |n| run_held(n, sliding) },
    Dimension { name: "parts/shrinking", items: 3_000, run: |n| run(n, shrinking) },
    Dimension { name: "parts/shrinking_held", items: 3_000, run: |n| run_held(n, shrinking) },
    Dimension { name: "parts/nested_held", items: 3_000, run: |n| run_held(n, nested) },
    Dimension { name: "parts/prefixes_held", items: 3_000, run: |n| run_held(n, prefixes) },
    Dimension { name: "parts/between_columns", items: 3_000, run: |n| run(n, between_columns) },
    Dimension { name: "parts/random_ranges", items: 3_000, run: |n| run(n, random_ranges) },
    Dimension { name: "parts/random_ranges_held", items: 3_000, run: |n| run_held(n, random_ranges) },
    Dimension { name: "parts/many_splits", items: 3_000, run: |n| run(n, many_splits) },
    Dimension { name: "parts/many_splits_held", items: 3_000, run: |n| run_held(n, many_splits) },
    Dimension { name: "parts/guards", items: 5_000, run: |n| run(n, guards) },
];

/// How many times a stencil goes over its field.
const SWEEPS: usize = 4;

pub fn zeros(program: &Program, len: usize) -> Handle<'static, [u64]> {
    program.flow.own_slice(vec![0; len])
}

fn raise(program: &Program, part: Handle<'static, [u64]>) {
    program.task(part.update()).run(|part| part[0] += 1);
}

fn raise_range(program: &Program, whole: Handle<'static, [u64]>, range: Range<usize>) {
    raise(program, program.flow.chunk(whole, range).unwrap());
}

fn chunks(program: &Program, parts: usize) {
    let whole = zeros(program, parts);
    program.flow.chunks(whole, Split::Every(1)).unwrap().into_iter().for_each(|part| raise(program, part));
    program.task(whole.read()).run(|whole| assert!(whole.iter().all(|&element| element == 1)));
    program.flow.release(whole).unwrap();
}

/// Each block is made from a range that reaches into its two neighbours.
pub fn halos_1d(program: &Program, blocks: usize) {
    let [mut from, mut to] = [(); 2].map(|()| zeros(program, 4 * blocks + 2));
    for _ in 0..SWEEPS {
        for start in (0..blocks).map(|block| 4 * block) {
            let halo = program.flow.chunk(from, start..start + 6).unwrap();
            let block = program.flow.chunk(to, start + 1..start + 5).unwrap();
            program.task((halo.read(), block.write())).run(|(halo, block)| block[0] = halo[0]);
        }
        mem::swap(&mut from, &mut to);
    }
}

/// Each tile is made from a rectangle that reaches into its eight neighbours.
pub fn halos_2d(program: &Program, tiles: usize) {
    let (flow, rows) = (&program.flow, tiles.isqrt());
    let field =
        |()| flow.own_matrix(MatrixBuf::from_fn(4 * rows + 2, 4 * tiles.div_ceil(rows) + 2, |_, _| 0_u8).unwrap());
    let [mut from, mut to] = [(); 2].map(field);
    for _ in 0..SWEEPS {
        for (top, left) in (0..tiles).map(|tile| (4 * (tile % rows), 4 * (tile / rows))) {
            let halo = flow.tile(from, top..top + 6, left..left + 6).unwrap();
            let tile = flow.tile(to, top + 1..top + 5, left + 1..left + 5).unwrap();
            program.task((halo.read(), tile.write())).run(|(halo, tile)| tile[(0, 0)] = halo[(0, 0)]);
        }
        mem::swap(&mut from, &mut to);
    }
}

/// Splits off the head of a slice, then the head of the rest, and so on.
pub fn peeling(program: &Program, len: usize) {
    let mut rest = zeros(program, len);
    for _ in 0..len {
        let parts = program.flow.chunks(rest, Split::At(&[1])).unwrap();
        raise(program, parts[0]);
        rest = parts[1];
    }
}

/// Changes one part, and then reads the whole.
pub fn alternating(program: &Program, parts: usize) {
    let whole = zeros(program, parts);
    for (index, part) in program.flow.chunks(whole, Split::Every(1)).unwrap().into_iter().enumerate() {
        raise(program, part);
        program.task(whole.read()).run(move |whole| assert_eq!(whole[index], 1));
    }
}

/// Each range overlaps the seven before it.
pub fn sliding(program: &Program, ranges: usize) {
    let whole = zeros(program, ranges + 8);
    (0..ranges).for_each(|start| raise_range(program, whole, start..start + 8));
}

/// Each range lies within all those before it, as the trailing matrix of a factorisation does.
pub fn shrinking(program: &Program, ranges: usize) {
    let whole = zeros(program, ranges);
    (0..ranges).for_each(|start| raise_range(program, whole, start..ranges));
}

/// Short ranges, half of which are only read.
pub fn random_ranges(program: &Program, ranges: usize) {
    let (whole, mut rng) = (zeros(program, 4 * ranges + 16), fastrand::Rng::with_seed(1));
    for _ in 0..ranges {
        let start = rng.usize(..4 * ranges);
        let part = program.flow.chunk(whole, start..start + rng.usize(1..=16)).unwrap();
        if rng.bool() { raise(program, part) } else { _ = program.task(part.read()).run(|_| ()) }
    }
}

/// Splits a slice in two, each time at another place.
pub fn many_splits(program: &Program, splits: usize) {
    let whole = zeros(program, splits + 1);
    for cut in 1..=splits {
        program.flow.chunks(whole, Split::At(&[cut])).unwrap().into_iter().for_each(|part| raise(program, part));
    }
}

/// Tasks change every other part, while guards hold the rest.
pub fn guards(program: &Program, guards: usize) {
    let parts = program.flow.chunks(zeros(program, 2 * guards), Split::Every(1)).unwrap();
    let _guards = Vec::from_iter(parts.iter().step_by(2).map(|&part| program.flow.update(part).unwrap()));
    parts.iter().skip(1).step_by(2).for_each(|&part| raise(program, part));
}

/// Each range is the last one without its two ends.
fn nested(program: &Program, ranges: usize) {
    let whole = zeros(program, 2 * ranges);
    (0..ranges).for_each(|index| raise_range(program, whole, index..2 * ranges - index));
}

/// Changes one element, and then reads all those up to it, as a forward substitution does.
fn prefixes(program: &Program, len: usize) {
    let whole = zeros(program, len);
    for index in 0..len {
        raise_range(program, whole, index..index + 1);
        let prefix = program.flow.chunk(whole, ..=index).unwrap();
        program.task(prefix.read()).run(move |prefix| assert_eq!(prefix[index], 1));
    }
}

/// Long ranges of a matrix's middle column, between two columns whose every element has been a part.
fn between_columns(program: &Program, rows: usize) {
    let (flow, matrix) = (&program.flow, MatrixBuf::from_fn(rows, 3, |_, _| 0_u8).unwrap());
    let whole = flow.own_matrix(matrix);
    let cells = [0, 2].into_iter().flat_map(|column| (0..rows).map(move |row| (row..row + 1, column)));
    for (rows, column) in cells.chain((0..rows).map(|row| (row..rows, 1))) {
        program.task(flow.tile(whole, rows, column..=column).unwrap().update()).run(|part| part[(0, 0)] += 1);
    }
}

//! The matrix and its elimination tree: the Laplacian of a grid, ordered by nested dissection.
//!
//! A plane cuts the grid into two halves, which share no matrix entry and so are independent. They are cut in the same way
//! and eliminated first, and the plane last.

use std::{array, ops::Range};

/// A box with at most this many points isn't cut.
const LEAF_POINTS: usize = 32;

/// A node of the elimination tree. It stands for a dense matrix over its pivots and its boundary.
pub struct Front {
    /// The unknowns that it eliminates, and then the later ones that those touch, in rising order.
    pub unknowns: Vec<usize>,
    pub pivots: usize,
    /// The pairs of its unknowns that are neighbours, as a row and a pivot's column.
    pub neighbours: Vec<(usize, usize)>,
    pub children: Vec<Front>,
}

impl Front {
    /// The tree of a grid with so many points along each axis.
    pub fn of_grid(sides: [usize; 3]) -> Self {
        Grid { sides, numbers: vec![0; sides.iter().product()] }.dissect(sides.map(|side| 0..side), 0)
    }

    pub fn order(&self) -> usize {
        self.unknowns.len()
    }
}

type Point = [usize; 3];
type Region = [Range<usize>; 3];

struct Grid {
    sides: [usize; 3],
    /// Each point's place in the order of elimination.
    numbers: Vec<usize>,
}

impl Grid {
    /// Numbers a region's points from `first` on. The points around it have their numbers already.
    fn dissect(&mut self, region: Region, first: usize) -> Front {
        let axis = (0..3).max_by_key(|&axis| region[axis].len()).expect("there are three axes");
        let Range { start, end } = region[axis];
        let slice =
            |range: Range<usize>| array::from_fn(|other| if other == axis { &range } else { &region[other] }.clone());
        let middle = start.midpoint(end);
        let (plane, halves) = match volume(&region) {
            ..=LEAF_POINTS => (region.clone(), Vec::new()),
            _ => (slice(middle..middle + 1), vec![slice(start..middle), slice(middle + 1..end)]),
        };

        let pivots = first + volume(&region) - volume(&plane)..first + volume(&region);
        for (point, number) in points(&plane).zip(pivots.clone()) {
            let index = self.index(point);
            self.numbers[index] = number;
        }
        let is_outside = |point: &Point| (0..3).any(|axis| !region[axis].contains(&point[axis]));
        let boundary = points(&region).flat_map(|point| self.neighbours(point)).filter(is_outside);
        let mut unknowns: Vec<usize> =
            pivots.clone().chain(boundary.map(|point| self.numbers[self.index(point)])).collect();
        unknowns.sort_unstable();

        let mut next = first;
        let children = halves.into_iter().map(|half| {
            let first = next;
            next += volume(&half);
            self.dissect(half, first)
        });
        let children = children.collect();

        let mut neighbours = Vec::new();
        for (column, point) in points(&plane).enumerate() {
            let rows = self
                .neighbours(point)
                .filter_map(|other| unknowns.binary_search(&self.numbers[self.index(other)]).ok());
            neighbours.extend(rows.filter(|&row| row > column).map(|row| (row, column)));
        }
        Front { unknowns, pivots: pivots.len(), neighbours, children }
    }

    fn index(&self, [x, y, z]: Point) -> usize {
        x + self.sides[0] * (y + self.sides[1] * z)
    }

    fn neighbours(&self, point: Point) -> impl Iterator<Item = Point> {
        let step = move |(axis, by): (usize, isize)| {
            let moved = point[axis].checked_add_signed(by).filter(|&moved| moved < self.sides[axis])?;
            Some(array::from_fn(|other| if other == axis { moved } else { point[other] }))
        };
        (0..3).flat_map(|axis| [(axis, -1), (axis, 1)]).filter_map(step)
    }
}

fn volume(region: &Region) -> usize {
    region.iter().map(Range::len).product()
}

fn points([xs, ys, zs]: &Region) -> impl Iterator<Item = Point> {
    zs.clone().flat_map(move |z| ys.clone().flat_map(move |y| xs.clone().map(move |x| [x, y, z])))
}

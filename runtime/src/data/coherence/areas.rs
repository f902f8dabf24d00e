//! A map from rectangles that is quick to ask which of them overlap another, however many tiles a datum has.
//!
//! Rectangles are classed by their height and width, each rounded up to a power of two. Within a class, one that
//! overlaps a given rectangle must start within that distance of it.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::data::rectangle::Rectangle;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AreaKey {
    /// The logarithms of the rounded height and width.
    class: [u32; 2],
    /// The first column, in units of the rounded width.
    band: usize,
    /// The first row and column, and then those after the last.
    corners: [usize; 4],
}

impl AreaKey {
    /// The rectangle isn't empty.
    pub(super) fn new(Rectangle { rows, columns }: &Rectangle) -> Self {
        let class = [rows, columns].map(|range| range.len().next_power_of_two().ilog2());
        Self { class, band: columns.start >> class[1], corners: [rows.start, columns.start, rows.end, columns.end] }
    }

    fn overlaps(self, other: Self) -> bool {
        (0..2).all(|axis| self.corners[axis] < other.corners[axis + 2] && other.corners[axis] < self.corners[axis + 2])
    }

    pub(super) fn covers(self, other: Self) -> bool {
        (0..2)
            .all(|axis| self.corners[axis] <= other.corners[axis] && other.corners[axis + 2] <= self.corners[axis + 2])
    }
}

pub(crate) fn overlapping<V>(areas: &BTreeMap<AreaKey, V>, key: AreaKey) -> SmallVec<[AreaKey; 2]> {
    let (mut found, [top, left, bottom, right]) = (SmallVec::new(), key.corners);
    let mut next = areas.keys().next();
    while let Some(&AreaKey { class: class @ [height, width], .. }) = next {
        let reach = |start: usize, size: u32| start.saturating_sub((1 << size) - 1);
        for band in reach(left, width) >> width..=(right - 1) >> width {
            let [first, end] = [reach(top, height), bottom].map(|row| AreaKey { class, band, corners: [row, 0, 0, 0] });
            found.extend(areas.range(first..end).map(|(&other, _)| other).filter(|other| other.overlaps(key)));
        }
        next =
            areas.range(AreaKey { class: [height, width + 1], band: 0, corners: [0; 4] }..).next().map(|(key, _)| key);
    }
    found
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_finds_exactly_the_rectangles_that_share_an_element() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut range =
            || Some(rng.usize(..40)).map(|start| start..start + 1 + rng.usize(..20) * rng.usize(..2)).unwrap();
        let rectangles: Vec<_> = (0..300).map(|_| Rectangle { rows: range(), columns: range() }).collect();
        let areas: BTreeMap<_, _> = rectangles.iter().map(|rectangle| (AreaKey::new(rectangle), rectangle)).collect();
        for rectangle in &rectangles {
            let expected = areas.iter().filter(|(_, other)| other.overlaps(rectangle)).map(|(&key, _)| key);
            assert!(overlapping(&areas, AreaKey::new(rectangle)).into_iter().eq(expected), "{rectangle:?}");
        }
    }
}

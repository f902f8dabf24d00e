//! Which earlier steps an access must follow. Unlike a flow's own histories, these never forget a task for having finished.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;

use super::graph::StepId;
use crate::{data::Rectangle, graph::Use};

/// A longer list is stood for by a join before it is inherited, so that many tasks after many others take few edges.
const FEW: usize = 8;

#[derive(Default)]
pub(crate) struct Histories {
    /// The datum that each node of the flow is at present.
    nodes: FxHashMap<u32, usize>,
    data: Vec<TracedDatum>,
    /// By root, and then by number.
    splits: FxHashMap<u64, FxHashMap<u32, SplitIndex>>,
    /// Counts the tasks.
    now: u64,
}

/// The parts of one split, which form a grid.
#[derive(Default)]
struct SplitIndex {
    /// By first column, and then by first row. Empty ones are left out.
    members: BTreeMap<usize, BTreeMap<usize, usize>>,
    /// When a member was last read, and written.
    touched: [u64; 2],
}

/// Of parts that don't overlap, by their starts: those that may reach into a range.
fn around<T>(parts: &BTreeMap<usize, T>, range: Range<usize>) -> impl Iterator<Item = &T> {
    let first = parts.range(..=range.start).next_back().map_or(range.start, |(&start, _)| start);
    parts.range(first..range.end).map(|(_, part)| part)
}

struct TracedDatum {
    root: u64,
    split: u32,
    rectangle: Rectangle,
    /// The last writer, or the members of the last group.
    writers: Vec<StepId>,
    /// The writers, since then, of data that overlap.
    inherited: Vec<StepId>,
    readers: Vec<StepId>,
    /// An open group, and what each of its members follows.
    group: Option<(Use, Vec<StepId>)>,
    touched: [u64; 2],
    /// When it last took in the readers, and the writers, of data that overlap.
    looked: [u64; 2],
}

/// Makes a step that follows the given ones.
type Join<'a> = &'a mut dyn FnMut(Vec<StepId>) -> StepId;

fn shortened<'a>(list: &'a mut Vec<StepId>, join: Join<'_>) -> &'a [StepId] {
    if list.len() > FEW {
        *list = vec![join(std::mem::take(list))];
    }
    list
}

impl Histories {
    pub(super) fn describe(&mut self, node: u32, root: u64, split: u32, rectangle: Rectangle) {
        let (index, Rectangle { rows, columns }) = (self.data.len(), &rectangle);
        let members = &mut self.splits.entry(root).or_default().entry(split).or_default().members;
        if !rows.is_empty() && !columns.is_empty() {
            members.entry(columns.start).or_default().insert(rows.start, index);
        }
        let (writers, inherited, readers, group, touched, looked) = Default::default();
        self.data.push(TracedDatum { root, split, rectangle, writers, inherited, readers, group, touched, looked });
        self.nodes.insert(node, index);
    }

    pub(super) fn datum(&self, node: u32) -> Option<usize> {
        self.nodes.get(&node).copied()
    }

    /// The data that overlap this one and have been read, for way 0, or written since it last looked.
    fn news(&self, own: &TracedDatum, way: usize) -> impl Iterator<Item = (usize, usize)> {
        let (Rectangle { rows, columns }, looked) = (&own.rectangle, own.looked[way]);
        self.splits[&own.root]
            .iter()
            .filter(move |&(&number, split)| number != own.split && split.touched[way] > looked)
            .flat_map(|(_, split)| around(&split.members, columns.clone()))
            .flat_map(|column| around(column, rows.clone()))
            .map(move |&other| (other, way))
            .filter(move |&(other, _)| {
                self.data[other].touched[way] > looked && self.data[other].rectangle.overlaps(&own.rectangle)
            })
    }

    /// Adds what an access follows to `after`.
    pub(super) fn precede(&mut self, (node, usage): (u32, Use), after: &mut Vec<StepId>, join: Join<'_>) {
        let Some(index) = self.datum(node) else { return };
        let ways = usize::from(usage == Use::Read)..2;
        let mut others = Vec::from_iter(ways.clone().flat_map(|way| self.news(&self.data[index], way)));
        self.data[index].looked[ways].fill(self.now);

        // A writer stands for all earlier accesses that overlap it, which keeps the edges few when splits are many.
        others.sort_unstable_by_key(|&(other, way)| Reverse((self.data[other].touched[way], other)));
        let (mut news, mut latest) = (Vec::new(), Vec::<(u64, Rectangle)>::new());
        for (other, way) in others {
            let TracedDatum { rectangle, writers, readers, touched, .. } = &mut self.data[other];
            if !latest.iter().any(|(time, written)| *time > touched[way] && written.overlaps(rectangle)) {
                news.extend(shortened(if way == 0 { readers } else { writers }, join));
                latest.extend((way == 1 && latest.len() < FEW).then(|| (touched[way], rectangle.clone())));
            }
        }

        let own = &mut self.data[index];
        if usage == Use::Read {
            own.inherited.extend(news);
            after.extend(shortened(&mut own.writers, join));
            after.extend(shortened(&mut own.inherited, join));
            own.group = None;
            return;
        }
        if own.group.as_ref().is_none_or(|(open, _)| *open != usage) || !news.is_empty() {
            news.extend(if own.readers.is_empty() {
                [&own.writers[..], &own.inherited].concat()
            } else {
                own.readers.clone()
            });
            if usage == Use::Write {
                own.group = None;
                return after.extend(news);
            }
            shortened(&mut news, join);
            (own.group, own.writers, own.inherited, own.readers) =
                (Some((usage, news)), Vec::new(), Vec::new(), Vec::new());
        }
        after.extend(own.group.iter().flat_map(|(_, before)| before));
    }

    /// Enters a task, once all that it follows has been found.
    pub(super) fn record(&mut self, uses: &[(u32, Use)], task: StepId) {
        self.now += 1;
        for &(node, usage) in uses {
            let Some(own) = self.nodes.get(&node).map(|&index| &mut self.data[index]) else { continue };
            match usage {
                Use::Read => own.readers.push(task),
                Use::Write => (own.writers, own.inherited, own.readers) = (vec![task], Vec::new(), Vec::new()),
                Use::Commute | Use::Reduce => own.writers.push(task),
            }
            let way = usize::from(usage != Use::Read);
            own.touched[way] = self.now;
            if let Some(split) = self.splits.get_mut(&own.root).and_then(|splits| splits.get_mut(&own.split)) {
                split.touched[way] = self.now;
            }
        }
    }
}

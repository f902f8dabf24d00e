//! Which earlier steps an access must follow. Unlike a flow's own histories, these never forget a task for having finished.

use rustc_hash::FxHashMap;

use super::{graph::StepId, journal::Use};
use crate::data::record::Rectangle;

/// A longer list is stood for by a join before it is inherited, so that many tasks after many others take few edges.
const FEW: usize = 8;

#[derive(Default)]
pub(super) struct Histories {
    /// The datum that each node of the flow is at present.
    nodes: FxHashMap<u32, usize>,
    data: Vec<Datum>,
    /// By root. The parts of one brood never overlap.
    broods: FxHashMap<u64, Vec<Brood>>,
    /// Counts the tasks.
    now: u64,
}

struct Brood {
    number: u32,
    members: Vec<usize>,
    /// When a member was last read, and written.
    touched: [u64; 2],
}

struct Datum {
    root: u64,
    brood: u32,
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
    pub(super) fn describe(&mut self, node: u32, root: u64, brood: u32, rectangle: Rectangle) {
        let (index, broods) = (self.data.len(), self.broods.entry(root).or_default());
        match broods.iter_mut().find(|other| other.number == brood) {
            Some(brood) => brood.members.push(index),
            None => broods.push(Brood { number: brood, members: vec![index], touched: [0; 2] }),
        }
        let (writers, inherited, readers, group, touched, looked) = Default::default();
        self.data.push(Datum { root, brood, rectangle, writers, inherited, readers, group, touched, looked });
        self.nodes.insert(node, index);
    }

    /// Adds what an access follows to `after`.
    pub(super) fn precede(&mut self, (node, usage): (u32, Use), after: &mut Vec<StepId>, join: Join<'_>) {
        let Some(&index) = self.nodes.get(&node) else { return };
        let (own, mut news) = (&self.data[index], Vec::new());
        let (broods, number, rectangle, looked) =
            (&self.broods[&own.root], own.brood, own.rectangle.clone(), own.looked);
        for way in usize::from(usage == Use::Read)..2 {
            for brood in broods.iter().filter(|brood| brood.number != number && brood.touched[way] > looked[way]) {
                for &other in &brood.members {
                    let other = &mut self.data[other];
                    if other.touched[way] > looked[way] && other.rectangle.overlaps(&rectangle) {
                        news.extend(shortened(if way == 0 { &mut other.readers } else { &mut other.writers }, join));
                    }
                }
            }
            self.data[index].looked[way] = self.now;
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
            let (way, broods) = (usize::from(usage != Use::Read), self.broods.get_mut(&own.root));
            own.touched[way] = self.now;
            broods
                .into_iter()
                .flatten()
                .filter(|brood| brood.number == own.brood)
                .for_each(|brood| brood.touched[way] = self.now);
        }
    }
}

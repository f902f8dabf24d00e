//! What happens next: a heap whose entries can be moved and removed. Those of one moment keep the order of their coming.

use std::vec::Vec;

use slab::Slab;

/// Names an entry until it is popped or removed.
#[derive(Clone, Copy, Debug)]
pub(in crate::sim) struct Handle(u32);

#[derive(Clone, Copy)]
struct Entry {
    /// The bits of a time that isn't negative, which order as it does, and then a serial number.
    key: (u64, u64),
    slot: u32,
}

pub(super) struct Agenda<T> {
    heap: Vec<Entry>,
    /// With each one's place in the heap.
    items: Slab<(usize, T)>,
    serials: u64,
}

impl<T> Agenda<T> {
    pub(super) fn new() -> Self {
        Self { heap: Vec::new(), items: Slab::new(), serials: 0 }
    }

    pub(super) fn next_time(&self) -> Option<f64> {
        self.heap.first().map(|entry| f64::from_bits(entry.key.0))
    }

    pub(super) fn insert(&mut self, time: f64, item: T) -> Handle {
        let entry = Entry { key: (time.to_bits(), self.serials), slot: self.items.insert((0, item)) as u32 };
        self.serials += 1;
        self.heap.push(entry);
        self.settle(self.heap.len() - 1, entry);
        Handle(entry.slot)
    }

    pub(super) fn reschedule(&mut self, Handle(slot): Handle, time: f64) {
        let place = self.items[slot as usize].0;
        self.settle(place, Entry { key: (time.to_bits(), self.heap[place].key.1), slot });
    }

    pub(super) fn remove(&mut self, Handle(slot): Handle) -> T {
        let (place, item) = self.items.remove(slot as usize);
        let last = self.heap.pop().expect("each item has an entry");
        if place < self.heap.len() {
            self.settle(place, last);
        }
        item
    }

    pub(super) fn pop_until(&mut self, time: f64) -> Option<T> {
        (self.next_time()? <= time).then(|| self.remove(Handle(self.heap[0].slot)))
    }

    /// Puts `entry` where it belongs, starting from a vacant place.
    fn settle(&mut self, mut place: usize, entry: Entry) {
        while let Some(parent) = place.checked_sub(1).map(|below| below / 2).filter(|&at| entry.key < self.heap[at].key)
        {
            self.put(place, self.heap[parent]);
            place = parent;
        }
        loop {
            let children = 2 * place + 1..self.heap.len().min(2 * place + 3);
            match children.min_by_key(|&at| self.heap[at].key).filter(|&at| self.heap[at].key < entry.key) {
                Some(child) => self.put(core::mem::replace(&mut place, child), self.heap[child]),
                None => return self.put(place, entry),
            }
        }
    }

    fn put(&mut self, place: usize, entry: Entry) {
        self.heap[place] = entry;
        self.items[entry.slot as usize].0 = place;
    }
}

//! Finding the oldest send that a receive accepts, or the oldest receive that accepts a send, without a long search.
//!
//! Most matches are at the front of their queue, so an entry starts in a plain list. A search that passes over more than
//! a few entries moves them to an index. So no long search sees an entry twice.

use alloc::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

use crate::{Envelope, Rank, backend::Pattern};

/// Passing over this many entries costs about as much as asking the index.
const SHORT_SEARCH: usize = 8;

/// An empty list keeps room for this many entries, and gives back the rest of a burst's memory.
const KEPT_CAPACITY: usize = 256;

/// What an entry is found by, or what a search asks for. The two match if they have a key in common.
pub(crate) trait Keyed: Copy {
    type Key: Copy + Ord;

    fn keys(self) -> impl Iterator<Item = Self::Key>;

    #[inline]
    fn matches(self, other: impl Keyed<Key = Self::Key>) -> bool {
        self.keys().any(|key| other.keys().any(|other| other == key))
    }
}

/// A tag and a sender, where `None` is a wildcard.
pub(crate) type MessageKey = (Option<u32>, Option<Rank>);

impl Keyed for Pattern {
    type Key = MessageKey;

    fn keys(self) -> impl Iterator<Item = MessageKey> {
        [(self.tag, self.from)].into_iter()
    }
}

/// A message has the key of each pattern that accepts it.
impl Keyed for Envelope {
    type Key = MessageKey;

    fn keys(self) -> impl Iterator<Item = MessageKey> {
        let (tag, from) = (Some(self.tag), Some(self.from));
        [(tag, from), (tag, None), (None, from), (None, None)].into_iter()
    }
}

/// Names an entry of one queue. An older entry has a lower number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

/// Entries in the order of their coming. Each operation takes a logarithm, on average.
pub(crate) struct MatchQueue<K: Keyed, T> {
    /// Its entries are older than those in the list. There is none while it would be empty.
    index: Option<Box<Index<K, T>>>,
    list: VecDeque<(Serial, K, T)>,
    next: Serial,
}

struct Index<K: Keyed, T> {
    entries: BTreeMap<Serial, (K, T)>,
    by_key: BTreeSet<(K::Key, Serial)>,
}

impl<K: Keyed, T> Default for MatchQueue<K, T> {
    fn default() -> Self {
        Self { index: None, list: VecDeque::new(), next: Serial::default() }
    }
}

impl<K: Keyed, T> MatchQueue<K, T> {
    /// The name that the next entry will get.
    pub(crate) fn next_serial(&self) -> Serial {
        self.next
    }

    #[inline]
    pub(crate) fn push(&mut self, keyed: K, value: T) -> Serial {
        let serial = self.next;
        self.next.0 += 1;
        self.list.push_back((serial, keyed, value));
        serial
    }

    /// The oldest entry that matches.
    pub(crate) fn find(&mut self, wanted: impl Keyed<Key = K::Key>) -> Option<(Serial, K, &T)> {
        let in_index = |index: &Index<K, T>| {
            let oldest_with = |key| index.first_from(key).filter(|&(found, _)| found == key).map(|(_, serial)| serial);
            wanted.keys().filter_map(oldest_with).min()
        };
        if let Some(serial) = self.index.as_deref().and_then(in_index) {
            return self.index.as_ref()?.entries.get(&serial).map(|(keyed, value)| (serial, *keyed, value));
        }
        let place = self.list.iter().position(|&(_, keyed, _)| keyed.matches(wanted)).unwrap_or(self.list.len());
        let place = self.pass_over(place);
        self.list.get(place).map(|(serial, keyed, value)| (*serial, *keyed, value))
    }

    /// Takes out the oldest entry that matches.
    #[inline]
    pub(crate) fn take(&mut self, wanted: impl Keyed<Key = K::Key>) -> Option<(K, T)> {
        // Usually the queue is empty, or its first entry matches.
        if self.index.is_none() && self.list.front()?.1.matches(wanted) {
            return self.take_from_list(0);
        }
        let (serial, ..) = self.find(wanted)?;
        self.remove(serial)
    }

    pub(crate) fn remove(&mut self, serial: Serial) -> Option<(K, T)> {
        if let Some(index) = &mut self.index
            && let Some((keyed, value)) = index.entries.remove(&serial)
        {
            keyed.keys().for_each(|key| _ = index.by_key.remove(&(key, serial)));
            self.index.take_if(|index| index.entries.is_empty());
            return Some((keyed, value));
        }
        let place = match self.list.front() {
            Some(&(first, ..)) if first == serial => 0,
            _ => self.list.binary_search_by_key(&serial, |&(serial, ..)| serial).ok()?,
        };
        // Taking an entry out of the middle of the list moves those before it.
        let place = self.pass_over(place);
        self.take_from_list(place)
    }

    #[inline]
    fn take_from_list(&mut self, place: usize) -> Option<(K, T)> {
        let (_, keyed, value) = if place == 0 { self.list.pop_front() } else { self.list.remove(place) }?;
        self.shrink_if_empty();
        Some((keyed, value))
    }

    /// Moves the entries before a place in the list to the index, if they are many. Returns what that place has become.
    fn pass_over(&mut self, place: usize) -> usize {
        if place <= SHORT_SEARCH {
            return place;
        }
        self.move_to_index(place);
        0
    }

    #[cold]
    fn move_to_index(&mut self, count: usize) {
        for (serial, keyed, value) in self.list.drain(..count) {
            let index =
                self.index.get_or_insert_with(|| Box::new(Index { entries: BTreeMap::new(), by_key: BTreeSet::new() }));
            index.by_key.extend(keyed.keys().map(|key| (key, serial)));
            index.entries.insert(serial, (keyed, value));
        }
        self.shrink_if_empty();
    }

    #[inline]
    fn shrink_if_empty(&mut self) {
        if self.list.is_empty() && self.list.capacity() > KEPT_CAPACITY {
            self.list.shrink_to(KEPT_CAPACITY);
        }
    }
}

/// What only the simulator asks.
#[cfg(feature = "sim")]
impl<K: Keyed, T> MatchQueue<K, T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.index.is_none() && self.list.is_empty()
    }

    /// Every entry, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &T)> {
        let indexed = self.index.iter().flat_map(|index| index.entries.values()).map(|(keyed, value)| (keyed, value));
        indexed.chain(self.list.iter().map(|(_, keyed, value)| (keyed, value)))
    }

    /// Takes out the oldest entry.
    pub(crate) fn pop(&mut self) -> Option<(K, T)> {
        let indexed = self.index.as_ref().and_then(|index| index.entries.keys().next());
        self.remove(*indexed.or(self.list.front().map(|(serial, ..)| serial))?)
    }

    /// The lowest key from this one on that any entry has, and the oldest entry that has it.
    pub(crate) fn first_from(&mut self, key: K::Key) -> Option<(K::Key, Serial)> {
        self.move_to_index(self.list.len());
        self.index.as_ref()?.first_from(key)
    }
}

impl<K: Keyed, T> Index<K, T> {
    fn first_from(&self, key: K::Key) -> Option<(K::Key, Serial)> {
        self.by_key.range((key, Serial::default())..).next().copied()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use alloc::vec::Vec;
    use core::cell::Cell;

    use super::*;
    use crate::backend::Channel;

    #[test]
    fn sends_and_receives_meet_as_they_would_in_two_lists() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut sends, mut receives) = (MatchQueue::<Envelope, u32>::default(), MatchQueue::<Pattern, u32>::default());
        let (mut send_list, mut receive_list) =
            (Vec::<(Serial, Envelope, u32)>::new(), Vec::<(Serial, Pattern, u32)>::new());
        for value in 0..40_000 {
            let (from, tag) = (Rank(rng.usize(..5)), rng.u32(..12));
            // Each side is ahead in turn, so that both queues grow long and become empty.
            if rng.u8(..20) == 0 && !send_list.is_empty() {
                let (serial, _, value) = send_list.remove(rng.usize(..send_list.len()));
                assert_eq!(sends.remove(serial).map(|(_, value)| value), Some(value));
                assert!(sends.remove(serial).is_none());
            } else if (rng.u8(..4) == 0) == (value / 500 % 2 == 0) {
                let envelope = Envelope::new(from, tag, 0);
                let expected = receive_list.iter().position(|(_, pattern, _)| pattern.accepts(&envelope));
                assert_eq!(receives.take(envelope).map(|found| found.1), expected.map(|at| receive_list.remove(at).2));
                send_list.extend(expected.is_none().then(|| (sends.push(envelope, value), envelope, value)));
            } else {
                let (from, tag) = ((rng.u8(..4) > 0).then_some(from), (rng.u8(..4) > 0).then_some(tag));
                let pattern = Pattern { channel: Channel::Messages, from, tag };
                let expected = send_list.iter().position(|(_, envelope, _)| pattern.accepts(envelope));
                assert_eq!(sends.take(pattern).map(|found| found.1), expected.map(|at| send_list.remove(at).2));
                receive_list.extend(expected.is_none().then(|| (receives.push(pattern, value), pattern, value)));
            }
        }
    }

    /// A key that counts how often it is looked at.
    #[derive(Clone, Copy)]
    struct Counted<'a>(usize, &'a Cell<usize>);

    impl Keyed for Counted<'_> {
        type Key = usize;

        fn keys(self) -> impl Iterator<Item = usize> {
            self.1.set(self.1.get() + 1);
            [self.0].into_iter()
        }
    }

    #[test]
    fn a_search_looks_at_few_entries_however_many_wait() {
        const COUNT: usize = 5000;
        let (looks, mut queue) = (Cell::new(0), MatchQueue::default());
        for key in 0..COUNT {
            queue.push(Counted(key, &looks), ());
            assert!(queue.find(Counted(COUNT, &looks)).is_none());
        }
        (0..COUNT).rev().for_each(|key| assert!(queue.take(Counted(key, &looks)).is_some()));
        assert!(looks.get() < 4 * SHORT_SEARCH * COUNT, "{} looks", looks.get());
        assert!(queue.index.is_none() && queue.list.capacity() <= KEPT_CAPACITY);
    }
}

//! What the submitter knows of where data are: their owners, and the copies that concern this rank.
//!
//! A copy is known at just two ranks, the owner and the holder. Both see every task that uses or outdates it, in one
//! order, and so they decide alike whether to send it again and when to evict it, with no message.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::{BuildHasher, Hash},
    panic::Location,
};

use smallvec::SmallVec;
use tasklane_comm::{Comm, Rank};

use super::{
    codec::{Codecs, SharedReducer},
    link::CREDIT,
    report::{PeerSummary, Report},
};
use crate::{
    base::SourceLine,
    data::{Key, NodeId},
    graph::FlowData,
    task::Ticket,
};

/// The same on every rank, which runs the same program.
#[inline]
pub(crate) fn mix(digest: u64, value: impl Hash) -> u64 {
    rustc_hash::FxBuildHasher.hash_one((digest, value))
}

pub(crate) struct Distribution {
    pub(super) comm: Comm,
    pub(super) me: Rank,
    /// By node.
    places: Vec<Option<Place>>,
    pub(super) codecs: Codecs,
    pub(super) peers: Vec<Peer>,
    /// The most bytes of copies that a rank keeps from one other.
    pub(super) cap: usize,
    /// How many tasks the program has submitted.
    pub(super) tasks: u64,
    /// How many data it has registered, and a digest of them.
    data: [u64; 2],
    /// The roots that have partial results, by their numbers.
    pub(super) reducing: BTreeSet<(u64, NodeId)>,
    /// What is left to do for the task being submitted, once it has been.
    pub(super) sequels: Vec<Sequel>,
    pub(super) task_digest: u64,
    /// How many steps have been planned.
    pub(super) steps: u64,
    /// Some task has waited for an event.
    pub(super) has_events: bool,
    /// Copies that are no longer wanted, but that a guard still holds.
    pub(super) pinned: Vec<NodeId>,
}

/// A distributed datum or a part of one.
pub(crate) struct Place {
    key: Key,
    pub(super) root: NodeId,
    /// The same for it on every rank.
    pub(super) id: u64,
    pub(super) owner: Rank,
    /// Some relative has had a copy or a partial result that concerns this rank, so even others' tasks must be looked
    /// at.
    pub(super) is_watched: bool,
    pub(super) copies: SmallVec<[RemoteCopy; 1]>,
    /// Only a root has this.
    family: Option<Box<Family>>,
}

pub(crate) struct Family {
    /// Its place in the order of registration.
    pub(super) number: u64,

    pub(super) location: &'static Location<'static>,
    /// The rank that lent it, and must have it back.
    pub(super) lender: Option<Rank>,
    pub(super) has_parts: bool,
    pub(super) partials: Vec<Partial>,
}

pub(crate) struct RemoteCopy {
    /// The holder if this rank is the owner, and otherwise the owner.
    pub(super) peer: Rank,
    /// One that is out of date keeps its memory for the next version.
    pub(super) is_current: bool,
    /// It has been used again since it last came to the front of its ledger.
    pub(super) is_favoured: bool,
    /// The last step to use it, which it can't be evicted for.
    pub(super) used_by: u64,
    pub(super) serial: u64,
    /// On the holder.
    pub(super) node: Option<NodeId>,
}

/// What one rank has added to a datum of another's, and has yet to hand in.
pub(crate) struct Partial {
    pub(super) target: NodeId,
    pub(super) rank: Rank,
    pub(super) reducer: SharedReducer,
    /// On that rank.
    pub(super) node: Option<NodeId>,
}

pub(crate) enum Sequel {
    Outdate(NodeId),
    WriteBack(NodeId, Rank),
    HandIn(Partial),
}

pub(crate) struct Peer {
    /// The numbers of the next transfers to it, and from it.
    pub(super) numbers: [u64; 2],
    /// Sends below this number are known to be granted.
    pub(super) granted: u64,
    count: u64,
    pub(super) digest: u64,
    last: Option<&'static Location<'static>>,
    /// The copies that it has of this rank's data, and those that this rank has of its.
    pub(super) ledgers: [Ledger; 2],
    /// The release of the last copy that was evicted here. The next one waits for the room.
    pub(super) eviction: Ticket,
}

impl Peer {
    pub(super) fn note(&mut self, what: u64, location: &'static Location<'static>) {
        (self.count, self.digest, self.last) = (self.count + 1, mix(self.digest, what), Some(location));
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// Oldest first, with their serial numbers. Some may be gone.
    pub(super) queue: VecDeque<(NodeId, u64)>,
    pub(super) count: usize,
    pub(super) bytes: u128,
    pub(super) serials: u64,
}

impl Distribution {
    pub(super) fn new(comm: Comm, cap: usize) -> Self {
        let peer = |_| Peer {
            numbers: [0; 2],
            granted: CREDIT,
            count: 0,
            digest: 0,
            last: None,
            ledgers: Default::default(),
            eviction: Ticket::NONE,
        };

        Self {
            me: comm.rank(),
            peers: comm.ranks().map(peer).collect(),
            comm,
            places: Vec::new(),
            codecs: Codecs::default(),
            cap,
            tasks: 0,
            task_digest: 0,
            steps: 0,
            has_events: false,
            pinned: Vec::new(),
            data: [0; 2],
            reducing: BTreeSet::new(),
            sequels: Vec::new(),
        }
    }

    /// None for a datum of this rank's own, and for a stale key.
    #[inline(always)]
    pub(super) fn find(&self, key: Key) -> Option<(NodeId, &Place)> {
        let place = self.places.get(key.index as usize)?.as_ref()?;
        (place.key == key).then_some((NodeId::of(key), place))
    }

    pub(super) fn get(&mut self, node: NodeId) -> Option<&mut Place> {
        self.places.get_mut(node.number() as usize)?.as_mut()
    }

    pub(super) fn place(&mut self, node: NodeId) -> &mut Place {
        self.get(node).expect("only distributed nodes are planned for")
    }

    pub(super) fn family(&mut self, node: NodeId) -> &mut Family {
        let root = self.place(node).root;
        self.place(root).family.as_mut().expect("a root has one")
    }

    fn insert(&mut self, place: Place) {
        let index = place.key.index as usize;
        if self.places.len() <= index {
            self.places.resize_with(index + 1, || None);
        }
        self.places[index] = Some(place);
    }

    pub(super) fn remove(&mut self, node: NodeId) {
        self.places[node.number() as usize] = None;
    }

    pub(super) fn register(
        &mut self,
        tree: &FlowData,
        key: Key,
        owner: Rank,

        is_lent: bool,
        location: &'static Location<'static>,
    ) {
        let (root, [number, digest]) = (NodeId::of(key), self.data);
        let id = mix(number, (tree.record(root).shape(), tree.record(root).element_size()));
        self.data = [number + 1, mix(digest, (id, owner))];
        let family =
            Family { number, location, lender: is_lent.then_some(owner), has_parts: false, partials: Vec::new() };
        self.insert(Place {
            key,
            root,
            id,
            owner,
            is_watched: false,
            copies: SmallVec::new(),
            family: Some(Box::new(family)),
        });
    }

    /// Parts have their whole's owner.
    pub(super) fn split(&mut self, tree: &FlowData, whole: NodeId, parts: &[NodeId]) {
        let Some(&mut Place { root, id, owner, is_watched, .. }) = self.get(whole) else { return };
        self.family(root).has_parts = true;
        for &part in parts {
            let (key, rectangle) = (tree.key(part), tree.record(part).rectangle());
            if self.find(key).is_none() {
                let id = mix(id, (&rectangle.rows, &rectangle.columns));
                self.insert(Place { key, root, id, owner, is_watched, copies: SmallVec::new(), family: None });
            }
        }
    }

    pub(super) fn watch(&mut self, tree: &FlowData, node: NodeId) {
        if !self.place(node).is_watched {
            tree.family(self.place(node).root).into_iter().for_each(|member| self.place(member).is_watched = true);
        }
    }

    /// The roots that are away from their lenders, in the order of registration.
    pub(super) fn strays(&self) -> Vec<(u64, NodeId, Rank)> {
        let stray = |place: &Place| {
            let family = place.family.as_ref()?;
            Some((family.number, place.root, family.lender.filter(|&lender| lender != place.owner)?))
        };
        let mut strays: Vec<_> = self.places.iter().flatten().filter_map(stray).collect();
        strays.sort_unstable();
        strays
    }

    /// After a failure, copies may hold anything.
    pub(super) fn outdate_all(&mut self) {
        self.places.iter_mut().flatten().flat_map(|place| &mut place.copies).for_each(|copy| copy.is_current = false);
    }

    /// Drops what refers to the user's types.
    pub(super) fn clear(&mut self) {
        self.places.clear();
        self.sequels.clear();
    }

    pub(super) fn report(&self) -> Report {
        let peer_summaries = self.peers.iter().enumerate().filter_map(|(peer, &Peer { count, digest, last, .. })| {
            Some(PeerSummary { peer, count, digest, last: SourceLine(last?).to_string() })
        });
        Report { data: self.data, peer_summaries: peer_summaries.collect(), ..Report::default() }
    }
}

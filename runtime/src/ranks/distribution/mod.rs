//! What the submitter knows of where data are: their owners, and the copies that concern this rank.
//!
//! A copy is known to just two ranks, the datum's owner and the copy's *holder*. Both see every task that uses or
//! outdates it, in the same order. So they decide alike whether to send it again and when to evict it, without a
//! message.
//!
//! A [`survey`] is the quick look that every task gets. A step of the program that needs more gets a [`plan`].

pub(super) mod plan;
pub(super) mod survey;

use std::{
    collections::{BTreeSet, VecDeque},
    hash::{BuildHasher, Hash},
    panic::Location,
    time::Duration,
};

use smallvec::SmallVec;
use tasklane_comm::{Comm, Rank};

use super::{
    codec::{Codec, Codecs, SharedReducer},
    link::CREDIT,
    report::{PeerSummary, Report},
};
use crate::{
    base::{Error, SourceLine, allocation},
    data::{Datum, Handle, Key, NodeId, no_memory_for_parts},
    graph::{FlowData, Graph},
    task::Ticket,
};

/// Adds a value to a digest. The result is the same on every rank, since all run the same program.
#[inline]
pub(crate) fn mix(digest: u64, value: impl Hash) -> u64 {
    rustc_hash::FxBuildHasher.hash_one((digest, value))
}

pub(crate) struct Distribution {
    comm: Comm,
    me: Rank,
    /// The distributed data and their parts, by node.
    places: Vec<Option<Place>>,
    codecs: Codecs,
    peers: Vec<Peer>,
    /// The most bytes of copies that a rank keeps from one other.
    cap: usize,
    /// How many tasks the program has submitted.
    tasks: u64,
    /// How many data it has registered, and a digest of them.
    data: [u64; 2],
    /// The roots that have partial results, in the order of registration.
    reducing: BTreeSet<(u64, NodeId)>,
    /// What is left to do once the current task has been submitted.
    deferred: Vec<DeferredStep>,
    /// The digest of the current task, for its deferred steps.
    task_digest: u64,
    /// How many steps have been planned.
    steps: u64,
    /// Whether any task has waited for an event.
    has_events: bool,
    /// Copies that are no longer wanted, but that a guard still holds.
    held_copies: Vec<NodeId>,
}

/// A distributed datum or a part of one.
pub(crate) struct Place {
    key: Key,
    root: NodeId,
    /// A number that names it on every rank.
    id: u64,
    owner: Rank,
    /// Whether its root, or a part of that, has had a copy or a partial result that concerns this rank. If so, this
    /// rank must also look at the tasks that others run on it.
    is_watched: bool,
    copies: SmallVec<[RemoteCopy; 1]>,
    /// Only a root has this.
    root_info: Option<Box<RootInfo>>,
}

/// What a whole datum has in common with its parts.
pub(crate) struct RootInfo {
    /// Its place in the order of registration.
    number: u64,

    location: &'static Location<'static>,
    /// The rank that lent the datum to the flow, and must have it back at the end.
    lender: Option<Rank>,
    has_parts: bool,
    partials: Vec<Partial>,
}

/// A copy that another rank holds of this rank's datum, or that this rank holds of another's.
pub(crate) struct RemoteCopy {
    /// The holder if this rank is the owner, and otherwise the owner.
    peer: Rank,
    /// Whether it is up to date. One that isn't keeps its memory for the next version.
    is_current: bool,
    /// Whether it has been used again since it was last at the front of its cache's queue.
    is_reused: bool,
    /// The last step that used it. That step can't evict it.
    used_by: u64,
    /// It tells this copy from earlier ones of the same node in the cache's queue.
    serial: u64,
    /// The local datum that is the copy, if this rank is the holder.
    node: Option<NodeId>,
}

/// A partial result: what one rank's `reduce` tasks have added to a datum, and the owner has yet to merge.
pub(crate) struct Partial {
    target: NodeId,
    rank: Rank,
    reducer: SharedReducer,
    /// The local datum that holds it, if this is that rank.
    node: Option<NodeId>,
}

/// What has to be planned after a task has been submitted.
pub(crate) enum DeferredStep {
    /// The task writes the node, so its copies become out of date.
    Outdate(NodeId),
    /// The task writes that rank's copy of the node, which must go back to the owner.
    WriteBack(NodeId, Rank),
    /// The task makes a partial result of an ordered reduction.
    Merge(Partial),
}

/// What the submitter knows of one other rank.
pub(crate) struct Peer {
    /// The numbers of the next transfer to it, and of the next from it.
    numbers: [u64; 2],
    /// Sends below this number are known to be granted.
    granted: u64,
    /// How many uses the two ranks have made of each other's data. The next fields are their digest and the last one's
    /// source line.
    count: u64,
    digest: u64,
    last: Option<&'static Location<'static>>,
    /// The copies that it holds of this rank's data, and those that this rank holds of its data.
    caches: [CopyCache; 2],
    /// The task that releases the copies that were evicted last. Receives from this peer wait for it, to have the room.
    eviction: Ticket,
}

impl Peer {
    fn record_use(&mut self, what: u64, location: &'static Location<'static>) {
        self.count += 1;
        self.digest = mix(self.digest, what);
        self.last = Some(location);
    }
}

/// The copies that one rank holds of another's data, in the order of eviction.
#[derive(Default)]
pub(crate) struct CopyCache {
    /// The copies' nodes and serial numbers, oldest first. Some of the copies may have been dropped.
    queue: VecDeque<(NodeId, u64)>,
    count: usize,
    bytes: u128,
    last_serial: u64,
}

impl Distribution {
    pub(super) fn new(comm: Comm, cap: usize) -> Self {
        let peer = |_| Peer {
            numbers: [0; 2],
            granted: CREDIT,
            count: 0,
            digest: 0,
            last: None,
            caches: Default::default(),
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
            held_copies: Vec::new(),
            data: [0; 2],
            reducing: BTreeSet::new(),
            deferred: Vec::new(),
        }
    }

    pub(super) fn rank_count(&self) -> usize {
        self.peers.len()
    }

    /// The communicator's time limit, which also bounds the closing of the link.
    pub(super) fn time_limit(&self) -> Option<Duration> {
        self.comm.time_limit()
    }

    /// Returns the node and the owner of a distributed datum.
    pub(super) fn locate(&self, key: Key) -> Option<(NodeId, Rank)> {
        self.find(key).map(|(node, place)| (node, place.owner))
    }

    /// Whether the task that is being submitted has left steps for afterwards.
    pub(super) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Two counts, one of which changes when the program submits a task or moves a datum to or from this rank.
    pub(super) fn position(&self) -> (u64, u64) {
        (self.tasks, self.peers.iter().map(|peer| peer.count).sum())
    }

    /// Whether a guard holds this rank's copy of the root, or of a part of it.
    pub(super) fn holds_copy(&mut self, graph: &Graph, root: NodeId) -> bool {
        let is_held = |member| {
            self.get(member).is_some_and(|place| {
                place.copies.iter().filter_map(|copy| copy.node).any(|copy| graph.is_claimed(copy))
            })
        };
        graph.has_claims() && graph.data().family(root).into_iter().any(is_held)
    }

    /// Returns `None` for a datum that each rank has for itself, and for a stale key.
    #[inline(always)]
    fn find(&self, key: Key) -> Option<(NodeId, &Place)> {
        let place = self.places.get(key.index as usize)?.as_ref()?;
        (place.key == key).then_some((NodeId::of(key), place))
    }

    fn get(&mut self, node: NodeId) -> Option<&mut Place> {
        self.places.get_mut(node.number() as usize)?.as_mut()
    }

    fn place(&mut self, node: NodeId) -> &mut Place {
        self.get(node).expect("only distributed nodes are planned for")
    }

    fn root_info(&mut self, node: NodeId) -> &mut RootInfo {
        let root = self.place(node).root;
        self.place(root).root_info.as_mut().expect("a root has one")
    }

    fn insert(&mut self, place: Place) {
        let index = place.key.index as usize;
        if self.places.len() <= index {
            self.places.resize_with(index + 1, || None);
        }
        self.places[index] = Some(place);
    }

    fn remove(&mut self, node: NodeId) {
        self.places[node.number() as usize] = None;
    }

    pub(super) fn register<D: Datum + ?Sized>(
        &mut self,
        tree: &FlowData,
        datum: Handle<'_, D>,
        codec: Codec<D::Element>,
        owner: Rank,

        is_lent: bool,
        location: &'static Location<'static>,
    ) {
        self.codecs.register(datum, codec);
        let key = datum.key();
        let (root, [number, digest]) = (NodeId::of(key), self.data);
        let id = mix(number, (tree.record(root).shape(), tree.record(root).element_size()));
        self.data = [number + 1, mix(digest, (id, owner))];
        let root_info =
            RootInfo { number, location, lender: is_lent.then_some(owner), has_parts: false, partials: Vec::new() };
        self.insert(Place {
            key,
            root,
            id,
            owner,
            is_watched: false,
            copies: SmallVec::new(),
            root_info: Some(Box::new(root_info)),
        });
    }

    /// Makes room for the parts that a datum is about to get, so that [`split`](Self::split) can't fail.
    pub(super) fn reserve_parts(&mut self, tree: &FlowData, whole: NodeId, parts: usize) -> Result<(), Error> {
        if self.get(whole).is_none() {
            return Ok(());
        }
        let more = tree.len_with(parts).saturating_sub(self.places.len());
        allocation::reserve(&mut self.places, more).map_err(no_memory_for_parts(parts))
    }

    /// Gives the parts of a distributed datum its owner.
    pub(super) fn split(&mut self, tree: &FlowData, whole: NodeId, parts: &[NodeId]) {
        let Some(&mut Place { root, id, owner, is_watched, .. }) = self.get(whole) else { return };
        self.root_info(root).has_parts = true;
        for &part in parts {
            let (key, rectangle) = (tree.key(part), tree.record(part).rectangle());
            if self.find(key).is_none() {
                let id = mix(id, (&rectangle.rows, &rectangle.columns));
                self.insert(Place { key, root, id, owner, is_watched, copies: SmallVec::new(), root_info: None });
            }
        }
    }

    /// Marks the node's root and all its parts as [watched](Place::is_watched).
    fn watch(&mut self, tree: &FlowData, node: NodeId) {
        if !self.place(node).is_watched {
            tree.family(self.place(node).root).into_iter().for_each(|member| self.place(member).is_watched = true);
        }
    }

    /// Returns the number, the node and the lender of each root that its lender doesn't own, in the order of
    /// registration.
    fn away_from_lenders(&self) -> Vec<(u64, NodeId, Rank)> {
        let if_away = |place: &Place| {
            let root_info = place.root_info.as_ref()?;
            Some((root_info.number, place.root, root_info.lender.filter(|&lender| lender != place.owner)?))
        };
        let mut away: Vec<_> = self.places.iter().flatten().filter_map(if_away).collect();
        away.sort_unstable();
        away
    }

    /// Marks every copy as out of date, since after a failure it may hold anything.
    pub(super) fn outdate_all(&mut self) {
        self.places.iter_mut().flatten().flat_map(|place| &mut place.copies).for_each(|copy| copy.is_current = false);
    }

    /// Drops all that refers to the user's types. The flow's end must call this, since a reducer may borrow.
    pub(super) fn clear(&mut self) {
        self.places.clear();
        self.deferred.clear();
    }

    /// A report that has no failures yet.
    pub(super) fn report(&self) -> Report {
        let peer_summaries = self.peers.iter().enumerate().filter_map(|(peer, &Peer { count, digest, last, .. })| {
            Some(PeerSummary { peer, count, digest, last: SourceLine(last?).to_string() })
        });
        Report { data: self.data, peer_summaries: peer_summaries.collect(), ..Report::default() }
    }
}

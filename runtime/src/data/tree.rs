//! A flow's data and their parts, as its submitter knows them. A datum may be split in several ways at once, and each
//! part again; all of them stay usable.

use std::{
    borrow::Cow,
    iter,
    ops::{Index, IndexMut},
    panic::Location,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustc_hash::FxHashMap;

use super::{
    handle::{Handle, Key},
    record::{Record, RecordBox},
    split::Cuts,
};
use crate::base::{
    Error, ErrorKind, SourceLine,
    allocation::{self, NoMemory},
    catch,
};

/// So many vacant nodes are always kept for later data. They take about 150 KB.
const SPARE_NODES: usize = 1024;

/// A message names a part by its parents only if it has at most this many. A deeper one is called a range of its root.
const NAMED_LEVELS: usize = 8;

/// A datum or a part, by its place in the tree.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(u32);

impl NodeId {
    /// For a key that is known not to be stale.
    #[inline]
    pub(crate) fn of(key: Key) -> Self {
        Self(key.index)
    }

    /// For a number that came from a node which hasn't been released since.
    pub(crate) fn numbered(number: u32) -> Self {
        Self(number)
    }

    #[inline]
    pub(crate) fn number(self) -> u32 {
        self.0
    }
}

/// All that a submission touches, in one cache line.
#[repr(align(64))]
struct Node<H> {
    /// Rises when the datum is released, so that no key matches a vacant node.
    generation: u32,
    record: Option<RecordBox>,
    history: H,
}

/// The rest of what is known about a node.
struct Details {
    name: Option<Cow<'static, str>>,
    /// It only carries one member's result of an ordered reduction to the real datum.
    is_single_result: bool,
    origin: Origin,
    /// Only a root that has been split has this.
    splits: Option<Box<Splits>>,
}

#[derive(Clone, Copy)]
enum Origin {
    Root(&'static Location<'static>),
    /// The `place` is its row and column in a split. A range has none.
    Part {
        root: NodeId,
        parent: NodeId,
        place: Option<(u32, u32)>,
        is_matrix: bool,
    },
}

/// The splits of a root and of its parts.
#[derive(Default)]
struct Splits {
    /// Split after split, and in each column after column.
    parts: Vec<NodeId>,
    /// Where in that list each split begins.
    starts: FxHashMap<Cuts, usize>,
}

/// Names a split.
#[derive(Clone, Copy)]
pub(crate) struct SplitId {
    root: NodeId,
    start: usize,
    len: usize,
}

/// What is left of a datum that was taken out of the tree, with its root first. Dropping it runs the user's destructors.
pub(crate) struct Remains(Vec<RecordBox>);

impl Remains {
    pub(crate) fn root(&self) -> &Record {
        &self.0[0]
    }
}

/// It keeps an `H` for each node, in the cache line that a submission reads.
pub(crate) struct DataTree<H> {
    /// In every key. No other tree ever has it, not even a later one of the same flow.
    flow: u64,
    nodes: Vec<Node<H>>,
    details: Vec<Details>,
    vacant: Vec<NodeId>,
    /// The generation of a new node. It is above that of every key to a node that has been freed.
    first_generation: u32,
    /// With this many vacant nodes, it is worth trying to free some.
    shrinks_at: usize,
}

impl<H: Default + for<'a> From<&'a Record>> DataTree<H> {
    pub(crate) fn new() -> Self {
        const { assert!(size_of::<Node<H>>() == 64) };
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            flow: IDS.fetch_add(1, Relaxed),
            nodes: Vec::new(),
            details: Vec::new(),
            vacant: Vec::new(),
            first_generation: 0,
            shrinks_at: SPARE_NODES,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn roots(&self) -> impl Iterator<Item = &Record> + Clone {
        self.nodes.iter().filter_map(|node| node.record.as_deref()).filter(|record| record.is_root())
    }

    /// Whether its datum has been released, and no other has taken its place.
    pub(crate) fn is_vacant(&self, id: NodeId) -> bool {
        self.nodes[id.0 as usize].record.is_none()
    }

    /// Drops the data one by one, so that a destructor that panics neither unwinds nor stops the others.
    pub(crate) fn destroy(self) -> Result<(), Error> {
        let outcomes =
            self.nodes.into_iter().filter_map(|node| node.record).filter(|record| record.is_root()).map(|root| {
                let location = SourceLine(root.location());
                catch(|| drop(root))
                    .map_err(|error| error.prefixed(format_args!("the datum from {location} had a destructor that")))
            });
        outcomes.fold(Ok(()), Result::and)
    }

    #[inline]
    pub(crate) fn find(&self, key: Key) -> Option<NodeId> {
        let node = self.nodes.get(key.index as usize)?;
        (key.flow == self.flow && node.generation == key.generation).then_some(NodeId(key.index))
    }

    /// [`find`](Self::find), with all that a submission needs of the node.
    #[inline(always)]
    pub(crate) fn open(&mut self, key: Key) -> Option<(NodeId, &Record, &mut H)> {
        let id = self.find(key)?;
        let node = &mut self.nodes[id.0 as usize];
        Some((id, node.record.as_deref()?, &mut node.history))
    }

    /// Why a key wasn't found, as the end of a sentence.
    #[cold]
    pub(crate) fn stale(&self, key: Key) -> Error {
        let fault = match key.flow == self.flow {
            true => "was given a handle to a datum that has been released; release a datum after its last use",
            false => "was given a handle of another flow; register the datum with this one",
        };
        Error::new(ErrorKind::StaleHandle, fault)
    }

    #[inline]
    pub(crate) fn key(&self, id: NodeId) -> Key {
        Key { flow: self.flow, index: id.0, generation: self.nodes[id.0 as usize].generation }
    }

    #[inline]
    fn record_box(&self, id: NodeId) -> &RecordBox {
        self.nodes[id.0 as usize].record.as_ref().expect("ids of vacant nodes aren't handed out")
    }

    #[inline]
    pub(crate) fn record(&self, id: NodeId) -> &Record {
        self.record_box(id)
    }

    fn details(&mut self, id: NodeId) -> &mut Details {
        &mut self.details[id.0 as usize]
    }

    pub(crate) fn set_name(&mut self, id: NodeId, name: Cow<'static, str>) {
        self.details(id).name = Some(name);
    }

    /// Notes that the node only carries one member's result of an ordered reduction to the real datum.
    pub(crate) fn mark_single_result(&mut self, id: NodeId) {
        self.details(id).is_single_result = true;
    }

    pub(crate) fn is_single_result(&self, id: NodeId) -> bool {
        self.details[id.0 as usize].is_single_result
    }

    pub(crate) fn histories(&mut self) -> impl Iterator<Item = &mut H> {
        self.nodes.iter_mut().map(|node| &mut node.history)
    }

    /// Adds a whole datum.
    pub(crate) fn add(&mut self, record: RecordBox) -> Key {
        let location = record.location();
        let id = self.insert(record, Origin::Root(location));
        self.key(id)
    }

    fn insert(&mut self, record: RecordBox, origin: Origin) -> NodeId {
        let history = H::from(&record);
        let (record, details) = (Some(record), Details { name: None, is_single_result: false, origin, splits: None });
        if let Some(id) = self.vacant.pop() {
            let node = &mut self.nodes[id.0 as usize];
            (node.record, node.history, self.details[id.0 as usize]) = (record, history, details);
            return id;
        }
        let id = NodeId(self.nodes.len().try_into().expect("memory runs out long before node numbers do"));
        self.nodes.push(Node { generation: self.first_generation, record, history });
        self.details.push(details);
        id
    }

    /// The split that has been made with these cuts, if there is one.
    pub(crate) fn find_split(&self, cuts: &Cuts) -> Option<SplitId> {
        let root = self.root(cuts.parent);
        let start = *self.details[root.0 as usize].splits.as_ref()?.starts.get(cuts)?;
        Some(SplitId { root, start, len: cuts.len() })
    }

    /// A split's parts, column after column.
    pub(crate) fn parts(&self, SplitId { root, start, len }: SplitId) -> &[NodeId] {
        &self.all_parts(root)[start..][..len]
    }

    /// All the parts of a root, with the parts of those, in the order in which they were made.
    pub(crate) fn all_parts(&self, root: NodeId) -> &[NodeId] {
        self.details[root.0 as usize].splits.as_ref().map_or(&[], |splits| &splits.parts)
    }

    /// A bound on the nodes' numbers, once `more` nodes have been added.
    pub(crate) fn len_with(&self, more: usize) -> usize {
        self.nodes.len() + more.saturating_sub(self.vacant.len())
    }

    /// Makes a new split. It takes all its memory before it changes anything.
    pub(crate) fn add_split(&mut self, cuts: Cuts, is_matrix: bool) -> Result<SplitId, NoMemory> {
        let (parent, root, len) = (cuts.parent, self.root(cuts.parent), cuts.len());
        let new_nodes = self.len_with(len) - self.nodes.len();
        // Refusing at once is better than using up the memory first, which other threads may need meanwhile.
        let node_bytes = size_of::<Node<H>>() + size_of::<Details>();
        allocation::check_available(len * size_of::<Record>() + new_nodes * node_bytes)?;

        let mut records = allocation::with_capacity(len)?;
        for place in cuts.places() {
            records.push(self.record_box(parent).part(cuts.rectangle(place)).map_err(|_| NoMemory::of::<Record>(len))?);
        }
        let Splits { parts, starts } = self.splits(root);
        starts.try_reserve(1).map_err(|_| NoMemory::of::<(Cuts, usize)>(2 * starts.len()))?;
        allocation::reserve(parts, len)?;
        let start = parts.len();
        self.reserve(new_nodes).inspect_err(|_| self.splits(root).parts.shrink_to_fit())?;

        for (record, (row, column)) in records.into_iter().zip(cuts.places()) {
            let place = (!cuts.is_range).then_some((row as u32, column as u32));
            let part = self.insert(record, Origin::Part { root, parent, place, is_matrix });
            self.splits(root).parts.push(part);
        }
        self.splits(root).starts.insert(cuts, start);
        Ok(SplitId { root, start, len })
    }

    fn splits(&mut self, root: NodeId) -> &mut Splits {
        self.details(root).splits.get_or_insert_default()
    }

    /// Makes room for `more` nodes in both tables, or in neither.
    fn reserve(&mut self, more: usize) -> Result<(), NoMemory> {
        let capacity = self.details.capacity();
        allocation::reserve(&mut self.details, more)?;
        allocation::reserve(&mut self.nodes, more).inspect_err(|_| self.details.shrink_to(capacity))
    }

    /// The handle of a part, which has the type of the whole.
    pub(crate) fn part_handle<'s, D: ?Sized, P>(&self, whole: Handle<'s, D, P>, part: NodeId) -> Handle<'s, D, P> {
        let parent = self.find(whole.key());
        assert!(
            matches!(self.details[part.0 as usize].origin, Origin::Part { parent: own, .. } if Some(own) == parent)
        );
        Handle::new(self.key(part))
    }

    #[inline]
    pub(crate) fn root(&self, id: NodeId) -> NodeId {
        match self.details[id.0 as usize].origin {
            Origin::Root(_) => id,
            Origin::Part { root, .. } => root,
        }
    }

    /// A root and all its parts.
    pub(crate) fn family(&self, root: NodeId) -> Vec<NodeId> {
        iter::once(root).chain(self.all_parts(root).iter().copied()).collect()
    }

    /// Takes out a [`family`](Self::family), whose groups are closed. Its handles are stale from now on.
    pub(crate) fn remove(&mut self, family: &[NodeId]) -> Remains {
        let nodes = family.iter().map(|&id| {
            let (node, details) = (&mut self.nodes[id.0 as usize], &mut self.details[id.0 as usize]);
            node.history = H::default();
            (details.splits, details.name) = (None, None);
            node.generation += 1;
            // A node whose generations have run out is left vacant, so that no old key ever matches again.
            if node.generation != u32::MAX {
                self.vacant.push(id);
            }
            node.record.take().expect("a vacant node is never taken out")
        });
        Remains(nodes.collect())
    }

    /// Frees the vacant nodes at the end of its tables, if many are vacant. Returns how many nodes are left, if it has tried.
    pub(crate) fn shrink(&mut self) -> Option<usize> {
        if self.vacant.len() < self.shrinks_at {
            return None;
        }
        // Near the end of its generations a node is kept, since new ones would have none left to use.
        while let Some(node) = self.nodes.pop_if(|node| node.record.is_none() && node.generation < u32::MAX / 2) {
            self.first_generation = self.first_generation.max(node.generation);
        }
        let len = self.nodes.len();
        self.details.truncate(len);
        self.vacant.retain(|id| (id.0 as usize) < len);
        // The lowest numbers are used first, so that the rest can be freed next time.
        self.vacant.sort_unstable_by(|a, b| b.cmp(a));
        self.nodes.shrink_to_fit();
        self.details.shrink_to_fit();
        self.vacant.shrink_to_fit();
        self.shrinks_at = self.vacant.len() + SPARE_NODES.max(len / 4);
        Some(len)
    }

    /// What messages call a node: `"A[2,3]"`, or where it was registered.
    pub(crate) fn describe(&self, mut id: NodeId) -> String {
        let (mut path, mut level) = (String::new(), 0);
        loop {
            let details = &self.details[id.0 as usize];
            let (outer, subscript) = match (&details.name, details.origin) {
                (Some(name), _) => return format!("{:?}", format!("{name}{path}")),
                (None, Origin::Root(location)) if path.is_empty() => {
                    return format!("the datum from {}", SourceLine(location));
                }
                (None, Origin::Root(location)) => {
                    return format!("part {path} of the datum from {}", SourceLine(location));
                }
                (None, Origin::Part { root, is_matrix, .. }) if level == NAMED_LEVELS => {
                    (root, self.ranges_within(root, id, is_matrix))
                }
                (None, Origin::Part { parent, place: None, is_matrix, .. }) => {
                    (parent, self.ranges_within(parent, id, is_matrix))
                }
                (None, Origin::Part { parent, place: Some((row, column)), is_matrix, .. }) => {
                    (parent, if is_matrix { format!("{row},{column}") } else { row.to_string() })
                }
            };
            (id, path, level) = (outer, format!("[{subscript}]{path}"), level + 1);
        }
    }

    fn ranges_within(&self, outer: NodeId, part: NodeId, is_matrix: bool) -> String {
        let (part, outer) = (self.record(part).rectangle(), self.record(outer).rectangle());
        let [rows, columns] = [(&part.rows, outer.rows.start), (&part.columns, outer.columns.start)]
            .map(|(range, first)| range.start - first..range.end - first);
        if is_matrix { format!("{rows:?},{columns:?}") } else { format!("{rows:?}") }
    }
}

impl<H> Index<NodeId> for DataTree<H> {
    type Output = H;

    #[inline]
    fn index(&self, id: NodeId) -> &H {
        &self.nodes[id.0 as usize].history
    }
}

impl<H> IndexMut<NodeId> for DataTree<H> {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut H {
        &mut self.nodes[id.0 as usize].history
    }
}

//! A flow's data and their parts, as its submitter knows them. A datum may be split in several ways at once, and each
//! part again; all of them stay usable.

use std::{
    borrow::Cow,
    ops::{Index, IndexMut},
    panic::Location,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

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

/// A `Spares` of buffers, whose type the handle knows.
pub(crate) type AnySpares = Arc<dyn Send + Sync>;

/// The rest of what is known about a node.
struct Details {
    name: Option<Cow<'static, str>>,

    scratch: Option<AnySpares>,

    /// The user asked for this part by its ranges, and so knows no number for it.
    is_picked: bool,
    /// It only carries one member's result of an ordered reduction to the real datum.
    is_single_result: bool,
    origin: Origin,
    splits: Vec<Grid>,
}

#[derive(Clone, Copy)]
enum Origin {
    Root(&'static Location<'static>),
    Part { parent: NodeId, row: u32, column: Option<u32> },
}

/// One split of a node. Its parts go column after column.
struct Grid {
    cuts: Cuts,
    parts: Vec<NodeId>,
}

/// Names one of a node's splits.
#[derive(Clone, Copy)]
pub(crate) struct SplitId {
    parent: NodeId,
    index: usize,
}

/// What is left of a datum that was taken out of the tree, with its root first. Dropping it runs the user's destructors.
pub(crate) struct Remains(Vec<(Option<RecordBox>, Option<AnySpares>)>);

impl Remains {
    pub(crate) fn root(&self) -> &Record {
        self.0[0].0.as_ref().expect("a vacant node is never taken out")
    }
}

/// It keeps an `H` for each node, in the cache line that a submission reads.
pub(crate) struct DataTree<H> {
    /// In every key. No other tree ever has it, not even a later one of the same flow.
    flow: u64,
    nodes: Vec<Node<H>>,
    details: Vec<Details>,
    vacant: Vec<NodeId>,
}

impl<H: Default + for<'a> From<&'a Record>> DataTree<H> {
    pub(crate) fn new() -> Self {
        const { assert!(size_of::<Node<H>>() == 64) };
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { flow: IDS.fetch_add(1, Relaxed), nodes: Vec::new(), details: Vec::new(), vacant: Vec::new() }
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
        let outcomes = self.nodes.into_iter().zip(self.details).map(|(node, Details { scratch, origin, .. })| {
            catch(|| drop(scratch)).and(catch(|| drop(node))).map_err(|error| match origin {
                Origin::Root(location) => {
                    error.prefixed(format_args!("the datum from {} had a destructor that", SourceLine(location)))
                }
                Origin::Part { .. } => error.prefixed("a scratch buffer had a destructor that"),
            })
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

    /// Makes messages call a part by its ranges, as the user who asked for it did.
    pub(crate) fn name_by_ranges(&mut self, id: NodeId) {
        self.details(id).is_picked = true;
    }

    /// Notes that the node only carries one member's result of an ordered reduction to the real datum.
    pub(crate) fn mark_single_result(&mut self, id: NodeId) {
        self.details(id).is_single_result = true;
    }

    pub(crate) fn is_single_result(&self, id: NodeId) -> bool {
        self.details[id.0 as usize].is_single_result
    }

    /// The place for a node's spare scratch buffers.
    pub(crate) fn scratch(&mut self, id: NodeId) -> &mut Option<AnySpares> {
        &mut self.details(id).scratch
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
        let (record, details) = (
            Some(record),
            Details {
                name: None,
                scratch: None,
                is_picked: false,
                is_single_result: false,
                origin,
                splits: Vec::new(),
            },
        );
        if let Some(id) = self.vacant.pop() {
            let node = &mut self.nodes[id.0 as usize];
            (node.record, node.history, self.details[id.0 as usize]) = (record, history, details);
            return id;
        }
        let id = NodeId(self.nodes.len().try_into().expect("memory runs out long before node numbers do"));
        self.nodes.push(Node { generation: 0, record, history });
        self.details.push(details);
        id
    }

    /// The split that a node already has with these cuts, if there is one.
    pub(crate) fn find_split(&self, parent: NodeId, cuts: &Cuts) -> Option<SplitId> {
        let index = self.details[parent.0 as usize].splits.iter().position(|grid| grid.cuts == *cuts)?;
        Some(SplitId { parent, index })
    }

    /// A split's parts, column after column.
    pub(crate) fn parts(&self, SplitId { parent, index }: SplitId) -> &[NodeId] {
        &self.details[parent.0 as usize].splits[index].parts
    }

    /// A bound on the nodes' numbers, once `more` nodes have been added.
    pub(crate) fn len_with(&self, more: usize) -> usize {
        self.nodes.len() + more.saturating_sub(self.vacant.len())
    }

    /// Gives a node a new split. It takes all its memory before it changes anything.
    pub(crate) fn add_split(&mut self, parent: NodeId, cuts: Cuts, is_matrix: bool) -> Result<SplitId, NoMemory> {
        let (height, width) = cuts.shape();
        let count = height * width;
        let new_nodes = self.len_with(count) - self.nodes.len();
        // Refusing at once is better than using up the memory first, which other threads may need meanwhile.
        let node_bytes = size_of::<Node<H>>() + size_of::<Details>();
        allocation::check_available(count * size_of::<Record>() + new_nodes * node_bytes)?;

        // The first part's number, which no other split of this root has.
        let split = self.vacant.last().map_or(self.nodes.len() as u32, |id| id.0);
        let (mut parts, mut records) = (allocation::with_capacity(count)?, allocation::with_capacity(count)?);
        for place in cuts.places() {
            let record = self.record_box(parent).part(cuts.rectangle(place), split);
            records.push(record.map_err(|_| NoMemory::of::<Record>(count))?);
        }
        allocation::reserve(&mut self.details(parent).splits, 1)?;
        self.reserve(new_nodes)?;

        for (record, (row, column)) in records.into_iter().zip(cuts.places()) {
            let origin = Origin::Part { parent, row: row as u32, column: is_matrix.then_some(column as u32) };
            parts.push(self.insert(record, origin));
        }
        let splits = &mut self.details(parent).splits;
        splits.push(Grid { cuts, parts });
        Ok(SplitId { parent, index: splits.len() - 1 })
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

    pub(crate) fn root(&self, mut id: NodeId) -> NodeId {
        while let Origin::Part { parent, .. } = self.details[id.0 as usize].origin {
            id = parent;
        }
        id
    }

    /// The other nodes that share an element with this one.
    pub(crate) fn overlapping(&self, id: NodeId) -> Vec<NodeId> {
        let rectangle = self.record(id).rectangle();
        let mut found = vec![self.root(id)];
        let mut visited = 0;
        while let Some(&node) = found.get(visited) {
            for grid in &self.details[node.0 as usize].splits {
                let touched = |bounds: &[usize], start: usize, end: usize| {
                    let first = bounds.partition_point(|&bound| bound <= start).saturating_sub(1);
                    first..bounds.partition_point(|&bound| bound < end).min(bounds.len() - 1)
                };
                for column in touched(&grid.cuts.columns, rectangle.columns.start, rectangle.columns.end) {
                    let rows = touched(&grid.cuts.rows, rectangle.rows.start, rectangle.rows.end);
                    found.extend(rows.map(|row| grid.parts[row + column * grid.cuts.shape().0]));
                }
            }
            visited += 1;
        }
        found.retain(|&other| other != id && self.record(other).rectangle().overlaps(rectangle));
        found
    }

    /// A root and all its parts.
    pub(crate) fn family(&self, root: NodeId) -> Vec<NodeId> {
        let mut family = vec![root];
        let mut visited = 0;
        while let Some(&node) = family.get(visited) {
            family.extend(self.details[node.0 as usize].splits.iter().flat_map(|grid| &grid.parts));
            visited += 1;
        }
        family
    }

    /// How many parts a root has, with the parts of those.
    pub(crate) fn part_count(&self, root: NodeId) -> usize {
        let splits = |node: NodeId| &self.details[node.0 as usize].splits;
        let (mut count, mut next, mut unvisited) = (0, Some(root), Vec::new());
        while let Some(node) = next {
            for grid in splits(node) {
                count += grid.parts.len();
                unvisited.extend(grid.parts.iter().filter(|&&part| !splits(part).is_empty()));
            }
            next = unvisited.pop();
        }
        count
    }

    /// Takes out a [`family`](Self::family), whose groups are closed. Its handles are stale from now on.
    pub(crate) fn remove(&mut self, family: &[NodeId]) -> Remains {
        let nodes = family.iter().map(|&id| {
            let (node, details) = (&mut self.nodes[id.0 as usize], &mut self.details[id.0 as usize]);
            node.history = H::default();
            (details.splits, details.name) = (Vec::new(), None);
            node.generation += 1;
            // A node whose generations have run out is left vacant, so that no old key ever matches again.
            if node.generation != u32::MAX {
                self.vacant.push(id);
            }
            (node.record.take(), details.scratch.take())
        });
        Remains(nodes.collect())
    }

    /// What messages call a node: `"A[2,3]"`, or where it was registered.
    pub(crate) fn describe(&self, mut id: NodeId) -> String {
        let mut path = String::new();
        loop {
            let details = &self.details[id.0 as usize];
            match (&details.name, details.origin) {
                (Some(name), _) => return format!("{:?}", format!("{name}{path}")),
                (None, Origin::Root(location)) if path.is_empty() => {
                    return format!("the datum from {}", SourceLine(location));
                }
                (None, Origin::Root(location)) => {
                    return format!("part {path} of the datum from {}", SourceLine(location));
                }
                (None, Origin::Part { parent, column, .. }) if details.is_picked => {
                    let (part, whole) = (self.record(id).rectangle().clone(), self.record(parent).rectangle().clone());
                    let [rows, columns] = [(part.rows, whole.rows.start), (part.columns, whole.columns.start)]
                        .map(|(range, first)| range.start - first..range.end - first);
                    let columns = column.map(|_| format!(",{columns:?}")).unwrap_or_default();
                    (id, path) = (parent, format!("[{rows:?}{columns}]{path}"));
                }
                (None, Origin::Part { parent, row, column }) => {
                    let column = column.map(|column| format!(",{column}")).unwrap_or_default();
                    (id, path) = (parent, format!("[{row}{column}]{path}"));
                }
            }
        }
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

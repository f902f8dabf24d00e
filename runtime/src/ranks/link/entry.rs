//! The format of the messages between ranks.
//!
//! Everything for one rank goes into one stream of entries, which is sent in batches under tag 0. Only the bytes of a
//! large datum are sent separately, under a tag that an entry announces.
//!
//! A batch has at most [`LONGEST_SHARED_BATCH`] bytes, unless it is one long entry alone. So a rank that has no memory
//! for a long batch can discard it without missing any other entry.

/// The size of an entry, without the bytes that follow it.
pub(crate) const ENTRY_BYTES: usize = size_of::<[u64; 5]>();

/// The most bytes in a batch of several entries. A batch is usually sent long before it has so many.
pub(super) const LONGEST_SHARED_BATCH: usize = 256 << 10;

/// Whether an entry that this many bytes follow needs a batch of its own.
pub(super) fn is_long(contents_len: usize) -> bool {
    ENTRY_BYTES + contents_len > LONGEST_SHARED_BATCH
}

/// The kinds of entry. All but `RECEIVED`, `GRANT` and `CONTROL` are transfers.
pub(crate) mod kind {
    /// The datum follows.
    pub(crate) const INLINE: u32 = 0;
    /// The failure that has poisoned the datum follows.
    pub(crate) const POISON: u32 = 1;
    /// The datum is in a message of its own, under the entry's tag.
    pub(crate) const OFFER: u32 = 2;
    /// The transfer carries only whether something has failed, and nothing has.
    pub(crate) const NO_FAILURE: u32 = 3;
    /// The message of an offer has been received, so its tag is free.
    pub(crate) const RECEIVED: u32 = 4;
    /// The transfers below the entry's number plus [`CREDIT`](crate::ranks::link::CREDIT) may be sent.
    pub(crate) const GRANT: u32 = 5;
    /// A control message follows, as JSON.
    pub(crate) const CONTROL: u32 = 6;
    /// The poisoned parts of a datum that changes hands follow, each with its failure.
    pub(crate) const POISONED_PARTS: u32 = 7;
}

/// Identifies a transfer. Both ends work it out for themselves, and must agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct TransferId {
    /// Its place among the transfers from one rank to the other.
    pub(in crate::ranks) number: u64,
    /// A digest of every use that the two ranks have made of each other's data so far.
    pub(in crate::ranks) digest: u64,
    /// The datum's place in the order of registration. It only helps to say where programs differ.
    pub(in crate::ranks) datum: u32,
    /// The task's source line, which has the same purpose.
    pub(in crate::ranks) line: u32,
}

/// The header of one item in a batch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    pub(in crate::ranks) kind: u32,
    pub(in crate::ranks) tag: u32,
    /// How many bytes follow, or are offered.
    pub(in crate::ranks) len: u64,
    pub(super) id: TransferId,
}

impl Entry {
    /// How many bytes follow it in its batch.
    pub(super) fn contents_len(self) -> usize {
        if self.kind == kind::OFFER { 0 } else { self.len as usize }
    }

    /// The entry as five words in this machine's byte order.
    pub(super) fn to_bytes(self) -> [u8; ENTRY_BYTES] {
        let Self { kind, tag, len, id } = self;
        let words: [u64; 5] =
            [bytemuck::cast([kind, tag]), len, id.number, id.digest, bytemuck::cast([id.datum, id.line])];
        bytemuck::cast(words)
    }

    /// Takes the first entry off a batch, with the bytes that follow it.
    pub(super) fn read<'a>(batch: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let words: [u64; 5] = bytemuck::pod_read_unaligned(batch.split_off(..ENTRY_BYTES)?);
        let [kind_and_tag, len, number, digest, datum_and_line] = words;
        let [kind, tag]: [u32; 2] = bytemuck::cast(kind_and_tag);
        let [datum, line]: [u32; 2] = bytemuck::cast(datum_and_line);
        let entry = Self { kind, tag, len, id: TransferId { number, digest, datum, line } };
        Some((entry, batch.split_off(..entry.contents_len())?))
    }
}

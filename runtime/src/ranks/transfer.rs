//! The bodies of the tasks that send and receive.
//!
//! A small transfer is one task at each end, which copies the datum into the link's stream or out of it. A large one
//! only starts there, and goes on in a [buffer](super::buffer). A datum that a failure has poisoned isn't sent: the
//! failure goes in its place.

use tasklane_comm::Rank;

use super::{
    buffer::{OpenDatum, TransferDatum},
    link::entry::{TransferId, kind},
    remote_error::{RemoteError, decode_poison, diverged, encode_poison},
};
use crate::{
    base::{Error, ErrorKind, contain},
    data::Record,
    schedule::TaskGroup,
};

/// What is sent of a datum. When it gets a new owner, its bytes and its poison are sent separately, since it must
/// survive a failure, and only a part of it may be poisoned.
#[derive(Clone, Copy)]
pub(crate) enum Contents {
    /// Its bytes, or else any poison that overlaps it.
    Value,
    /// Its bytes, even if it is poisoned.
    Bytes,
    /// Only the poison of this very node, if it has any.
    Poison,
    /// Only the poison of a root and of all its parts that have elements.
    PoisonWithin,
}

impl Contents {
    pub(super) fn has_bytes(self) -> bool {
        matches!(self, Self::Value | Self::Bytes)
    }
}

/// The sender's end of one transfer.
#[derive(Clone, Copy)]
pub(crate) struct Sending {
    to: Rank,
    id: TransferId,
}

impl Sending {
    pub(super) fn new(to: Rank, id: TransferId) -> Self {
        Self { to, id }
    }

    /// Sends the news that a task has finished.
    pub(super) fn end_of(self, group: &TaskGroup, task: u64) {
        let is_lost = group.has_lost(task) || group.is_cancelled();
        if !group.link().is_aborted() {
            self.status(group, is_lost.then(|| Error::new(ErrorKind::Skipped, "a task failed")).as_ref());
        }
    }

    /// The body of a datum's send.
    pub(super) fn datum(self, group: &TaskGroup, datum: TransferDatum<'_>, contents: Contents) -> Result<(), Error> {
        if group.link().is_aborted() {
            return Ok(());
        }
        match contents {
            Contents::Poison => self.status(group, group.poison_of(datum.record()).as_ref()),
            Contents::PoisonWithin => self.poisoned_parts(group, datum.record()),
            Contents::Value if let Err(cause) = group.check_poison(datum.record()) => self.status(group, Some(&cause)),
            Contents::Value | Contents::Bytes => {
                contain(|| self.elements(group, datum)).inspect_err(|cause| self.status(group, Some(cause)))?;
            }
        }
        Ok(())
    }

    /// Sends a failure, or says that there is none.
    fn status(self, group: &TaskGroup, failure: Option<&Error>) {
        let fault = failure.map(|cause| RemoteError::of(&cause.clone().on_rank(group.rank())).encode());
        let (kind, fault) = fault.map_or((kind::NO_FAILURE, Vec::new()), |fault| (kind::POISON, fault));
        group.link().send(group, self.to, self.id, kind, fault.len(), |stream| stream.extend(fault));
    }

    /// Sends all the poison within a root, or says that there is none.
    fn poisoned_parts(self, group: &TaskGroup, root: &Record) {
        let parts = group.poison_within(root);
        if parts.is_empty() {
            return self.status(group, None);
        }
        let list = encode_poison(parts, group.rank());
        group.link().send(group, self.to, self.id, kind::POISONED_PARTS, list.len(), |stream| stream.extend(list));
    }

    fn elements(self, group: &TaskGroup, datum: TransferDatum<'_>) -> Result<(), Error> {
        let (link, Self { to, id }) = (group.link(), self);
        if group.is_dry() {
            if datum.is_packed() {
                let fault = "can't send a packed value in a dry run, where it has no size";
                return Err(Error::new(ErrorKind::DryRun, fault));
            }
            let len = datum.record().bytes();
            match datum.into_dry_buffer() {
                Some(buffer) => link.offer(group, to, id, buffer),
                None => link.send(group, to, id, kind::INLINE, len, |stream| stream.resize(stream.len() + len, 0)),
            }
            return Ok(());
        }
        match datum.open()? {
            OpenDatum::Packed(value) => link.send_packed(group, to, id, value.pack()?)?,
            OpenDatum::Small(bytes) => {
                link.send(group, to, id, kind::INLINE, bytes.len(), |stream| bytes.gather(stream));
            }
            OpenDatum::Large(buffer) => link.offer(group, to, id, buffer),
        }
        Ok(())
    }
}

/// The body of a receive. It has no datum if it only hears of a task's end.
pub(crate) fn receive(
    group: &TaskGroup,
    from: Rank,
    number: u64,
    into: Option<TransferDatum<'_>>,
) -> Result<(), Error> {
    let link = group.link();
    let Some((entry, contents)) = link.take_arrived(group, from, number) else { return Ok(()) };
    let is_offer = entry.kind == kind::OFFER;
    let datum = match into {
        _ if entry.kind == kind::POISON => return Err(RemoteError::decode(&contents).inherited()),
        _ if entry.kind == kind::NO_FAILURE => return Ok(()),
        Some(root) if entry.kind == kind::POISONED_PARTS => {
            return decode_poison(&contents).map(|parts| group.inherit_poison(root.record(), parts));
        }
        Some(datum)
            if is_offer == datum.is_large() && (datum.is_packed() || entry.len == datum.record().bytes() as u64) =>
        {
            datum
        }
        _ => {
            if is_offer {
                link.discard(group, from, entry);
            }
            link.abort(group, diverged(format!("{from} sent {} bytes for a datum of another size", entry.len)));
            return Ok(());
        }
    };
    if group.is_dry() {
        if let Some(buffer) = datum.into_dry_buffer() {
            link.accept(group, from, entry.tag, buffer);
        }
        return Ok(());
    }
    match datum.open() {
        Ok(OpenDatum::Packed(value)) => value.unpack(&contents)?,
        Ok(OpenDatum::Small(mut bytes)) => bytes.scatter(&contents),
        Ok(OpenDatum::Large(buffer)) => link.accept(group, from, entry.tag, buffer),
        Err(error) => {
            if is_offer {
                link.discard(group, from, entry);
            }
            return Err(error);
        }
    }
    Ok(())
}

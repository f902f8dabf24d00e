//! How a collective call ends when a rank has no memory for it.
//!
//! The rank can't just leave, since the others would wait for it. So it goes through the rest of the call *short*:
//!
//! 1. In place of each message it sends an empty *notice*, and it discards each message that it receives.
//! 2. A rank that receives a notice is short from then on too.
//!
//! Every message is thus sent and received. The call fails on just the ranks that have become short, and the ranks are
//! still in step afterwards.

use alloc::vec::Vec;
use core::cell::OnceCell;

use bytemuck::Pod;

use super::{
    Call, Round,
    round::{Peer, from, name},
};
use crate::{
    Comm, Envelope, Error, ErrorKind, Rank,
    allocation::{copy_of, zeroes},
    backend::Channel,
    error::error,
    message::Outgoing,
};

/// The tag of a notice.
const NOTICE: u32 = Call::Notice as u32;

impl Comm {
    /// Makes a collective call that moves the user's data, and in which a rank may thus become short.
    #[track_caller]
    pub(super) fn collective_on_data<T>(
        &self,
        call: Call,
        root: Rank,
        algorithm: impl FnOnce(&Round<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let shortage = OnceCell::new();
        let value = self.collective(call, root, |round| algorithm(&Round { shortage: Some(&shortage), ..*round }))?;
        shortage.into_inner().map_or(Ok(value), Err)
    }
}

impl Round<'_> {
    pub(super) fn is_short(&self) -> bool {
        self.shortage.is_some_and(|shortage| shortage.get().is_some())
    }

    /// Does a step that needs memory, and makes this rank short if there is none. Returns `None` if the rank is short.
    pub(super) fn unless_short<T>(&self, step: impl FnOnce() -> Result<T, Error>) -> Result<Option<T>, Error> {
        if self.is_short() {
            return Ok(None);
        }
        match step() {
            Err(error) if error.kind() == ErrorKind::Exhausted => self.become_short(error).map(|()| None),
            outcome => outcome.map(Some),
        }
    }

    /// Returns the error if this round can't go on short.
    fn become_short(&self, error: Error) -> Result<(), Error> {
        let Some(shortage) = self.shortage else { return Err(error) };
        shortage.get_or_init(|| error);
        Ok(())
    }

    /// Returns `len` zeroes, or none if this rank is short.
    pub(super) fn buffer<T: Pod>(&self, len: usize) -> Result<Vec<T>, Error> {
        let allocate = || zeroes(len, format_args!("a buffer in {}", name(self.tag)));
        Ok(self.unless_short(allocate)?.unwrap_or_default())
    }

    /// Returns a copy of `data`, which is empty if this rank is short.
    pub(super) fn copy<T: Pod>(&self, data: &[T]) -> Result<Vec<T>, Error> {
        let allocate = || copy_of(data, format_args!("a copy of this rank's data in {}", name(self.tag)));
        Ok(self.unless_short(allocate)?.unwrap_or_default())
    }

    pub(super) fn start_notice(&self, to: usize) -> Result<Outgoing<'_>, Error> {
        self.comm.post_send::<u8>(Channel::Collectives, Rank(to), NOTICE, &[])
    }

    /// Makes this rank short if a message that it has received is a notice.
    pub(super) fn heed_notice(&self, Envelope { from: sender, tag, .. }: Envelope) -> Result<(), Error> {
        if tag != NOTICE {
            return Ok(());
        }
        let call = name(self.tag);
        self.become_short(error!(
            Exhausted,
            "in {call}, {sender} found no memory, or lacks the data of a rank that found none"
        ))
    }

    /// Receives a peer's next message and throws it away. If that announces a long one, it does the same with that.
    pub(super) fn discard(&self, peer: usize) -> Result<(), Error> {
        let mut announcement = [0_u64; 2];
        let flight = self.comm.post_receive(from(peer), &mut announcement)?;
        match flight.finish(self.comm.time_limit(), &Peer(peer, self.tag)) {
            Ok(envelope) if envelope.tag == Call::Announce as u32 => self.discard(peer),
            Err(error) if error.kind() != ErrorKind::Truncated => Err(error),
            _ => Ok(()),
        }
    }
}

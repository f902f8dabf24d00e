//! Errors in the form in which they go to other ranks.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tasklane_comm::Rank;

use crate::{
    base::{Error, ErrorKind},
    data::Rectangle,
    flow::PoisonedPart,
};

/// An [`Error`] without its source, which can't be serialised.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RemoteError {
    kind: usize,
    rank: Option<usize>,
    task: Option<String>,
    text: String,
    /// How many other tasks failed, and how many were skipped.
    counts: [u64; 2],
}

impl RemoteError {
    pub(super) fn of(error: &Error) -> Self {
        Self {
            kind: ErrorKind::ALL.iter().position(|&kind| kind == error.kind()).unwrap_or(0),
            rank: error.rank().map(|rank| rank.0),
            task: error.task_name().map(String::from),
            text: error.account(),
            counts: [error.other_failures(), error.skipped()],
        }
    }

    pub(super) fn with_counts(self, other_failures: u64, skipped: u64) -> Self {
        Self { counts: [other_failures, skipped], ..self }
    }

    pub(super) fn into_error(self) -> Error {
        let Self { kind, rank, task, text, counts: [others, skipped] } = self;
        let error =
            Error::new(ErrorKind::ALL.get(kind).copied().unwrap_or(ErrorKind::Failed), text).of_remote_task(task);
        let error = error.with_counts(others, skipped);
        match rank {
            Some(rank) => error.on_rank(Rank(rank)),
            None => error,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is only numbers and text")
    }

    pub(super) fn decode(bytes: &[u8]) -> Error {
        serde_json::from_slice(bytes).map_or_else(Error::other, Self::into_error)
    }
}

/// A [`PoisonedPart`] in the form in which it goes to the datum's new owner.
#[derive(Serialize, Deserialize)]
struct RemotePoison {
    rows: Range<usize>,
    columns: Range<usize>,
    sequence: u64,
    cause: RemoteError,
}

/// `rank` is the sender.
pub(super) fn encode_poison(parts: Vec<PoisonedPart>, rank: Rank) -> Vec<u8> {
    let remote = |PoisonedPart { rectangle: Rectangle { rows, columns }, sequence, cause }| RemotePoison {
        rows,
        columns,
        sequence,
        cause: RemoteError::of(&cause.on_rank(rank)),
    };
    serde_json::to_vec(&Vec::from_iter(parts.into_iter().map(remote))).expect("it is only numbers and text")
}

pub(super) fn decode_poison(bytes: &[u8]) -> Result<Vec<PoisonedPart>, Error> {
    let local = |RemotePoison { rows, columns, sequence, cause }| PoisonedPart {
        rectangle: Rectangle { rows, columns },
        sequence,
        cause: cause.into_error().inherited(),
    };
    Ok(serde_json::from_slice::<Vec<_>>(bytes).map_err(Error::other)?.into_iter().map(local).collect())
}

/// The error for ranks that have not run the same program. `place` says where that showed.
pub(crate) fn diverged(place: String) -> Error {
    let cure = "every rank must submit the same tasks in the same order, which the order of a HashMap is not";
    Error::new(ErrorKind::Diverged, format!("the ranks' programs differ: {place}; {cure}"))
}

//! Windows between threads. Each access takes the lock of its target's part, and is over at once.

use alloc::{sync::Arc, vec::Vec};
use std::sync::Mutex;

use tasklane_shm::{Kind, Segment};

use super::{Job, transport::lock};
use crate::{
    Envelope, Error, Rank,
    backend::{Memory, Operation, Operations, Started, Update},
    error::error,
};

pub(super) struct Parts {
    job: Arc<Job>,
    parts: Vec<Mutex<Option<Segment>>>,
}

impl Parts {
    pub(super) fn new(job: Arc<Job>, ranks: usize) -> Self {
        Self { job, parts: (0..ranks).map(|_| Mutex::default()).collect() }
    }

    pub(super) fn join(self: Arc<Self>, me: Rank, bytes: usize) -> Result<Arc<dyn Memory>, Error> {
        *lock(&self.parts[me.0]) = Some(Segment::builder(bytes).kind(Kind::Private).create()?);
        Ok(Arc::new(End(self, me)))
    }
}

struct End(Arc<Parts>, Rank);

impl End {
    fn with(&self, rank: Rank, visit: impl FnOnce(&mut [u8])) -> Started {
        self.0.job.check()?;
        visit(lock(&self.0.parts[rank.0]).as_mut().ok_or_else(|| error!(Closed, "the window has been closed"))?);
        Ok(None)
    }
}

// SAFETY: there is never an operation.
unsafe impl Operations for End {
    unsafe fn test(&self, _operation: &mut Operation) -> Option<Result<Envelope, Error>> {
        Some(Ok(Envelope::default()))
    }

    unsafe fn cancel(&self, _operation: &mut Operation) {}
}

// SAFETY: a part is reached only under its lock.
unsafe impl Memory for End {
    unsafe fn put(&self, to: Rank, at: usize, data: *const [u8]) -> Started {
        // SAFETY: by the contract.
        self.with(to, |part| part[at..][..data.len()].copy_from_slice(unsafe { &*data }))
    }

    unsafe fn get(&self, from: Rank, at: usize, into: *mut [u8]) -> Started {
        // SAFETY: by the contract.
        self.with(from, |part| unsafe { &mut *into }.copy_from_slice(&part[at..][..into.len()]))
    }

    unsafe fn update(&self, to: Rank, at: usize, Update { number, op, operands, before }: Update) -> Started {
        self.with(to, |part| {
            let target = &mut part[at..][..operands.len()];
            // SAFETY: by the contract.
            unsafe {
                before.into_iter().for_each(|before| before.copy_from_nonoverlapping(target.as_ptr(), target.len()));
                number.apply(op, target, &*operands);
            }
        })
    }

    fn flush(&self, _to: Option<Rank>) -> Result<(), Error> {
        self.0.job.check()
    }

    unsafe fn lend(&self, visit: &mut dyn FnMut(&mut [u8])) -> Result<(), Error> {
        self.with(self.1, visit).map(drop)
    }

    fn close(&self) -> Result<(), Error> {
        *lock(&self.0.parts[self.1.0]) = None;
        Ok(())
    }
}

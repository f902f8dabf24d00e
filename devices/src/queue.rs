//! Commands in order, and learning that they are over.

use core::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use crate::{Device, Driver, Error};

/// Commands that a device carries out one after another. Those of different queues may overlap.
pub struct Queue<D: Driver> {
    pub(crate) raw: D::Queue,
    pub(crate) device: Device<D>,
}

impl<D: Driver> Device<D> {
    /// A new queue.
    pub fn queue(&self) -> Result<Queue<D>, Error> {
        Ok(Queue { raw: self.0.queue()?, device: self.clone() })
    }
}

impl<D: Driver> Queue<D> {
    /// Its device.
    pub fn device(&self) -> &Device<D> {
        &self.device
    }

    /// Has the next [`mark`](Self::mark) time the commands from here on.
    pub fn start_clock(&self) -> Result<(), Error> {
        self.device.0.start_clock(&self.raw)
    }

    /// The point after all that has been enqueued so far. The device gets there with no further call.
    pub fn mark(&self) -> Result<Event<D>, Error> {
        Ok(Event { raw: self.device.0.mark(&self.raw)?, device: self.device.clone() })
    }

    /// Sleeps until all that has been enqueued is over.
    pub fn finish(&self) -> Result<(), Error> {
        self.mark()?.wait()
    }

    /// Holds later commands back until an event of another of the device's queues is over. The host doesn't wait.
    pub fn follow(&self, event: &Event<D>) -> Result<(), Error> {
        if event.device != self.device {
            return Err(Error::invalid("a queue can follow only an event of its own device; wait() for this one"));
        }
        self.device.0.follow(&self.raw, &event.raw)
    }
}

impl<D: Driver> fmt::Debug for Queue<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queue").field(&self.device).finish()
    }
}

/// A point in a [`Queue`]. Its outcome is the first failure since the mark before it. It is also a future.
#[must_use = "only an event tells whether the commands before it failed"]
pub struct Event<D: Driver> {
    raw: D::Event,
    device: Device<D>,
}

impl<D: Driver> Event<D> {
    /// Its outcome, or none until it is over.
    pub fn outcome(&self) -> Option<Result<(), Error>> {
        match self.device.0.poll(&self.raw) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        }
    }

    /// Sleeps until it is over.
    pub fn wait(&self) -> Result<(), Error> {
        self.device.0.wait(&self.raw)
    }

    /// How long the device took since [`start_clock`](Queue::start_clock). It is none until this has succeeded.
    pub fn elapsed(&self) -> Option<Duration> {
        self.device.0.elapsed(&self.raw)
    }
}

impl<D: Driver> Unpin for Event<D> {}

impl<D: Driver> Future for Event<D> {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let outcome = self.device.0.poll(&self.raw);
        if outcome.is_pending() {
            self.device.0.wake(&self.raw, context.waker().clone());
        }
        outcome
    }
}

impl<D: Driver> fmt::Debug for Event<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Event").field(&self.device).finish()
    }
}

//! Streams and their events.
//!
//! A callback in a stream would hold up the kernels behind it, and doesn't come after a fault. So wakers go to a thread for
//! each stream, which sleeps on their events in turn.

use core::{
    cell::Cell,
    ptr,
    task::{Poll, Waker},
    time::Duration,
};
use std::{
    sync::{
        Arc, OnceLock,
        mpsc::{self, SendError, Sender},
    },
    thread,
};

use cust::sys::{
    CUevent,
    CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING},
    CUstream,
    CUstream_flags::CU_STREAM_NON_BLOCKING,
};

use super::{
    call::{NOT_READY, check, cuda, status},
    context::Primary,
};
use crate::Error;

/// The way to a stream's thread, which starts with the first waker and ends when this is dropped.
type Watcher = OnceLock<Sender<(Arc<Recorded>, Waker)>>;

#[expect(missing_debug_implementations, reason = "users never see one")]
pub struct Stream {
    pub(super) raw: CUstream,
    pub(super) context: Arc<Primary>,
    start: Cell<Option<Recorded>>,
    watcher: Arc<Watcher>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub(super) fn new(context: &Arc<Primary>) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        context.enter(|| unsafe { cuda!(cuStreamCreate(&raw mut raw, CU_STREAM_NON_BLOCKING as u32)) })?;
        Ok(Self { raw, context: context.clone(), start: Cell::new(None), watcher: Arc::default() })
    }

    fn record(&self, is_timed: bool) -> Result<Recorded, Error> {
        let flags = CU_EVENT_BLOCKING_SYNC as u32 | if is_timed { 0 } else { CU_EVENT_DISABLE_TIMING as u32 };
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the event and the stream are of one context.
        self.context.enter(|| unsafe {
            cuda!(cuEventCreate(&raw mut raw, flags))?;
            let event = Recorded { raw, context: self.context.clone() };
            cuda!(cuEventRecord(raw, self.raw)).map(|()| event)
        })
    }

    pub(super) fn start_clock(&self) -> Result<(), Error> {
        self.context.adopt()?;
        self.record(true).map(|start| self.start.set(Some(start)))
    }

    pub(super) fn mark(&self) -> Result<Span, Error> {
        let start = self.start.take();
        // SAFETY: the stream is alive.
        let drain = || self.context.enter(|| unsafe { cuda!(cuStreamSynchronize(self.raw)) });
        let end = self.record(start.is_some()).inspect_err(|_| _ = drain())?;
        Ok(Span { start, end: Arc::new(end), watcher: self.watcher.clone() })
    }

    pub(super) fn follow(&self, span: &Span) -> Result<(), Error> {
        // SAFETY: both are alive for the call, and the driver keeps what it needs of the event.
        self.context.enter(|| unsafe { cuda!(cuStreamWaitEvent(self.raw, span.end.raw, 0_u32)) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets its commands finish.
        _ = self.context.enter(|| unsafe { cuda!(cuStreamDestroy_v2(self.raw)) });
    }
}

#[derive(Debug)]
struct Recorded {
    raw: CUevent,
    context: Arc<Primary>,
}

// SAFETY: the driver's handles may be used from any threads at once.
unsafe impl Send for Recorded {}
// SAFETY: as above.
unsafe impl Sync for Recorded {}

impl Recorded {
    /// The event's flag makes this sleep, whatever the context's own setting.
    fn wait(&self) -> Result<(), Error> {
        // SAFETY: the event is alive.
        self.context.enter(|| check("a command on the device", unsafe { status!(cuEventSynchronize(self.raw)) }))
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver keeps it for as long as a stream needs it.
        _ = self.context.enter(|| unsafe { cuda!(cuEventDestroy_v2(self.raw)) });
    }
}

/// The commands between two marks.
#[derive(Debug)]
pub struct Span {
    start: Option<Recorded>,
    end: Arc<Recorded>,
    watcher: Arc<Watcher>,
}

impl Span {
    pub(super) fn poll(&self) -> Poll<Result<(), Error>> {
        // SAFETY: the event is alive.
        match self.end.context.enter(|| Ok(unsafe { status!(cuEventQuery(self.end.raw)) })) {
            Ok(NOT_READY) => Poll::Pending,
            status => Poll::Ready(status.and_then(|status| check("a command on the device", status))),
        }
    }

    pub(super) fn wait(&self) -> Result<(), Error> {
        self.end.wait()
    }

    pub(super) fn wake(&self, waker: Waker) {
        fn serve((event, waker): (Arc<Recorded>, Waker)) {
            _ = event.wait();
            waker.wake();
        }

        let watcher = self.watcher.get_or_init(|| {
            let (watcher, requests) = mpsc::channel();
            _ = thread::Builder::new().name("tasklane-cuda".into()).spawn(|| requests.into_iter().for_each(serve));
            watcher
        });
        // With no thread to be had, the caller waits.
        watcher.send((self.end.clone(), waker)).unwrap_or_else(|SendError(request)| serve(request));
    }

    pub(super) fn elapsed(&self) -> Option<Duration> {
        let (start, mut millis) = (self.start.as_ref()?.raw, 0.0);
        // SAFETY: the events are alive, and the pointer is to a local.
        self.end.context.enter(|| unsafe { cuda!(cuEventElapsedTime(&raw mut millis, start, self.end.raw)) }).ok()?;
        Duration::try_from_secs_f32(millis / 1e3).ok()
    }
}

//! A device's primary context, which cuBLAS and the CUDA runtime use too.

use core::ptr;

use cust::sys::{CUcontext, CUdevice};

use super::call::cuda;
use crate::Error;

/// One count of it. Whatever lives in the context shares this, so that it is released last.
#[derive(Debug)]
pub(super) struct Primary {
    pub(super) raw: CUcontext,
    device: CUdevice,
}

// SAFETY: the driver's handles may be used from any threads at once.
unsafe impl Send for Primary {}
// SAFETY: as above.
unsafe impl Sync for Primary {}

impl Primary {
    pub(super) fn retain(device: CUdevice) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&raw mut raw, device)) }?;
        Ok(Self { raw, device })
    }

    /// Makes it current for some calls, and leaves the thread's own context as it was.
    pub(super) fn enter<R>(&self, calls: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxPushCurrent_v2(self.raw)) }?;
        let (outcome, mut popped) = (calls(), ptr::null_mut());
        // SAFETY: it undoes the push. If it fails the context is lost, which the next call will say.
        _ = unsafe { cuda!(cuCtxPopCurrent_v2(&raw mut popped)) };
        outcome
    }

    /// Makes it the thread's context from now on, for the user's calls.
    pub(super) fn adopt(&self) -> Result<(), Error> {
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxSetCurrent(self.raw)) }
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: it gives back this count.
        _ = unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

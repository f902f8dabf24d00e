//! OpenCL's statuses, as errors.

use core::ptr;
use std::format;

use opencl3::{error_codes::*, types::cl_mem};

use crate::{Error, ErrorKind, driver::Address};

pub(super) fn cl_block(block: Address) -> cl_mem {
    ptr::with_exposed_provenance_mut(block.0 as usize)
}

pub(super) fn failure(call: &str, status: i32) -> Error {
    let kind = match status {
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE => ErrorKind::OutOfMemory,
        CL_DEVICE_NOT_AVAILABLE => ErrorKind::Lost,
        CL_INVALID_GLOBAL_WORK_SIZE | CL_INVALID_WORK_ITEM_SIZE..=CL_INVALID_KERNEL_NAME => ErrorKind::InvalidArgument,
        _ => ErrorKind::Failed,
    };
    Error::new(kind, format!("{call} gave {} ({status})", error_text(status)))
}

pub(super) trait Checked<T> {
    fn checked(self, call: &str) -> Result<T, Error>;
}

impl<T, E: Into<ClError>> Checked<T> for Result<T, E> {
    fn checked(self, call: &str) -> Result<T, Error> {
        self.map_err(|status| failure(call, status.into().0))
    }
}

/// So that `?` works on the calls that users make themselves.
impl From<ClError> for Error {
    fn from(ClError(status): ClError) -> Self {
        failure("an OpenCL call", status)
    }
}

//! Loading PTX, and launching its kernels.

use core::{
    ffi::{CStr, c_void},
    ptr,
};
use std::{ffi::CString, format, sync::Arc, vec};

use cust::sys::{
    CUfunction,
    CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES},
    CUmodule, CUresult,
};
use smallvec::SmallVec;

use super::{
    Cuda,
    call::{check, cuda, status},
    context::Primary,
    queue::Stream,
};
use crate::{Error, ErrorKind, Grid, Program, cache::c_string, driver::Value};

const NOT_FOUND: i32 = CUresult::CUDA_ERROR_NOT_FOUND as i32;
/// The driver cuts a longer log short.
const LOG_BYTES: usize = 64 << 10;
/// A kernel must ask for more shared memory than this.
const USUAL_SHARED_BYTES: u32 = 48 << 10;
const USUAL_BLOCK: [usize; 3] = [256, 1, 1];

pub(super) struct Module {
    raw: CUmodule,
    context: Arc<Primary>,
}

pub(super) struct Kernel(CUfunction);

// SAFETY: the driver's handles may be used from any threads at once.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Kernel {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its kernels have been dropped.
        _ = self.context.enter(|| unsafe { cuda!(cuModuleUnload(self.raw)) });
    }
}

pub(super) fn build(driver: &Cuda, program: &Program) -> Result<Module, Error> {
    let source = program.source().trim_start_matches('\u{feff}');
    if !program.options().is_empty() {
        return Err(Error::invalid("PTX takes no options; give them to nvcc"));
    } else if !source.contains(".version")
        || !source.starts_with(|first: char| first.is_ascii_graphic() || first.is_ascii_whitespace())
    {
        // The driver goes by the first bytes, and would read a binary image's header past the end of this text.
        return Err(Error::new(ErrorKind::Build, "the program is not PTX; make that with `nvcc -ptx`"));
    }
    let (context, source) = (driver.open()?, c_string(source, "the program")?);
    let (mut raw, mut log) = (ptr::null_mut(), vec![0_u8; LOG_BYTES + 1]);
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(LOG_BYTES)];
    // SAFETY: the text ends in a NUL, each option has its value, and the log has the size that is given.
    let loaded = context.enter(|| unsafe {
        cuda!(cuModuleLoadDataEx(
            &raw mut raw,
            source.as_ptr().cast(),
            2_u32,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    });
    match loaded {
        Ok(()) => Ok(Module { raw, context: context.clone() }),
        Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Lost) => Err(error),
        Err(error) => {
            let (name, log) =
                (&driver.properties.name, CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy());
            Err(Error::new(
                ErrorKind::Build,
                format!("the program doesn't build for {name:?} ({error}):\n{}", log.trim()),
            ))
        }
    }
}

pub(super) fn find(module: &Module, name: CString) -> Result<Kernel, Error> {
    let mut raw = ptr::null_mut();
    // SAFETY: the module is alive, and the pointer is to a local.
    let look_up = || Ok(unsafe { status!(cuModuleGetFunction(&raw mut raw, module.raw, name.as_ptr())) });
    match module.context.enter(look_up)? {
        NOT_FOUND => Err(Error::invalid("the program has no such kernel; declare it extern \"C\" to keep its name")),
        status => check("cuModuleGetFunction", status).map(|()| Kernel(raw)),
    }
}

/// # Safety
///
/// As for [`Driver::launch`](crate::Driver::launch).
pub(super) unsafe fn launch<'a>(
    stream: &Stream,
    &Kernel(kernel): &Kernel,
    grid: Grid,
    arguments: impl Iterator<Item = Value<'a>>,
) -> Result<(), Error> {
    let block = grid.group.unwrap_or(USUAL_BLOCK);
    let narrow = |count: usize| u32::try_from(count).map_err(|_| Error::invalid(format!("{grid:?} is too large")));
    let [x, y, z] = [0, 1, 2].map(|axis| narrow(grid.items[axis].div_ceil(block[axis])));
    let [width, height, depth] = block.map(narrow);
    let shared = narrow(grid.shared_bytes)?;

    let arguments: SmallVec<[_; 8]> = arguments.collect();
    let pointers = arguments.iter().map(|argument| match argument {
        Value::Block(block) => ptr::from_ref(&block.0).cast_mut().cast(),
        Value::Bytes(bytes) => bytes.as_ptr().cast_mut().cast(),
    });
    let mut pointers: SmallVec<[*mut c_void; 8]> = pointers.collect();
    // SAFETY: the arguments are read during the call, and the rest is the caller's promise.
    stream.context.enter(|| unsafe {
        if shared > USUAL_SHARED_BYTES {
            cuda!(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared as i32))?;
        }
        cuda!(cuLaunchKernel(
            kernel,
            x?,
            y?,
            z?,
            width?,
            height?,
            depth?,
            shared,
            stream.raw,
            pointers.as_mut_ptr(),
            ptr::null_mut()
        ))
    })
}

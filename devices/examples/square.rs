//! Squares a few numbers on each OpenCL device, with no runtime.

use std::error::Error;

use tasklane_devices::{Device, Program, opencl::OpenCl};

fn main() -> Result<(), Box<dyn Error>> {
    let found = Device::<OpenCl>::discover();
    if let Some(reason) = found.reason {
        return Err(reason.into());
    }
    let program = Program::new("kernel void square(global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }");
    for device in found.devices {
        let (queue, buffer, mut numbers) = (device.queue()?, device.allocate::<i32>(4)?, [1, 2, 3, 4]);
        queue.copies(|copies| copies.copy(&numbers[..], buffer.view()))?;
        // SAFETY: each work-item has one element.
        unsafe { queue.launch(&program, "square", buffer.len(), &[&buffer.view()]) }?;
        queue.copies(|copies| copies.copy(buffer.view(), &mut numbers[..]))?;
        println!("{}: {numbers:?}", device.properties().name);
    }
    Ok(())
}

//! A first task for an OpenCL device: y += a x. The runtime copies the data there and back.

use tasklane::{Error, Runtime, devices::Program};

const SOURCE: &str = "
    kernel void axpy(float a, global const float *x, global float *y) {
        y[get_global_id(0)] += a * x[get_global_id(0)];
    }";

fn main() -> Result<(), Error> {
    let runtime = Runtime::builder().devices("opencl").build()?;
    let (program, xs, mut ys) = (Program::new(SOURCE), vec![1.0_f32; 1 << 20], vec![0.0_f32; 1 << 20]);

    runtime.scope(|flow| {
        let (x, y) = (flow.data_ref(&xs[..]), flow.data(&mut ys[..]));
        for _ in 0..100 {
            flow.task((x.read(), y.update()))
                .name("axpy")
                // Add `.cpu(|(x, y)| ...)`, and the runtime chooses between the two.
                // SAFETY: x and y are of one length, and each work-item has one element of each.
                .opencl(|queue, (x, y)| unsafe { queue.launch(&program, "axpy", y.len(), &[&0.5_f32, &x, &y]) })
                .submit();
        }
    })?;

    assert!(ys.iter().all(|&y| y == 50.0));
    for device in runtime.devices() {
        println!("{}: {} copies in, {} out", device.properties.name, device.uploads.copies, device.downloads.copies);
    }
    Ok(())
}

//! A first task for a CUDA device: y += a x. The runtime copies the data there and back.

use tasklane::{Error, Runtime, devices::Program};

fn main() -> Result<(), Error> {
    let runtime = Runtime::builder().devices("cuda").build()?;
    let (program, xs, mut ys) =
        (Program::new(include_str!("axpy.ptx")), vec![1.0_f32; 1 << 20], vec![0.0_f32; 1 << 20]);

    runtime.scope(|flow| {
        let (x, y) = (flow.data_ref(&xs[..]), flow.data(&mut ys[..]));
        for _ in 0..100 {
            flow.task((x.read(), y.update()))
                .name("axpy")
                // Add `.cpu(|(x, y)| ...)`, and the runtime chooses between the two.
                // SAFETY: x and y are of one length, which the kernel is given.
                .cuda(|stream, (x, y)| unsafe {
                    stream.launch(&program, "axpy", y.len(), &[&0.5_f32, &x, &y, &y.len()])
                })
                .submit();
        }
    })?;

    assert!(ys.iter().all(|&y| y == 50.0));
    for device in runtime.devices() {
        println!("{}: {} copies in, {} out", device.properties.name, device.uploads.copies, device.downloads.copies);
    }
    Ok(())
}

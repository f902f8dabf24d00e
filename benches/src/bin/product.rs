//! A tiled matrix product whose data start and end on the host: through the runtime, and with three queues overlapped by
//! hand. Both use pinned memory and the same kernel.

#[path = "../../../runtime/examples/cholesky/update.rs"]
mod update;

use std::num::NonZero;

use clap::{Parser, ValueEnum};
use tasklane::{
    BoxError, Runtime, Split,
    devices::{self, Buffer, Device, DeviceMut, DeviceRef, Driver, Error, Queue},
};
use tasklane_benches::timing::{race, seconds};

/// Computes C − A Bᵀ on the first device of a driver, and prints the times as JSON.
#[derive(Parser)]
struct Options {
    driver: Kind,
    /// Tiles along each side of a matrix.
    #[arg(default_value = "4")]
    tiles: NonZero<usize>,
    /// The order of a tile.
    #[arg(default_value = "2048")]
    side: NonZero<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Opencl,
    #[cfg(feature = "cuda")]
    Cuda,
}

/// Each matrix is its tiles one after another.
#[derive(Clone, Copy)]
struct Shape {
    tiles: usize,
    side: usize,
}

impl Shape {
    /// The tiles of C, A and B in each update, and whether it is the last on that of C.
    fn steps(self) -> impl Iterator<Item = ([usize; 3], bool)> {
        let n = self.tiles;
        (0..n * n * n).map(move |step| ([step / n, step / n / n * n + step % n, step % (n * n)], step % n == n - 1))
    }

    fn update<D: Driver>(
        self,
        queue: &Queue<D>,
        c: DeviceMut<'_, f64>,
        [a, b]: [DeviceRef<'_, f64>; 2],
    ) -> Result<(), Error> {
        let [a, b] = [a, b].map(|tile| tile.reshape(self.side, self.side).expect("it is a tile"));
        update::update(queue, c.reshape(self.side, self.side).expect("it is a tile"), a, b)
    }
}

/// Each tile goes in just before its first use, and each of C comes out just after its last.
fn by_hand<D: Driver>(
    shape: Shape,
    [inward, compute, outward]: &[Queue<D>; 3],
    buffers: &[Vec<Buffer<f64>>],
    inputs: [&[f64]; 3],
    result: &mut [f64],
) -> Result<(), Error> {
    let len = shape.side * shape.side;
    let (mut sent, mut results) = ([(); 3].map(|()| vec![false; shape.tiles * shape.tiles]), result.chunks_mut(len));
    inward.copies(|uploads| {
        outward.copies(|downloads| {
            for (tiles, is_last) in shape.steps() {
                let [c, a, b] = [0, 1, 2].map(|matrix| buffers[matrix][tiles[matrix]].view());
                for (matrix, view) in [c, a, b].into_iter().enumerate() {
                    if !std::mem::replace(&mut sent[matrix][tiles[matrix]], true) {
                        uploads.copy(&inputs[matrix][tiles[matrix] * len..][..len], view)?;
                    }
                }
                compute.follow(&inward.mark()?)?;
                shape.update(compute, c, [*a, *b])?;
                if is_last {
                    outward.follow(&compute.mark()?)?;
                    downloads.copy(c, results.next().expect("there is one for each tile"))?;
                }
            }
            Ok(())
        })
    })
}

fn by_tasks<D: Driver>(
    shape: Shape,
    runtime: &Runtime,
    c: &mut [f64],
    [a, b]: [&[f64]; 2],
) -> Result<(), tasklane::Error> {
    runtime.try_scope(|flow| {
        let split = Split::Every(shape.side * shape.side);
        let c: Vec<_> = c.chunks_mut(shape.side * shape.side).map(|tile| flow.data(tile)).collect();
        let (a, b) = (flow.chunks(flow.data_ref(a), split)?, flow.chunks(flow.data_ref(b), split)?);
        for ([i, j, k], is_last) in shape.steps() {
            let task = flow.task((c[i].update(), [a[j].read(), b[k].read()])).name("update");
            task.on::<D>(move |queue, (c, inputs)| shape.update(queue, c, inputs)).submit();
            // So that it sets off home now, and not when the scope ends.
            if is_last {
                flow.release(c[i])?;
            }
        }
        Ok(())
    })
}

fn compare<D: Driver>(shape: Shape) -> Result<(), BoxError> {
    let found = Device::<D>::discover();
    let device = found.reason.map_or_else(|| Ok(&found.devices[0]), Err)?;
    let order =
        shape.tiles.checked_mul(shape.side).filter(|&order| order <= 1 << 20).ok_or("the order is over 2^20")?;
    let matrix = |period: usize| {
        let mut elements = device.pinned::<f64>(order * order)?;
        elements.iter_mut().enumerate().for_each(|(index, element)| *element = (index % period) as f64);
        Ok::<_, Error>(elements)
    };
    let (c, a, b, mut results) = (matrix(3)?, matrix(5)?, matrix(7)?, [matrix(1)?, matrix(1)?]);
    let tiles =
        || (0..shape.tiles * shape.tiles).map(|_| device.allocate(shape.side * shape.side)).collect::<Result<_, _>>();
    let (buffers, queues) = ([tiles()?, tiles()?, tiles()?], [device.queue()?, device.queue()?, device.queue()?]);
    let runtime = Runtime::builder().device(device.clone()).build()?;

    let [hand, tasks] = race(5, |side| {
        let result = &mut results[side];
        result.copy_from_slice(&c);
        seconds::<BoxError>(|| match side {
            0 => Ok(by_hand(shape, &queues, &buffers, [&c, &a, &b], result)?),
            _ => Ok(by_tasks::<D>(shape, &runtime, result, [&a, &b])?),
        })
    })?;
    assert!(results[0][..] == results[1][..] && (order == 1 || results[0][..] != c[..]));
    println!("device: {}; the runtime has {:.0}% of the speed by hand", device.properties().name, 100.0 * hand / tasks);
    println!(r#"{{"by_hand_seconds": {hand:.6}, "runtime_seconds": {tasks:.6}}}"#);
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let Options { driver, tiles, side } = Options::parse();
    let shape = Shape { tiles: tiles.get(), side: side.get().into() };
    match driver {
        Kind::Opencl => compare::<devices::opencl::OpenCl>(shape),
        #[cfg(feature = "cuda")]
        Kind::Cuda => compare::<devices::cuda::Cuda>(shape),
    }
}

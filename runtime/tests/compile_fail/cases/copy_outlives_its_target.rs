use tasklane::devices::{Buffer, Driver, Queue};

fn download<D: Driver>(queue: &Queue<D>, buffer: &Buffer<u8>) {
    _ = queue.copies(|copies| copies.copy(buffer.view(), &mut vec![0; 8][..]));
}

fn main() {}

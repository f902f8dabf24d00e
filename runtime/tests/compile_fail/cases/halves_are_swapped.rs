fn swap(matrix: &mut tasklane::Matrix<u32>) {
    let (mut top, mut bottom) = matrix.split_at_row_mut(1);
    std::mem::swap(&mut *top, &mut *bottom);
}

fn main() {}

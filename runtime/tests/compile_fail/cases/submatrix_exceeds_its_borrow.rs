fn overlap(matrix: &mut tasklane::Matrix<u32>) {
    let (mut top, _) = matrix.split_at_row_mut(1);
    top[(0, 0)] = matrix[(0, 0)];
    top[(0, 1)] = 0;
}

fn change(matrix: &tasklane::Matrix<u32>) {
    matrix.submatrix(.., ..).column_mut(0)[0] = 0;
}

fn shorten<'a>(half: tasklane::MatrixMut<'a, &'static str>) -> tasklane::MatrixMut<'a, &'a str> {
    half
}

fn main() {}

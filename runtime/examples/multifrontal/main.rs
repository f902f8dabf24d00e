//! A sparse Cholesky factorisation by the multifrontal method, as one flow whose fronts are declared and released.
//!
//!     multifrontal [X Y Z]
//!
//! It prints the log-determinant of the Laplacian of an X × Y × Z grid. Try it with `TASKLANE_BUDGET` and `TASKLANE_TRACE`.

mod dissection;
mod factor;

use std::{env, f64::consts::PI, num::NonZero, time::Instant};

use tasklane::{BoxError, Runtime};

use crate::dissection::Front;

/// The log-determinant, from the known eigenvalues.
fn expected(sides: [usize; 3]) -> f64 {
    let [xs, ys, zs]: [Vec<f64>; 3] =
        sides.map(|side| (1..=side).map(|wave| 2.0 * (PI * wave as f64 / (side + 1) as f64).cos()).collect());
    let planes = xs.iter().flat_map(|x| ys.iter().map(move |y| x + y));
    planes.flat_map(|xy| zs.iter().map(move |z| (factor::DIAGONAL - xy - z).ln())).sum()
}

fn main() -> Result<(), BoxError> {
    let given: Result<Vec<_>, _> = env::args().skip(1).map(|side| side.parse().map(NonZero::<usize>::get)).collect();
    let sides = match given.as_deref() {
        Ok([]) => [300, 300, 1],
        Ok(&[x, y, z]) => [x, y, z],
        _ => return Err("give the grid's three sides, as in `multifrontal 30 30 30`".into()),
    };
    let (runtime, root) = (Runtime::new()?, Front::of_grid(sides));

    let start = Instant::now();
    println!("one by one:  {:.9} in {:.1?}", factor::sequentially(&root)?[(0, 0)], start.elapsed());
    let start = Instant::now();
    println!("as one flow: {:.9} in {:.1?}", factor::in_one_flow(&runtime, &root)?[(0, 0)], start.elapsed());
    println!("expected:    {:.9}", expected(sides));
    Ok(())
}

#[test]
fn the_determinant_is_the_product_of_the_eigenvalues_under_any_budget() {
    for sides in [[1, 1, 1], [40, 23, 1], [7, 9, 8]] {
        let root = Front::of_grid(sides);
        let sequential = factor::sequentially(&root).unwrap()[(0, 0)];
        assert!((sequential / expected(sides) - 1.0).abs() < 1e-12, "{sides:?}");
        for builder in [Runtime::builder(), Runtime::builder().budget(0), Runtime::builder().budget(100_000)] {
            let runtime = builder.workers(4).build().unwrap();
            assert_eq!(factor::in_one_flow(&runtime, &root).unwrap()[(0, 0)], sequential);
        }
    }
}

//! Reading a symmetric matrix from a Matrix Market file.

use std::{fs::File, io::Read, path::Path};

use nalgebra_sparse::{CscMatrix, io::load_coo_from_matrix_market_str};
use tasklane::{BoxError, comm::Comm};

use crate::{lower::Lower, memory};

/// The file, and the copies made in decoding and tidying it.
const COPIES: f64 = 4.0;
/// The parser's memory for each line: 465 bytes, as measured on three million entries.
const PARSER_BYTES: f64 = 480.0;
/// Even a pipe is read no further than this.
const LARGEST_FILE: u64 = 1 << 30;
/// How far A(i,j) may be from A(j,i), relative to √|A(i,i) A(j,j)|. Rounding in the program that made them stays within it.
const ASYMMETRY: f64 = 1e-12;

pub fn read(comm: &Comm, path: &Path, tile: usize) -> Result<Lower, BoxError> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    check_length(file.metadata()?.len())?;
    check_length(file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64)?;
    parse(comm, &bytes, tile)
}

fn check_length(bytes: u64) -> Result<(), BoxError> {
    if bytes > LARGEST_FILE {
        Err(format!("the file is too big: the limit is {} GiB", LARGEST_FILE >> 30))?;
    }
    memory::check(bytes as f64 * COPIES, "the file")
}

pub fn parse(comm: &Comm, bytes: &[u8], tile: usize) -> Result<Lower, BoxError> {
    let text = tidy(comm, &encoding_rs::UTF_8.decode(bytes).0, tile)?;
    memory::check(text.lines().count() as f64 * PARSER_BYTES, "the file")?;
    let entries = load_coo_from_matrix_market_str::<f64>(&text)
        .map_err(|error| format!("not valid Matrix Market: {}", error.message().trim()))?;
    // This adds up entries that are given more than once, as the format's users expect of assembled matrices.
    let matrix = CscMatrix::from(&entries);
    let at = |row: usize, column: usize| matrix.index_entry(row, column).into_value();

    if let Some((row, column, value)) = matrix.triplet_iter().find(|(.., value)| !value.is_finite()) {
        Err(format!("entry ({}, {}) is {value}, which is not a finite number", row + 1, column + 1))?;
    }
    let mut lower = Lower::from_fn(comm, matrix.nrows(), tile, |_, _| 0.0)?;
    for (row, column, &value) in matrix.triplet_iter() {
        let (mirror, scale) = (at(column, row), at(row, row).abs().sqrt() * at(column, column).abs().sqrt());
        if (value - mirror).abs() > ASYMMETRY * scale {
            let (i, j) = (row + 1, column + 1);
            Err(format!("the matrix is not symmetric: entry ({i}, {j}) is {value:?}, but ({j}, {i}) is {mirror:?}"))?;
        } else if column <= row {
            lower.set(row, column, value);
        }
    }
    Ok(lower)
}

/// Gives the parser the strict form that it wants, line for line so that its messages still point at the right one. It
/// first refuses what the parser would be slow to refuse, misread or panic on.
fn tidy(comm: &Comm, text: &str, tile: usize) -> Result<String, BoxError> {
    let text = text.replace("\r\n", "\n");
    let mut lines = (1..).zip(text.split(['\n', '\r']).map(str::trim));
    let (first, banner) = lines.find(|(_, line)| !line.is_empty()).ok_or("the file is empty")?;
    let banner = banner.to_ascii_lowercase();
    let (format, symmetry) = match banner.split_whitespace().collect::<Vec<_>>()[..] {
        ["%%matrixmarket", "matrix", format, "real" | "integer", symmetry @ ("general" | "symmetric")] => {
            (format, symmetry)
        }
        ["%%matrixmarket", "matrix", _, "real" | "integer", other] => {
            Err(format!("the matrix is {other}, not symmetric; only symmetric and general files can be factored"))?
        }
        ["%%matrixmarket", "matrix", _, other, _] => Err(format!("the values are {other}, not real or integer"))?,
        _ => Err("the first line is not like \"%%MatrixMarket matrix coordinate real symmetric\"; \
                  if the file is compressed or an archive, unpack it first")?,
    };

    let mut tidy = "\n".repeat(first - 1) + &format!("%%matrixmarket matrix {format} real {symmetry}");
    let mut order = None;
    for (number, line) in lines {
        let line = line.split_once('%').map_or(line, |(data, _comment)| data);
        let at_line = |fault: BoxError| format!("line {number}: {fault}");
        tidy.push('\n');
        match order {
            None if line.is_empty() => tidy.push('%'),
            None => order = Some(check_shape(comm, line, tile).map_err(at_line)?),
            Some(order) if format == "coordinate" && !line.is_empty() => {
                check_place(line, order, symmetry == "symmetric").map_err(at_line)?;
            }
            Some(_) => {}
        }
        tidy.push_str(line);
    }
    order.map(|_| tidy).ok_or_else(|| "the file ends before the line that gives the size".into())
}

/// Returns the order.
fn check_shape(comm: &Comm, line: &str, tile: usize) -> Result<usize, BoxError> {
    let numbers: Result<Vec<u128>, _> = line.split_whitespace().map(str::parse).collect();
    let (rows, columns, entries) = match numbers.as_deref() {
        Ok(&[rows, columns]) => (rows, columns, 0),
        Ok(&[rows, columns, entries]) => (rows, columns, entries),
        _ => Err(format!("expected the numbers of rows, columns and entries, but found {line:.80?}"))?,
    };
    if rows != columns {
        Err(format!("the matrix is not square: it is {rows} × {columns}"))?;
    } else if rows == 0 {
        Err("the matrix is empty")?;
    } else if entries > LARGEST_FILE.into() {
        Err(format!("{entries} entries are too many for a file"))?;
    }
    Lower::check_size(comm, rows, tile)?;
    Ok(rows as usize)
}

fn check_place(line: &str, order: usize, lower_only: bool) -> Result<(), BoxError> {
    let mut indices = line.split_whitespace().map(|word| word.parse().ok().filter(|index| (1..=order).contains(index)));
    match (indices.next().flatten(), indices.next().flatten()) {
        (Some(row), Some(column)) if lower_only && column > row => Err(format!(
            "entry ({row}, {column}) is above the diagonal, but a symmetric file lists only the lower triangle"
        ))?,
        (Some(_), Some(_)) => Ok(()),
        _ => Err(format!("expected a row and a column from 1 to {order}, and a value, but found {line:.80?}"))?,
    }
}

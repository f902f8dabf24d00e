//! Ranks append to one file, each line in the turn of its ticket.
//!
//!     TASKLANE_RANKS=4 cargo run --example append -- FILE

use std::{fs, io::Write};

use tasklane_comm::{BoxError, Comm, Error, Rank, TokenLock};

const LINES: usize = 3;

fn main() -> Result<(), Error> {
    tasklane_comm::run(|comm| append(comm, &std::env::args().nth(1).ok_or("give the file to append to")?))
}

fn append(comm: &Comm, path: &str) -> Result<(), BoxError> {
    let lock = TokenLock::new(comm, Rank(0))?;
    for step in 0..LINES {
        // The place in the queue is taken first, and the line is made while it moves up.
        let ticket = lock.ticket()?;
        let line = format!("{}: step {step} of {}\n", ticket.number(), comm.rank());
        let token = ticket.wait()?;
        // Opening and closing under the lock is what makes this safe on NFS too.
        let file = fs::OpenOptions::new().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(line.as_bytes())).map_err(|error| format!("{path}: {error}"))?;
        token.release()?;
    }
    Ok(lock.close()?)
}

#[test]
fn the_lines_are_in_the_order_of_their_tickets() {
    let path = format!("{}/tasklane-append-{}", std::env::temp_dir().display(), std::process::id());
    let theirs = path.clone();
    tasklane_comm::Local::new(4).run(move |comm| append(comm, &theirs)).unwrap();
    let text = fs::read_to_string(&path).unwrap();
    fs::remove_file(path).unwrap();
    let numbers = text.lines().map(|line| line.split(':').next().unwrap().parse::<usize>().unwrap());
    assert!(numbers.eq(0..4 * LINES), "{text}");
}

//! The `tasklane` command.

mod replay;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

/// Tools for programs that use tasklane.
#[derive(Parser)]
#[command(name = "tasklane", version)]
enum Command {
    Replay(replay::Options),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let outcome = match Command::parse() {
        Command::Replay(options) => replay::run(&options, out),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

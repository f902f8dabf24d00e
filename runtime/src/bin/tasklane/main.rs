//! The `tasklane` command.

mod doctor;
mod replay;
mod report;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

/// Tools for programs that use tasklane.
#[derive(Parser)]
#[command(name = "tasklane", version)]
enum Command {
    Report(report::ReportOptions),
    Replay(replay::ReplayOptions),
    /// Says what this machine offers and lacks, and runs a small self-test.
    Doctor,
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let outcome = match Command::parse() {
        Command::Report(options) => report::run(&options, out),
        Command::Doctor => doctor::run(out),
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

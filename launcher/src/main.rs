//! The `shardfleet` binary: every role of a fleet, and the tools around it.
//!
//! The modules are layers, and each uses only those after it: `commands`, `hosting`, `supervisor`, `machine`,
//! `telemetry`, `flags`, `signals`.

mod commands;
mod flags;
mod hosting;
mod machine;
mod signals;
mod supervisor;
mod telemetry;

use std::{io, process::ExitCode};

use crate::{
    commands::{Cli, Command, Reported},
    telemetry::{
        log_queue,
        logging::{self, Role},
    },
};

fn main() -> ExitCode {
    let (Cli { command, log }, notes) = Cli::read(std::env::args_os().collect()).unwrap_or_else(|error| error.exit());
    let role = command.role();
    logging::start(&log, role.unwrap_or(Role::Launcher));
    notes.iter().for_each(|note| tracing::info!("{note}"));
    machine::descriptors::raise_limit();
    // A launcher always reads its shards' lines, and wants the last ones before a crash.
    let is_queued = role.is_some() && !matches!(&command, Command::Shard(shard) if shard.supervised);
    let logging = if is_queued { log_queue::start() } else { Ok(()) };
    let outcome = logging.and_then(|()| command.runtime()).map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(command.run(&log));
        // A blocking task, such as a wait for a download's lock, must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match (&outcome, role) {
        (Ok(()), _) => {}
        (Err(error), _) if error.is::<Reported>() => {}
        (Err(error), Some(_)) => tracing::error!("{error:#}"),
        // Whoever closed the pipe has read all that they wanted.
        (Err(error), None)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {}
        (Err(error), None) => eprintln!("error: {error:#}"),
    }
    log_queue::flush();
    let status = u8::from(outcome.is_err());
    if matches!(role, Some(Role::Shard(_))) {
        shardfleet_cuda::libraries::exit_at_once(status);
    }
    status.into()
}

//! The `shardfleet` binary: every role of a fleet, and the tools around it.

mod chat;
mod client;
mod doctor;
mod fleet;
mod foreign;
mod front;
mod guards;
mod hosting;
mod lifeline;
mod limits;
mod logging;
mod machine;
mod model;
mod models;
mod options;
mod plan;
mod profile;
mod quantize;
mod reference;
mod router;
mod selftest;
mod serve;
mod shard;
mod signals;
mod supervisor;
mod telemetry;
mod tokenizer;

use std::{io, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::logging::{LogArgs, Role};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILT_FROM"), ")");

#[derive(Parser)]
#[command(name = "shardfleet", version = VERSION, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models from this machine: a router, and shard processes that it supervises
    Serve(serve::ServeArgs),
    /// Print placement, memory and budgets without loading weights
    Plan(plan::PlanArgs),
    /// Check this machine, and say how to fix what is wrong
    Doctor(doctor::DoctorArgs),
    /// Check each GPU kernel against the CPU, then time it
    Selftest(selftest::Args),
    /// Time a prompt and some decoding steps on the CPU, by operation
    Profile(profile::ProfileArgs),
    /// Chat with a running server
    Chat(chat::ChatArgs),
    /// List, launch and stop the models of a running server
    Models(models::ModelsArgs),
    /// Put a server under load, and report throughput and latency
    Bench(shardfleet_loadtest::BenchArgs),
    /// Run a router alone, in front of shards that run elsewhere
    Router(router::RouterArgs),
    /// Run one shard alone
    Shard(shard::ShardArgs),
    /// Run the tokenizer service alone
    Tokenizer(tokenizer::TokenizerArgs),
    /// Print a script that completes these commands and flags in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// Print docs/flags.md
    #[command(hide = true)]
    Flags,
    /// Describe the first visible GPU to a launcher
    #[command(hide = true)]
    FirstGpu,
}

impl Command {
    /// The role under which a service logs. Tools have none, and print their errors plainly.
    fn role(&self) -> Option<Role> {
        match self {
            Self::Serve(_) => Some(Role::Launcher),
            Self::Router(_) => Some(Role::Router),
            Self::Shard(args) => Some(Role::Shard(args.rank)),
            Self::Tokenizer(_) => Some(Role::Tokenizer),
            Self::Plan(_)
            | Self::Profile(_)
            | Self::Doctor(_)
            | Self::Selftest(_)
            | Self::Chat(_)
            | Self::Models(_)
            | Self::Bench(_)
            | Self::Completions { .. }
            | Self::Flags
            | Self::FirstGpu => None,
        }
    }

    /// Async work is light beside the kernels, and each thread that wakes takes a core from them.
    fn runtime(&self) -> io::Result<tokio::runtime::Runtime> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = match self {
            Self::Shard(_) => return tokio::runtime::Builder::new_current_thread().enable_all().build(),
            Self::Serve(_) | Self::Bench(_) => (cores / 4).clamp(1, 8),
            _ => cores,
        };
        tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()
    }

    async fn run(self, log: &LogArgs) -> anyhow::Result<()> {
        match self {
            Self::Serve(args) => serve::run(args, log).await,
            Self::Plan(args) => plan::run(args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Selftest(args) => selftest::run(args),
            Self::Profile(args) => profile::run(args).await,
            Self::FirstGpu => machine::find::print_first_gpu(),
            Self::Chat(args) => chat::run(args).await,
            Self::Models(args) => models::run(args).await,
            Self::Bench(args) => shardfleet_loadtest::run(args).await,
            Self::Completions { shell } => reference::print_completions(shell, Cli::command()),
            Self::Flags => reference::print_flags(Cli::command()),
            Self::Router(args) => router::run(args).await,
            Self::Shard(args) => shard::run(args).await,
            Self::Tokenizer(args) => tokenizer::run(args).await,
        }
    }
}

fn main() -> ExitCode {
    let Cli { command, log } = Cli::parse_from(std::env::args_os().map(foreign::respell));
    let role = command.role();
    logging::start(&log, role.unwrap_or(Role::Launcher));
    let outcome = command.runtime().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(command.run(&log));
        // A blocking task, such as a wait for a download's lock, must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match (&outcome, role) {
        (Ok(()), _) => {}
        (Err(error), Some(_)) => tracing::error!("{error:#}"),
        // Whoever closed the pipe has read all that they wanted.
        (Err(error), None)
            if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {}
        (Err(error), None) => eprintln!("error: {error:#}"),
    }
    let status = u8::from(outcome.is_err());
    if matches!(role, Some(Role::Shard(_))) {
        shardfleet_cuda::libraries::exit_at_once(status);
    }
    status.into()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_line_is_consistent() {
        super::Cli::command().debug_assert();
    }
}

//! The command line of `shardfleet bench`.

use clap::{ValueEnum, builder::RangedU64ValueParser};

use crate::workload::{Load, Standard, Workload};

const MAX_REQUESTS: u64 = 1_000_000;
const MAX_TOKENS: u64 = 1 << 24;

/// Options of the load generator.
#[derive(Clone, Debug, clap::Args)]
pub struct BenchArgs {
    /// The server's base URL
    #[arg(long, default_value = "http://127.0.0.1:3000")]
    pub url: String,
    /// Use shardfleet's gRPC API instead of /v1/completions
    #[arg(long)]
    pub grpc: bool,
    /// The served model name [default: the server's first]
    #[arg(long)]
    pub model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, env = "API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Standard workloads to run, comma-separated [default: all, unless a custom load is given]
    #[arg(long, value_delimiter = ',', conflicts_with = "custom")]
    workload: Vec<Standard>,
    /// Seconds that one request may take
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub timeout: u64,
    /// Repeats the prompts and arrivals of another run, which the server may then have cached [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    custom: CustomArgs,
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(id = "custom", multiple = true)]
#[command(next_help_heading = "Custom load")]
struct CustomArgs {
    /// Requests in all [default: 32, or two for each client if that is more]
    #[arg(long, value_parser = count(MAX_REQUESTS))]
    requests: Option<usize>,
    /// The most requests open at once [default: 1, or no limit with --rate]
    #[arg(long, value_parser = count(MAX_REQUESTS))]
    concurrency: Option<usize>,
    /// Mean requests a second, arriving as a Poisson process
    #[arg(long, value_parser = rate)]
    rate: Option<f64>,
    /// Tokens in each prompt [default: 128]
    #[arg(long, value_parser = count(MAX_TOKENS))]
    input_tokens: Option<usize>,
    /// Tokens in each reply [default: 64]
    #[arg(long, value_parser = count(MAX_TOKENS))]
    output_tokens: Option<usize>,
}

fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.001..=1e6).contains(rate)).ok_or("give a number from 0.001 to 1000000")
}

impl BenchArgs {
    pub(crate) fn workloads(&self) -> Vec<Workload> {
        if self.custom != CustomArgs::default() {
            return vec![Workload::Custom(self.custom.load())];
        }
        let chosen = if self.workload.is_empty() { Standard::value_variants() } else { &self.workload };
        chosen.iter().copied().map(Workload::Standard).collect()
    }
}

impl CustomArgs {
    fn load(&self) -> Load {
        let requests = self.requests.unwrap_or(32.max(2 * self.concurrency.unwrap_or(1)));
        Load {
            requests,
            concurrency: self.concurrency.unwrap_or(if self.rate.is_some() { requests } else { 1 }),
            rate: self.rate,
            input_tokens: self.input_tokens.unwrap_or(128),
            output_tokens: self.output_tokens.unwrap_or(64),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: BenchArgs,
    }

    fn parse(line: &str) -> Result<Vec<Workload>, clap::Error> {
        Command::try_parse_from(std::iter::once("bench").chain(line.split_whitespace())).map(|c| c.args.workloads())
    }

    #[test]
    fn standard_workloads_are_the_default() {
        assert_eq!(parse("").unwrap().len(), 5);
        assert_eq!(
            parse("--workload stall,single").unwrap(),
            [Standard::Stall, Standard::Single].map(Workload::Standard)
        );
    }

    #[test]
    fn a_rate_lifts_the_limit_on_concurrency() {
        let load = Load { requests: 50, concurrency: 50, rate: Some(2.5), input_tokens: 128, output_tokens: 7 };
        assert_eq!(parse("--rate 2.5 --requests 50 --output-tokens 7").unwrap(), [Workload::Custom(load)]);
    }

    #[test]
    fn loads_that_make_no_sense_are_refused() {
        for line in ["--workload single --rate 1", "--concurrency 0", "--rate 0", "--rate NaN", "--workload other"] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}

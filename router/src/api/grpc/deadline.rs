//! A call's deadline. A client should cancel by itself when it passes, but one that has lost its network cannot.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tonic::{Request, Status};

#[derive(Clone, Copy)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub fn of<T>(request: &Request<T>) -> Self {
        let header = request.metadata().get("grpc-timeout").and_then(|value| value.to_str().ok());
        Self(header.and_then(parse).and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub async fn bound<T>(self, work: impl Future<Output = T>) -> Result<T, Status> {
        let Some(deadline) = self.0 else { return Ok(work.await) };
        tokio::select! {
            biased;
            () = sleep_until(deadline) => Err(Status::deadline_exceeded("the call's deadline has passed")),
            outcome = work => Ok(outcome),
        }
    }
}

fn parse(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

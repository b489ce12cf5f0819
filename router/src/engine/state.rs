//! The states of a replica.

/// What a replica is doing. All but `Ready` fail `/health`; the text is what a refused client reads.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum State {
    #[error("the model is starting")]
    Starting,
    #[error("the model is ready")]
    Ready,
    /// Requests wait, new ones too.
    #[error("the model's shards are restarting: {0}")]
    Restarting(String),
    #[error("the model's shards did not come back within --restart-timeout: {0}")]
    Down(String),
    #[error("this router is fenced: another with a higher or equal --epoch has taken the shards: {0}")]
    Fenced(String),
    /// Only an operator can cure it.
    #[error("the model's shards cannot be used: {0}")]
    Refused(String),
    /// For good.
    #[error("{0}")]
    Failed(String),
    /// One of the last four, in the words of the router that drives it.
    #[error("{0}")]
    Reported(String),
}

impl State {
    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Restarting(_) => "restarting",
            Self::Down(_) | Self::Reported(_) => "down",
            Self::Fenced(_) => "fenced",
            Self::Refused(_) => "refused",
            Self::Failed(_) => "failed",
        }
    }

    /// How far it is from serving; 0 is ready.
    pub fn distance(&self) -> u8 {
        match self {
            Self::Ready => 0,
            Self::Restarting(_) => 1,
            Self::Starting => 2,
            Self::Down(_) | Self::Fenced(_) | Self::Reported(_) => 3,
            Self::Refused(_) | Self::Failed(_) => 4,
        }
    }

    /// The state that another router has reported by its name and text.
    pub fn reported(name: &str, text: Option<String>) -> Self {
        let text = text.unwrap_or_default();
        match name {
            "ready" => Self::Ready,
            "starting" => Self::Starting,
            "restarting" => Self::Restarting(text.split_once(": ").map_or("", |(_, cause)| cause).to_owned()),
            _ => Self::Reported(text),
        }
    }
}

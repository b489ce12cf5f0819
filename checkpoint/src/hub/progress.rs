//! Shows a download's progress: a bar on a terminal, and otherwise an occasional log line.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Size;

const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Smaller files arrive before anyone could read about them.
const WORTH_SHOWING: u64 = 1 << 20;
const BAR: &str = "{msg} [{wide_bar}] {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

pub(super) struct Progress {
    activity: &'static str,
    file: String,
    size: Option<u64>,
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn start(activity: &'static str, file: &str, size: Option<u64>, done: u64) -> Self {
        let bar = match size {
            Some(size) if size >= WORTH_SHOWING => ProgressBar::new(size)
                .with_style(ProgressStyle::with_template(BAR).expect("the template is valid").progress_chars("=> "))
                .with_message(file.to_owned())
                .with_position(done)
                .with_finish(ProgressFinish::AndClear),
            _ => ProgressBar::hidden(),
        };
        // The bytes already on disk must be counted before the speed's clock starts.
        bar.tick();
        bar.reset_eta();
        let mut progress = Self { activity, file: file.to_owned(), size, bar, last_line: Instant::now() };
        if size.is_none_or(|size| size >= WORTH_SHOWING) {
            progress.log(done);
        }
        progress
    }

    pub fn set(&mut self, done: u64) {
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LOG_INTERVAL {
            self.log(done);
        }
    }

    fn log(&mut self, done: u64) {
        let size = self.size.map(|size| tracing::field::display(Size(size)));
        tracing::info!(file = self.file, done = %Size(done), size, "{}", self.activity);
        self.last_line = Instant::now();
    }
}

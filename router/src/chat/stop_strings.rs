//! Finds stop strings in text that arrives in pieces. The result never depends on where the text was split.

pub(crate) struct StopMatcher {
    stops: Vec<String>,
    /// Whether the stop string stays in the output. Then nothing needs holding back.
    keep_stop: bool,
    /// The longest end of the text so far that could still grow into a stop string.
    tail: String,
    /// The stop string that ended the output.
    pub found: Option<String>,
}

impl StopMatcher {
    /// No stop string may be empty.
    pub fn new(stops: Vec<String>, keep_stop: bool) -> Self {
        Self { stops, keep_stop, tail: String::new(), found: None }
    }

    /// Appends to `out` the text that is now safe to send, and returns whether a stop string has ended the output.
    pub fn push(&mut self, piece: &str, out: &mut String) -> bool {
        if self.stops.is_empty() {
            out.push_str(piece);
            return false;
        }
        let held = self.tail.len();
        self.tail.push_str(piece);
        let text = self.tail.as_str();
        // The match that ends first is the one that would be found if the text came a character at a time.
        let found = self.stops.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start))).min();
        if let Some((end, start)) = found {
            out.push_str(if self.keep_stop { &text[held..end] } else { &text[..start] });
            self.found = Some(text[start..end].to_owned());
            self.tail.clear();
            return true;
        }
        let mut starts = text.char_indices().map(|(at, _)| at);
        let safe = starts.find(|&at| self.stops.iter().any(|stop| stop.starts_with(&text[at..]))).unwrap_or(text.len());
        out.push_str(if self.keep_stop { piece } else { &text[..safe] });
        self.tail.drain(..safe);
        false
    }

    /// Appends what was held back, once the output has ended for another reason.
    pub fn flush(&mut self, out: &mut String) {
        if !self.keep_stop {
            out.push_str(&self.tail);
        }
        self.tail.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::select,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn text(length: std::ops::Range<usize>) -> impl Strategy<Value = String> {
        vec(select(&['a', 'b', ' ', '猫'][..]), length).prop_map(String::from_iter)
    }

    /// The shortest prefix that ends in a stop string, less the longest such string unless it is kept.
    fn expected<'a>(text: &'a str, stops: &[String], keep_stop: bool) -> (&'a str, bool) {
        for end in (0..=text.len()).filter(|&end| text.is_char_boundary(end)) {
            if let Some(length) = stops.iter().filter(|&stop| text[..end].ends_with(stop)).map(String::len).max() {
                return (&text[..if keep_stop { end } else { end - length }], true);
            }
        }
        (text, false)
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_split_gives_the_same_text(pieces in vec(text(0..4), 0..12), stops in vec(text(1..5), 0..4), keep: bool) {
            let (mut matcher, mut out) = (StopMatcher::new(stops.clone(), keep), String::new());
            let stopped = pieces.iter().any(|piece| matcher.push(piece, &mut out));
            matcher.flush(&mut out);
            let whole = pieces.concat();
            prop_assert_eq!((out.as_str(), stopped), expected(&whole, &stops, keep));
        }
    }

    #[test]
    fn only_a_possible_stop_is_held_back() {
        let (mut matcher, mut out) = (StopMatcher::new(vec![" 5, X".into()], false), String::new());
        assert!(!matcher.push(" 4, 5", &mut out));
        assert_eq!(out, " 4,");
        assert!(!matcher.push(", 6", &mut out));
        assert_eq!(out, " 4, 5, 6");
    }
}

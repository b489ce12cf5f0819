use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};

use super::{ToolCallFormat::*, *};
use crate::stop_strings::StopMatcher;

/// Reasoning, content, each call's name and arguments, and whether the reply ends in complete calls.
type Outcome = (String, String, Vec<(String, String)>, bool);

/// Reads `pieces` as a stream does: through the stop strings, with a message for each piece, joined as a client would.
fn read(format: ToolCallFormat, pieces: &[&str], stops: &[&str], in_thought: bool) -> Outcome {
    let mut parser = Parser::new(format, vec!["f".into(), "find".into()], true, in_thought);
    let mut stops = StopMatcher::new(stops.iter().map(|&stop| stop.into()).collect(), false);
    let mut deltas = Vec::new();
    for piece in pieces {
        let (mut released, mut delta) = (String::new(), MessageDelta::default());
        let stopped = stops.push(piece, &mut released);
        parser.push(&released, &mut delta);
        deltas.push(delta);
        if stopped {
            break;
        }
    }
    let (mut released, mut last) = (String::new(), MessageDelta::default());
    stops.flush(&mut released);
    parser.push(&released, &mut last);
    let mut outcome: Outcome = (String::new(), String::new(), Vec::new(), parser.finish(&mut last));
    for delta in deltas.into_iter().chain([last]) {
        outcome.0 += &delta.reasoning;
        outcome.1 += &delta.text;
        for call in delta.calls {
            assert_eq!([call.id.is_some(), call.name.is_some()], [call.index == outcome.2.len(); 2]);
            outcome.2.extend(call.name.map(|name| (name, String::new())));
            outcome.2[call.index].1 += &call.arguments;
        }
    }
    outcome
}

#[track_caller]
fn check(format: ToolCallFormat, reply: &str, reasoning: &str, content: &str, calls: &[(&str, &str)]) {
    let expected = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    assert_eq!(read(format, &[reply], &[], false), (reasoning.into(), content.into(), expected, !calls.is_empty()));
}

#[test]
fn each_format_is_read() {
    let two = [("f", r#"{"a": "}\"{", "b": [{}]}"#), ("find", "{}")];
    let arguments = two[0].1;
    let object = |key| format!(r#"{{"name": "f", "{key}": {arguments}}}"#);
    let (first, second) = (object("arguments"), r#"{"arguments": {}, "name": "find"}"#);
    let hermes = format!("Sure.\n\n<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>");
    check(Hermes, &format!("<think>\nHm.\n</think>\n\n{hermes}"), "Hm.", "Sure.", &two);
    check(Llama3, &format!(r#"{}; {{"name": "find"}}"#, object("parameters")), "", "", &two);
    check(Llama3, &format!("<|python_tag|>{}", object("parameters")), "", "", &two[..1]);
    check(MistralList, &format!("[TOOL_CALLS] [{first}, {second}]"), "", "", &two);
    check(MistralNamed, &format!("[TOOL_CALLS]f[ARGS]{arguments}[TOOL_CALLS]find[CALL_ID]1[ARGS]{{}}"), "", "", &two);
    check(Glm4, &format!("f\n{arguments}<|assistant|>find\n{{}}"), "", "", &two);
}

#[test]
fn what_only_looks_like_a_call_or_a_thought_is_content() {
    for (format, reply) in [
        (Hermes, "Use a <tool_call> tag, or <think>. \n"),
        (Hermes, "\n<thin"),
        (Hermes, "a <tool_call>{\"no\": 1} b"),
        (Hermes, "<tool_call>{\"name\": \"f"),
        (Llama3, r#"{"name": "Ada", "parameters": {}}"#),
        (Llama3, r#" {"answer": {"name": "f"}}"#),
        (MistralList, "[1] [TOOL"),
        (Glm4, "\nfind it {here}"),
    ] {
        check(format, reply, "", reply, &[]);
    }
}

#[test]
fn a_thought_may_be_opened_by_the_prompt_or_cut_short() {
    assert_eq!(read(Hermes, &["\nHm.</think>Yes"], &[], true), ("Hm.".into(), "Yes".into(), vec![], false));
    check(Hermes, "<think>Hm. </thi", "Hm. </thi", "", &[]);
}

#[test]
fn arguments_are_sent_before_they_end_and_extra_calls_can_be_dropped() {
    let (mut parser, mut delta) = (Parser::new(Hermes, vec!["f".into()], false, false), MessageDelta::default());
    parser.push(r#"<tool_call>{"name": "f", "arguments": {"a"#, &mut delta);
    assert_eq!(delta.calls[0].arguments, r#"{"a"#);
    parser.push(r#"": 1}}</tool_call><tool_call>{"name": "f", "arguments": {}}</tool_call>"#, &mut delta);
    assert_eq!((delta.calls.len(), delta.calls[0].arguments.as_str()), (1, r#"{"a": 1}"#));
}

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<|assistant|>",
    r#"{"name": "f", "arguments": {"#, r#"{"name": "f", "arguments": {"a": "猫"}}"#, "f\n{", "find", "}", "}}", "{", "[",
    "]", "\"", "\\", "<", "\n", " ", ", ", "猫", "text",
];

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_split_joins_to_the_unstreamed_reply(
        format in select(&[Hermes, Llama3, MistralList, MistralNamed, Glm4][..]),
        fragments in vec(select(FRAGMENTS), 0..14),
        cuts in vec(any::<Index>(), 0..24),
        stops in vec(select(&["猫\"", "xt ", "call>\n", "k><"][..]), 0..3),
        in_thought in prop::bool::weighted(0.2),
    ) {
        let reply = fragments.concat();
        let cuts = cuts.iter().map(|cut| reply.floor_char_boundary(cut.index(reply.len() + 1)));
        let mut cuts: Vec<_> = cuts.chain([0, reply.len()]).collect();
        cuts.sort_unstable();
        let pieces: Vec<_> = cuts.windows(2).map(|pair| &reply[pair[0]..pair[1]]).collect();
        let whole = read(format, &[&reply], &stops, in_thought);
        prop_assert_eq!(&read(format, &pieces, &stops, in_thought), &whole);
        if stops.is_empty() && !in_thought && whole.2.is_empty() && !reply.contains(THINK) {
            prop_assert_eq!(whole.1, reply, "text was lost");
        }
    }
}

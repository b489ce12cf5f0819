//! Chat templates. The expected texts are what Jinja2 gives with transformers' settings.

use serde_json::json;
use shardfleet_tokenizer::Chat;

use crate::fixtures::{assert_error, chat, render, with_template};

const TOOL: &str = r#"{"z": "a<b & é🦀\n\"'", "a": [1, 2.0, 1e-7, 1e16, null, true, {}, []]}"#;

fn conversation() -> Chat {
    Chat { tools: Some(vec![TOOL.parse().unwrap()]), ..chat(&[("system", " be brief "), ("user", "one two")]) }
}

#[test]
fn templates_render_as_in_transformers() {
    let cases: &[(&str, &str)] = &[
        ("{% for m in messages %}\n  {% if m.role %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}\n", "system\nuser\n"),
        ("{{ messages[0].content.strip().title() }}", "Be Brief"),
        ("{{ messages[1].content.split()[-1] }} {{ messages[1]['content'].startswith('one') }}", "two True"),
        ("{% for m in messages[::-1] %}{{ m.get('role') }}{% break %}{% endfor %}", "user"),
        ("{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ additional_special_tokens }}", "<s></s>['<unk>']"),
        ("a {%- generation -%} b {% endgeneration %}\n{{ '{% generation %}' }}", "ab {% generation %}"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}", "1"),
        ("{{ add_generation_prompt }} {{ documents }} {{ '<&>' }}", "True None <&>"),
        ("{{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }}", "False True True"),
        ("{{ messages[1] }}", "{'role': 'user', 'content': 'one two'}"),
        ("{{ strftime_now('%Y') | int > 2000 }} {{ strftime_now('%%%d %b') | length }}", "True 7"),
        ("{{ tools | tojson }}", r#"[{"z": "a<b & é🦀\n\"'", "a": [1, 2.0, 1e-07, 1e+16, null, true, {}, []]}]"#),
        ("{{ tools[0].z | tojson(ensure_ascii=True) }}", r#""a<b & \u00e9\ud83e\udd80\n\"'""#),
        ("{{ {'b': [1], 'a': {}} | tojson(indent=2) }}", "{\n  \"b\": [\n    1\n  ],\n  \"a\": {}\n}"),
        ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':'), indent=none) }}", r#"{"a":2,"b":1}"#),
        ("{{ {1: 'é'} | tojson(true, 0) }}", "{\n\"1\": \"\\u00e9\"\n}"),
    ];
    for &(template, expected) in cases {
        let rendered = with_template(template).and_then(|tokenizer| render(&tokenizer, conversation()));
        assert_eq!(rendered.map_err(|e| e.to_string()).as_deref(), Ok(expected), "{template}");
    }
}

#[test]
fn named_templates_are_chosen_by_name() {
    let named = |name: &str| json!({"name": name, "template": name});
    let tokenizer = with_template(vec![named("tool_use"), named("rag"), named("default")]).unwrap();
    assert_eq!(render(&tokenizer, conversation()).unwrap(), "tool_use");
    assert_eq!(render(&tokenizer, Chat { tools: None, ..conversation() }).unwrap(), "default");
    assert_eq!(render(&with_template(vec![named("default")]).unwrap(), conversation()).unwrap(), "default");
    assert_error(with_template(vec![named("rag")]), &["rag", "default"]);
}

#[test]
fn a_broken_template_fails_at_load() {
    for template in [
        "{% for m in messages %}",
        "{% generation %}",
        "{{ messages | no_such_filter }}",
        "{{ 'a'.no_such_method() }}",
        "{% include 'config.json' %}",
    ] {
        assert_error(with_template(template), &["tokenizer_config.json", "chat template is broken"]);
    }
}

#[test]
fn a_template_may_refuse_a_conversation() {
    let tokenizer = with_template("{% if not tools %}{{ raise_exception('send tools') }}{% endif %}").unwrap();
    assert_error(render(&tokenizer, chat(&[("user", "a")])), &["send tools"]);
    assert_error(render(&tokenizer, chat(&[])), &["no messages"]);
}

#[test]
fn a_runaway_template_is_stopped() {
    let doubling = "{% set n = namespace(s='x') %}{% for m in messages %}{% set n.s = n.s + n.s %}{% endfor %}";
    assert_error(render(&with_template(doubling).unwrap(), chat(&[("user", "a"); 64])), &["too long"]);
}

#[test]
fn variables_reach_the_template_but_cannot_replace_the_conversation() {
    let tokenizer = with_template("{{ enable_thinking }}{{ bos_token }}").unwrap();
    let with =
        |variables: serde_json::Value| Chat { variables: variables.as_object().unwrap().clone(), ..conversation() };
    assert_eq!(render(&tokenizer, with(json!({"enable_thinking": false, "bos_token": "!"}))).unwrap(), "False!");
    assert_error(render(&tokenizer, with(json!({"messages": []}))), &["messages is a field"]);
}

#[test]
fn a_final_message_is_left_open() {
    let both = Chat { continue_final_message: true, ..chat(&[("user", "s"), ("assistant", "s ")]) };
    let open = Chat { add_generation_prompt: false, ..both.clone() };
    for (content, expected) in [("m.content", "s</s>s "), ("m.content | trim", "s</s>s")] {
        let tokenizer =
            with_template(format!("{{% for m in messages %}}{{{{ {content} }}}}</s>{{% endfor %}}")).unwrap();
        assert_eq!(render(&tokenizer, open.clone()).unwrap(), expected);
        assert_error(render(&tokenizer, both.clone()), &["add_generation_prompt"]);
    }
    assert_error(render(&with_template("nothing").unwrap(), open), &["cannot be continued"]);
}

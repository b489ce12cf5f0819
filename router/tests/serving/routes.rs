//! The HTTP APIs: reply shapes, text handling and refusals.

use serde_json::{Value, json};

use crate::{PAYLOAD_LIMIT, Server, events, join};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn with(mut body: Value, extra: &Value) -> Value {
    body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    body
}

fn chat(content: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": content.into()}]})
}

#[tokio::test]
async fn chat_streams_as_openai_does() {
    let server = Server::ready(1).await;
    let whole = server.ok(CHAT, chat("say:猫🦀한")).await;
    assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": "猫🦀한"}));
    assert_eq!((&whole["model"], &whole["choices"][0]["finish_reason"]), (&json!("fake"), &json!("stop")));

    let options = json!({"stream": true, "stream_options": {"include_usage": true}});
    let response = server.post(CHAT, with(chat("say:猫🦀한"), &options)).await;
    let headers = ["content-type", "cache-control", "x-accel-buffering"].map(|name| response.headers()[name].clone());
    assert_eq!(headers, ["text/event-stream", "no-cache", "no"]);
    let (mut chunks, done) = events(response).await;
    let usage = chunks.pop().unwrap();
    assert!(done && chunks.iter().all(|chunk| chunk.get("usage").is_none()));
    assert_eq!(join(&chunks, "/choices/0/delta/content"), "猫🦀한");
    assert_eq!(join(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(join(&chunks, "/choices/0/finish_reason"), "stop");
    assert_eq!(usage["choices"], json!([]));
    let counts = json!({
        "prompt_tokens": 20, "completion_tokens": 11, "total_tokens": 31, "prompt_tokens_details": {"cached_tokens": 16},
        "completion_tokens_details": {"reasoning_tokens": 0},
    });
    assert_eq!(usage["usage"], counts);
}

#[tokio::test]
async fn streamed_pieces_join_to_the_whole_reply() {
    let server = Server::ready(1).await;
    for (extra, text, reason) in [
        (json!({"stop": " 3, 4"}), "1, 2,", "stop"),
        (json!({"stop": [" 3, 4"], "include_stop_str_in_output": true}), "1, 2, 3, 4", "stop"),
        (json!({"stop": " 3, X", "max_tokens": 7}), "1, 2, 3", "length"),
        (json!({"stop": "猫X"}), "1, 2, 3, 4 猫", "stop"),
        (json!({"max_tokens": 12}), "1, 2, 3, 4 \u{fffd}", "length"),
        (json!({"stop_token_ids": [b'2']}), "1, 2", "stop"),
        (json!({"ignore_eos": true, "skip_special_tokens": false}), "1, 2, 3, 4 猫<end><end>", "length"),
        (json!({"echo": true, "max_tokens": 2}), "say:1, 2, 3, 4 猫1,", "length"),
        (json!({"max_tokens": 0}), "", "length"),
    ] {
        let body = with(json!({"prompt": "say:1, 2, 3, 4 猫"}), &extra);
        let whole = [server.ok(COMPLETIONS, body.clone()).await];
        let (chunks, _) = events(server.post(COMPLETIONS, with(body, &json!({"stream": true}))).await).await;
        for reply in [&whole[..], &chunks] {
            let found = (join(reply, "/choices/0/text"), join(reply, "/choices/0/finish_reason"));
            assert_eq!(found, (text.into(), reason.into()), "{extra}");
        }
    }
}

#[tokio::test]
async fn echo_scores_every_prompt_token_but_the_first() {
    let server = Server::ready(1).await;
    let ids: Vec<u32> = (0..70).map(|at| 97 + at % 26).collect();
    for (prompt, max_tokens) in [(json!(ids), 0), (json!([ids]), 1)] {
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": max_tokens});
        let logprobs = server.ok(COMPLETIONS, body).await["choices"][0]["logprobs"].take();
        let scores: Vec<_> = (0..70 + max_tokens).map(|at| (at > 0).then_some(-f64::from(at))).collect();
        assert_eq!(logprobs["token_logprobs"], json!(scores));
        assert_eq!(logprobs["text_offset"], json!((0..70 + max_tokens).collect::<Vec<_>>()));
        assert_eq!(logprobs["top_logprobs"][0], Value::Null);
        assert_eq!(logprobs["top_logprobs"][1], json!({"A": -0.5, "b": -1.0}));
    }
}

#[tokio::test]
async fn chat_gives_logprobs_and_token_ids_and_reads_content_parts() {
    let server = Server::ready(1).await;
    let parts = json!([{"type": "text", "text": "say:é"}, {"type": "text", "text": "b"}]);
    let extra = json!({"logprobs": true, "top_logprobs": 1, "return_token_ids": true, "max_completion_tokens": 2});
    let reply = server.ok(CHAT, with(chat(parts), &extra)).await;
    assert_eq!(reply["prompt_token_ids"], json!("user=say:é\nb\n".as_bytes()));
    assert_eq!(reply["choices"][0]["token_ids"], json!("é".as_bytes()));
    let second = &reply["choices"][0]["logprobs"]["content"][1];
    assert_eq!((&second["bytes"], &second["logprob"]), (&json!([0xa9]), &json!(-15.0)));
    assert_eq!(second["top_logprobs"], json!([{"token": "A", "logprob": -0.5, "bytes": [65]}]));
}

#[tokio::test]
async fn nulls_and_neutral_values_are_accepted_and_limits_have_defaults() {
    let server = Server::ready(1).await;
    let neutral = json!({
        "temperature": null, "stop": null, "max_tokens": null, "tools": null, "seed": null, "stream": null, "n": 1,
        "top_p": 1, "top_k": -1, "logit_bias": {}, "response_format": {"type": "text"}, "model": "tgi", "unheard_of": 3,
    });
    let first = server.ok(CHAT, with(chat("hi"), &neutral)).await;
    assert_eq!(
        (&first["usage"]["total_tokens"], &first["choices"][0]["finish_reason"]),
        (&json!(200), &json!("length"))
    );
    assert_ne!(server.ok(CHAT, chat("hi")).await["choices"], first["choices"], "an absent seed is random");

    for (prompt_tokens, expected) in [(1, 16), (195, 5)] {
        let reply = server.ok(COMPLETIONS, json!({"prompt": "x".repeat(prompt_tokens)})).await;
        assert_eq!(reply["usage"]["completion_tokens"], expected);
    }
    for greedy in [json!({"top_p": 0}), json!({"temperature": 0}), json!({"temperature": 1e-42})] {
        server.ok(COMPLETIONS, with(json!({"prompt": "x", "seed": -1}), &greedy)).await;
        assert_eq!((server.shards.last_rules().temperature, server.shards.last_rules().seed), (0.0, u64::MAX));
    }
}

#[tokio::test]
async fn a_bad_request_is_named_before_any_stream_starts() {
    let server = Server::ready(1).await;
    let image = json!([{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]);
    for (path, extra, field, words) in [
        (COMPLETIONS, json!({"prompt": "x".repeat(300)}), "prompt", "300 tokens, but at most 199"),
        (COMPLETIONS, json!({"max_tokens": 199}), "max_tokens", "201 in all, but at most 200"),
        (COMPLETIONS, json!({"max_tokens": -1}), "max_tokens", "is -1"),
        (COMPLETIONS, json!({"prompt": ""}), "prompt", "empty"),
        (COMPLETIONS, json!({"prompt": []}), "prompt", "no tokens"),
        (COMPLETIONS, json!({"prompt": null}), "prompt", "required"),
        (COMPLETIONS, json!({"prompt": [1, 257]}), "prompt", "below 257"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 257]}), "prompt", "257 prompts, but at most 256"),
        (COMPLETIONS, json!({"logprobs": 6}), "logprobs", "from 0 to 5"),
        (COMPLETIONS, json!({"logit_bias": {"999": 1}}), "logit_bias", "999"),
        (COMPLETIONS, json!({"temperature": 1e300}), "temperature", "from 0"),
        (COMPLETIONS, json!({"temperature": "hot"}), "temperature", "not valid"),
        (COMPLETIONS, json!({"stop": 4}), "stop", "a string or a list"),
        (COMPLETIONS, json!({"best_of": 2}), "best_of", "in a stream"),
        (CHAT, json!({"n": 129}), "n", "from 1 to 128"),
        (CHAT, json!({"tools": [{}]}), "tools[0].function", "an object"),
        (CHAT, json!({"tools": vec![json!({}); 513]}), "tools", "at most 512"),
        (CHAT, json!({"tool_choice": "required"}), "tool_choice", "needs `tools`"),
        (CHAT, json!({"response_format": {"type": "json_schema"}}), "response_format", "with a `schema`"),
        (CHAT, json!({"guided_regex": "("}), "guided_regex", "`guided_regex` is unbalanced"),
        (CHAT, json!({"guided_regex": "a", "guided_choice": ["a"]}), "guided_choice", "with `guided_regex`"),
        (CHAT, json!({"guided_json": "[".repeat(128)}), "guided_json", "127 levels"),
        (
            COMPLETIONS,
            json!({"prompt": ["a", "b"], "n": 128, "guided_regex": "a".repeat(70_000)}),
            "guided_regex",
            "all choices",
        ),
        (CHAT, json!({"bad_words": ["a"]}), "bad_words", "not supported"),
        (CHAT, json!({"max_completion_tokens": 500}), "max_completion_tokens", "500"),
        (CHAT, json!({"messages": [{"role": "wizard", "content": "a"}]}), "messages[0].role", "\"wizard\""),
        (CHAT, chat(image), "messages[0].content[1]", "takes only text"),
    ] {
        let response =
            server.post(path, with(with(chat("hi"), &json!({"prompt": "hi", "stream": true})), &extra)).await;
        assert_eq!(response.status(), 400, "{extra}");
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert_eq!(error["param"], field);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    assert_eq!(server.request(CHAT).body("{\"messages\":").send().await.unwrap().status(), 400);
    assert_eq!(server.post(CHAT, with(chat("hi"), &json!({"model": "gpt"}))).await.status(), 404);
    for path in [CHAT, "/generate"] {
        assert_eq!(server.request(path).body(vec![b' '; 50 * PAYLOAD_LIMIT]).send().await.unwrap().status(), 413);
    }
    assert_eq!(server.replica().await["steps"], 0);
}

#[tokio::test]
async fn tgi_routes_keep_tgi_shapes() {
    let server = Server::ready(1).await;
    assert_eq!(server.ok("/generate", json!({"inputs": "say:ab"})).await, json!({"generated_text": "ab"}));

    let parameters = json!({"stop": ["bc"], "decoder_input_details": true, "typical_p": 1.0, "return_full_text": true});
    let reply = server.ok("/generate", json!({"inputs": "say:abcd", "parameters": parameters})).await;
    let details = &reply["details"];
    assert_eq!(reply["generated_text"], "say:abcdabc");
    assert_eq!((&details["finish_reason"], &details["seed"]), (&json!("stop_sequence"), &Value::Null));
    assert_eq!(details["prefill"][0], json!({"id": b's', "text": "s", "logprob": null}));
    assert_eq!(details["prefill"][7]["logprob"], -7.0);

    let body = json!({"inputs": "say:é", "parameters": {"details": true, "do_sample": true, "seed": 5}});
    let (events, done) = events(server.post("/generate_stream", body).await).await;
    let token = |id, text, logprob| json!({"id": id, "text": text, "logprob": logprob, "special": id == 256});
    let summary = json!({"finish_reason": "eos_token", "generated_tokens": 3, "seed": 5, "input_length": 6});
    let expected = [
        json!({"index": 1, "token": token(0xc3, "", -6.0), "generated_text": null, "details": null}),
        json!({"index": 2, "token": token(0xa9, "é", -7.0), "generated_text": null, "details": null}),
        json!({"index": 3, "token": token(256, "<end>", -8.0), "generated_text": "é", "details": summary}),
    ];
    assert_eq!((events, done), (expected.into(), false));

    for parameters in [json!({"max_new_tokens": 200}), json!({"max_new_tokens": 0}), json!({"grammar": {}})] {
        let response = server.post("/generate_stream", json!({"inputs": "a", "parameters": parameters})).await;
        assert_eq!(response.status(), 422);
        let error: Value = response.json().await.unwrap();
        assert_eq!(error["error_type"], "validation");
        assert!(error["error"].as_str().unwrap().contains(parameters.as_object().unwrap().keys().next().unwrap()));
    }
}

#[tokio::test]
async fn the_model_and_its_budgets_are_listed() {
    let server = Server::ready(1).await;
    let models: Value = server.get("/v1/models").await.json().await.unwrap();
    assert_eq!((&models["object"], &models["data"][0]["id"]), (&json!("list"), &json!("fake")));
    let info: Value = server.get("/info").await.json().await.unwrap();
    let budgets = ["max_input_tokens", "max_total_tokens", "max_batch_prefill_tokens", "max_batch_total_tokens"];
    assert_eq!(budgets.map(|name| info[name].as_u64().unwrap()), [199, 200, 32, 1024]);
    assert_eq!(server.get("/v2").await.status(), 404);
}

"""Small tasks for lm-eval, one of each kind of request, and a way to score them with any of its back ends."""

from typing import Any

# A prompt, some continuations, and which is right. SmolLM2-135M gets some of them wrong.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Lyon", "a small town"], 0),
    ("The capital of Australia is", ["Sydney", "Canberra", "Perth"], 1),
    ("Water freezes at a temperature of", ["100 degrees Celsius", "0 degrees Celsius", "noon"], 1),
    ("17 + 25 =", ["32", "52", "42"], 2),
    ("The opposite of hot is", ["cold", "warm", "blue"], 0),
    ("A spider has", ["six legs", "eight legs", "two wings"], 1),
    ("The Japanese word 猫 means", ["dog", "cat", "river"], 1),
    ("1, 2, 3, 4,", ["5", "7", "and so on"], 0),
]


def documents(**_: Any) -> dict[str, Any]:
    from datasets import Dataset

    rows = [{"prompt": text, "choices": choices, "right": right} for text, choices, right in QUESTIONS]
    return {"test": Dataset.from_list(rows)}


def task(kind: str, metric: str, **fields: Any) -> dict[str, Any]:
    common = {"custom_dataset": documents, "test_split": "test", "doc_to_text": "{{prompt}}"}
    metrics = [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]
    return {"task": kind, "output_type": kind, "metric_list": metrics, **common, **fields}


def evaluate(model: Any) -> dict[str, Any]:
    """Each task's score, and the answer to each request."""
    from lm_eval import evaluator
    from lm_eval.api.task import ConfigurableTask

    greedy = {"until": [".", ",", "\n"], "do_sample": False, "max_gen_toks": 6}
    tasks = [
        task("multiple_choice", "acc", doc_to_choice="choices", doc_to_target="right"),
        task("generate_until", "exact_match", doc_to_target=" {{choices[right]}}", generation_kwargs=greedy),
    ]
    built = {each["task"]: ConfigurableTask(config=each) for each in tasks}
    outcome = evaluator.evaluate(model, built, bootstrap_iters=0, log_samples=True)
    scores, samples = outcome["results"], outcome["samples"]
    choices = [answer for sample in samples["multiple_choice"] for answer in sample["filtered_resps"]]
    return {
        "acc": scores["multiple_choice"]["acc,none"],
        "exact_match": float(scores["generate_until"]["exact_match,none"]),
        "loglikelihoods": [round(value, 5) for value, _ in choices],
        "greedy": [bool(is_greedy) for _, is_greedy in choices],
        "texts": [sample["filtered_resps"][0] for sample in samples["generate_until"]],
    }

"""Answers yes/no questions over passages as one batch, within a small KV budget.

Usage: python examples/boolq.py [MODEL [BOOLQ.jsonl]]

A line has "question", "passage" and "answer" (or "label"). The sample rows are original and model-labelled.
"""

import json
import sys
from pathlib import Path

import mlx_engine
from mlx_engine import LiveView

path = Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).with_name("boolq_sample.jsonl")
with path.open(encoding="utf-8-sig") as file:
    rows = [json.loads(line) for line in file if line.strip()]

with mlx_engine.load(*sys.argv[1:2], kv_budget="256MB") as engine, LiveView(engine, len(rows)) as view:
    prompts = [f"{row['passage']}\n\nQuestion: {row['question']}? Answer Yes or No." for row in rows]
    # All are queued at once. The engine runs as many as the budget holds, and the rest wait.
    queued = [engine.queue.classify(prompt, ["Yes", "No"]) for prompt in prompts]
    correct = 0
    for row, pending in zip(rows, queued, strict=True):
        correct += (pending.result()["Yes"] > 0.5) == row.get("answer", row.get("label"))
        view.done += 1

print(f"Accuracy: {correct}/{len(rows)} = {correct / len(rows):.0%}")

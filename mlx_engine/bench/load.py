"""Loads any OpenAI-compatible server with concurrent users who share a system prompt."""

import http.client
import json
import statistics
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from mlx_engine.bench.agent import PROTOCOLS, recomputed_share
from mlx_engine.bench.prompts import HOUSE_RULES, PROSE
from mlx_engine.errors import EngineError, InvalidRequestError, one_line

USERS = 8
_REPLY_TOKENS = 48
_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Visit:
    first_token_seconds: float
    total_seconds: float
    tokens: int
    finish_reason: str


def load_server(url: str, model: str, api_key: str | None, requests: int) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise InvalidRequestError(f"--url must start with http:// or https://, not {url!r}.")
    base = url.rstrip("/").removesuffix("/v1")
    endpoint = f"{base}/v1/chat/completions"

    def visit(system: str, question: str) -> Visit | str:
        try:
            return _visit(endpoint, model, api_key, system, question)
        except (OSError, ValueError, LookupError, http.client.HTTPException) as error:
            return one_line(error)

    # Some servers load their model at the first request. Its prompt shares nothing with the timed ones.
    if isinstance(failure := visit("Be brief.", "Hi"), str):
        raise EngineError(f"{endpoint} did not answer: {failure}")
    questions = [f"Visitor {n} asks: {PROSE[n % len(PROSE)]}" for n in range(requests)]
    started = time.perf_counter()
    with ThreadPoolExecutor(USERS) as users:
        outcomes = list(users.map(visit, [HOUSE_RULES] * requests, questions))
    elapsed = time.perf_counter() - started
    visits = [outcome for outcome in outcomes if isinstance(outcome, Visit)]
    latencies = sorted(each.total_seconds for each in visits)
    return {
        "requests": requests,
        "users": USERS,
        "tokens_per_second": sum(each.tokens for each in visits) / elapsed,
        "median_first_token_seconds": statistics.median(each.first_token_seconds for each in visits)
        if visits
        else None,
        "mean_latency_seconds": statistics.mean(latencies) if visits else None,
        "p95_latency_seconds": latencies[-(len(latencies) // 20) - 1] if visits else None,
        "finish_reasons": dict(Counter(each.finish_reason for each in visits)),
        "failures": dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
        **{f"agent_recomputed_{name}": recomputed_share(base, name, model, api_key) for name in PROTOCOLS},
    }


def _visit(endpoint: str, model: str, api_key: str | None, system: str, question: str) -> Visit:
    body = {
        "model": model,
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": question}],
        "max_tokens": _REPLY_TOKENS,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(endpoint, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    started, first, tokens, reason = time.perf_counter(), None, None, None
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as stream:
        for line in stream:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if "error" in event:
                raise ValueError(event["error"])
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for choice in event["choices"]:
                reason = choice.get("finish_reason") or reason
                if first is None and (reason or any(value for key, value in choice["delta"].items() if key != "role")):
                    first = time.perf_counter() - started
    if first is None or tokens is None or reason is None:
        raise ValueError("the stream ended without a finish reason or usage")
    return Visit(first, time.perf_counter() - started, tokens, reason)

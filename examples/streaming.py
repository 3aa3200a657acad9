"""Streams one reply. Usage: python examples/streaming.py [MODEL]"""

import sys

import mlx_engine

with mlx_engine.load(*sys.argv[1:2]) as engine:
    response = engine.chat("Why is the sky blue? Answer in one sentence.", max_tokens=60)
    for chunk in response:
        print(chunk.text, end="", flush=True)
    print(f"\n[{response.finish_reason}, {response.usage.completion_tokens} tokens]")

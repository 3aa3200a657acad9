"""Keeps a conversation: each turn computes only its new tokens. Usage: python examples/conversation.py [MODEL]"""

import sys

import mlx_engine

messages = [{"role": "system", "content": "You answer in one short sentence."}]

with mlx_engine.load(*sys.argv[1:2]) as engine:
    for question in ("What is the capital of France?", "Which river runs through it?"):
        messages.append({"role": "user", "content": question})
        response = engine.chat(messages, temperature=0, max_tokens=30)
        messages.append({"role": "assistant", "content": response.text})
        usage = response.usage
        print(f"> {question}\n{response.text}\n[{usage.cached_tokens} of {usage.prompt_tokens} tokens reused]")

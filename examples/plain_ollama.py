"""The official Ollama client, with no meshtrace in the code.

meshtrace run -- python examples/plain_ollama.py llama3.2
"""

import sys

import ollama

model = sys.argv[1] if len(sys.argv) > 1 else "llama3.2"
messages = [{"role": "user", "content": "Explain compound interest."}]
for part in ollama.chat(model, messages, stream=True, options={"num_predict": 64}):
    print(part.message.content, end="", flush=True)
print()

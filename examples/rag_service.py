"""A RAG service with no marker and no import of meshtrace: embeddings, a vector store, a tool, and a stream.

python examples/vector_store.py 6333 &
MODEL=llama3.2 meshtrace run -- uvicorn examples.rag_service:app
curl 'http://127.0.0.1:8000/ask?question=How+much+should+I+save'
"""

import asyncio
import json
import os

import httpx
import openai
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

ENGINE_URL = os.environ.get("ENGINE_URL", "http://127.0.0.1:11434/v1")
MODEL = os.environ.get("MODEL", "llama3.2")
EMBEDDING_MODEL = os.environ.get("EMBEDDING_MODEL", "all-minilm")
TERM = {"type": "object", "properties": {"years": {"enum": [1, 5, 10]}}, "required": ["years"]}
TOOLS = [{"type": "function", "function": {"name": "interest_rate", "parameters": TERM}}]

app = FastAPI()
chat = openai.AsyncOpenAI(base_url=ENGINE_URL, api_key="none").chat.completions
embeddings = openai.AsyncOpenAI(
    base_url=os.environ.get("EMBEDDING_URL", ENGINE_URL), api_key="none"
).embeddings
store = httpx.AsyncClient(base_url=os.environ.get("STORE_URL", "http://127.0.0.1:6333"))


async def interest_rate(years: int) -> str:
    await asyncio.sleep(0.3)  # Stands for a bank's API.
    return f"6% a year for {years} years"


@app.get("/ask")
async def ask(question: str) -> StreamingResponse:
    vector = (await embeddings.create(model=EMBEDDING_MODEL, input=question)).data[0].embedding
    notes = []
    for collection in ("guides", "rules", "answers"):
        notes += (await store.post(f"/collections/{collection}/search", json={"vector": vector})).json()
    messages = [{"role": "user", "content": f"{' '.join(notes)}\n{question}"}]

    options = {"model": MODEL, "tools": TOOLS, "temperature": 0}
    reply = await chat.create(messages=messages, tool_choice="required", max_tokens=60, **options)
    messages.append(reply.choices[0].message)
    for call in reply.choices[0].message.tool_calls or ():
        result = await interest_rate(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    stream = await chat.create(messages=messages, tool_choice="none", stream=True, max_tokens=24, **options)
    return StreamingResponse(part.choices[0].delta.content or "" async for part in stream if part.choices)

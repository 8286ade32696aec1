"""A streaming service. Each call to /ask is one request, until its last byte; /health is left out.

MODEL=llama3.2 meshtrace run --prometheus-port 9464 -- uvicorn examples.fastapi_service:app
curl 'http://127.0.0.1:8000/ask/inflation'
"""

import os

import ollama
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

app = FastAPI()
client = ollama.AsyncClient()


@app.get("/health")
async def health() -> str:
    return "ok"


@app.get("/ask/{topic}")
async def ask(topic: str) -> StreamingResponse:
    messages = [{"role": "user", "content": f"Explain {topic}."}]
    parts = await client.chat(
        os.environ.get("MODEL", "llama3.2"), messages, stream=True, options={"num_predict": 64}
    )
    return StreamingResponse((part.message.content async for part in parts), media_type="text/plain")

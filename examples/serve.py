"""A saved text model over HTTP: `python examples/serve.py runs/news`, then

curl 127.0.0.1:8000/tags -H 'content-type: application/json' -d '{"texts": ["Oil prices rise"]}'

It needs `pip install fastapi uvicorn`. It has no authentication, so it listens on loopback only.
"""

import sys
import threading
from typing import Annotated

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, ValidationError

import fastmlr

MOST_BYTES, MOST_TEXTS = 1_000_000, 1000


class Question(BaseModel):
    texts: Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]
    top: Annotated[int, Field(ge=1, le=100)] | None = None


def make_app(folder):
    model, app, turn = fastmlr.models.load(folder), FastAPI(), threading.Lock()

    def answer(question):
        with turn:  # an encoder's tokenizer serves one thread at a time
            return [labels for _, labels in model.answers(question.texts, top=question.top)]

    answer(Question(texts=[""]))  # so that an encoder loads, or fails to, before any request

    @app.post("/tags")
    async def tags(request: Request):
        body = bytearray()
        async for chunk in request.stream():  # counted as it comes: Content-Length may be absent
            body += chunk
            if len(body) > MOST_BYTES:
                raise HTTPException(413, f"a request may have at most {MOST_BYTES:,} bytes")
        try:
            question = Question.model_validate_json(body)
        except ValidationError as error:
            raise HTTPException(422, error.errors(include_input=False, include_url=False)) from None
        return await run_in_threadpool(answer, question)

    return app


if __name__ == "__main__":
    uvicorn.run(make_app(sys.argv[1]), host="127.0.0.1", port=8000)

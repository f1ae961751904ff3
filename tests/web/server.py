"""A host application in a process of its own: `python -m tests.web.server STORE FOLDER PORT`."""

import asyncio
import gc
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import harness_replay as hr
from harness_replay.web import WebLimits, create_app
from tests.support.events import EVENTS
from tests.web.agents import Agent


async def anyone(request, session_id, action):
    return True


async def tasks(request):
    gc.collect()
    return JSONResponse(sorted(task.get_coro().__qualname__ for task in asyncio.all_tasks()))


def main(store, folder, port, send_seconds, resume_seconds):
    gc.set_threshold(700)  # Python's own, as a test measures this process's memory.
    api = create_app(
        hr.connect(store, events=EVENTS, limits=hr.Limits(lease_seconds=3)),
        authorize=anyone,
        agent=Agent(folder),
        origins=[f"http://127.0.0.1:{port}"],
        viewer=True,
        limits=WebLimits(send_seconds=float(send_seconds), resume_seconds=float(resume_seconds)),
    )
    host = Starlette(routes=[Route("/tasks", tasks), Mount("/api", api)], lifespan=api.lifespan)
    uvicorn.run(host, port=int(port), log_level="info", timeout_graceful_shutdown=1)


if __name__ == "__main__":
    main(*sys.argv[1:])

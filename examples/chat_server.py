"""A shop's chat: a Pydantic AI agent behind FastAPI, on two workers. It needs no model and no key.

    pip install 'harness-replay[web,pydantic-ai]' fastapi
    python examples/chat_server.py --page [--store ./sessions] [--model PROVIDER:NAME]

Open http://127.0.0.1:5173/ and write "Refund order 7". Reload mid-sentence, open a second tab, or
kill the server and start it again: the reply goes on.

Without --page only the server starts. Chats that nobody owns need no sign-in, so you can start one
with curl, and watch and approve it at http://127.0.0.1:8000/api/:

    curl http://127.0.0.1:8000/api/sessions/demo/turns \\
        -H 'Content-Type: application/json' -d '{"turn_id": "1", "prompt": "Refund order 7"}'
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request, Response

import harness_replay as hr
from harness_replay.web import Action, create_app

PAGE = Path(__file__).parent / "chat_ui"
HOSTS = ("127.0.0.1", "localhost")


async def identify(request: Request) -> str | None:
    """This sign-in takes anyone's word for their name. Put your own in its place."""
    return request.cookies.get("shop_user")


def build() -> FastAPI:
    """Called in each worker."""
    import chat_agent  # Here, as uvicorn replaces a worker whose main module is slow to import.

    async def reply(turn: hr.Turn) -> None:
        info = await api.harness.session_info(turn.session_id)
        if info is not None and info.title is None:
            await api.harness.update_session(turn.session_id, title=turn.prompt[:60] or "A file")
        await chat_agent.reply(api.harness, turn, os.environ["CHAT_MODEL"])

    async def authorize(request: Request, session_id: str | None, action: Action) -> bool:
        if request.url.hostname not in HOSTS:
            return False
        if session_id is None:  # A list shows only the chats that its reader may read.
            return True
        info = await api.harness.session_info(session_id)
        return info is None or info.owner in (None, await identify(request))

    ports = (os.environ["CHAT_PORT"], os.environ["CHAT_PAGE_PORT"], 3000)
    origins = [f"http://{host}:{port}" for host in HOSTS for port in ports]
    api = create_app(
        # After a kill, a turn on PostgreSQL goes on once its lease has run out.
        hr.connect(os.environ["CHAT_STORE"], limits=hr.Limits(lease_seconds=5)),
        authorize=authorize,
        identify=identify,
        agent=reply,
        origins=origins,
        resumable=True,
        when_busy="queue",
        viewer=True,
    )
    app = FastAPI(lifespan=api.lifespan)

    @app.get("/api/account")
    async def account(request: Request) -> dict[str, object]:
        name = await identify(request)
        chats = await api.harness.sessions(owner=name, order="recent") if name else []
        return {"name": name, "chats": [{"id": chat.id, "title": chat.title} for chat in chats]}

    @app.post("/api/account")
    async def sign_in(
        response: Response,
        name: Annotated[str | None, Body(embed=True, pattern="^[a-z]{1,30}$")] = None,
    ) -> None:
        if name is None:
            response.delete_cookie("shop_user")
        else:
            response.set_cookie("shop_user", name, httponly=True, samesite="strict")

    @app.post("/api/chats")
    async def new_chat(request: Request) -> dict[str, str]:
        if (name := await identify(request)) is None:
            raise HTTPException(401, "Sign in first.")
        chat_id = uuid.uuid4().hex
        await api.harness.update_session(chat_id, owner=name)
        return {"id": chat_id}

    app.mount("/api", api)
    return app


@contextlib.contextmanager
def page(port: int) -> Iterator[None]:
    """Vite's development server, which passes /api on to this one."""
    npm, node = shutil.which("npm"), shutil.which("node")
    if npm is None or node is None:
        raise SystemExit("--page needs Node.js and npm")
    vite = PAGE / "node_modules" / "vite" / "bin" / "vite.js"
    if not vite.exists():
        subprocess.run([npm, "install", "--no-package-lock"], cwd=PAGE, check=True)
    with subprocess.Popen(
        [node, vite, "--port", str(port)], cwd=PAGE, stdin=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A chat server for a shop.")
    parser.add_argument("--store", default="./sessions", help="a directory or a postgresql:// URL")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--model", default="", help="PROVIDER:NAME (default: a scripted one)")
    parser.add_argument("--page", action="store_true", help="also serve the page in chat_ui")
    parser.add_argument("--page-port", type=int, default=5173)
    options = parser.parse_args()
    os.environ.update(
        CHAT_STORE=options.store,
        CHAT_MODEL=options.model,
        CHAT_PORT=str(options.port),
        CHAT_PAGE_PORT=str(options.page_port),
    )
    with page(options.page_port) if options.page else contextlib.nullcontext():
        uvicorn.run(
            "chat_server:build",
            factory=True,
            app_dir=os.path.dirname(__file__),
            port=options.port,
            workers=2,
            # Without it, one open stream keeps a worker from ever stopping.
            timeout_graceful_shutdown=2,
        )

"""The pages of ai_client/pages.mjs."""

import asyncio
import difflib
import itertools
import json
import shutil
import subprocess

from tests.support import programs
from tests.web.support import PATIENCE_SECONDS

PROTOCOLS = ["ai6", "ai7", "ag-ui"]


def npm_install(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=lambda *_: ["node_modules", "dist"])
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    install = [programs.require("npm"), "install", "--prefer-offline", "--no-package-lock", *flags]
    done = subprocess.run(install, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


class Pages:
    def __init__(self, process, protocol):
        self.process, self.protocol, self._numbers = process, protocol, itertools.count()

    async def open(self, client, chat_id="chat"):
        page = Page(self, next(self._numbers), client, chat_id)
        await page.do("open", self.protocol, str(client.base_url).removesuffix("/"), chat_id)
        return page


class Page:
    def __init__(self, pages, number, client, chat_id):
        self._pages, self._number, self._client, self.chat_id = pages, number, client, chat_id

    async def do(self, command, *arguments):
        process = self._pages.process
        process.stdin.write(json.dumps([self._number, command, *arguments]).encode() + b"\n")
        async with asyncio.timeout(PATIENCE_SECONDS):
            self.__dict__.update(json.loads(await process.stdout.readline()))
        assert self.warnings == []

    async def reloaded(self):
        page = await self._pages.open(self._client, self.chat_id)
        await page.do("ignoreTools")
        await page.do("load")
        return page

    async def check_reload(self):
        views = (self.shown, (await self.reloaded()).shown)
        lines = (json.dumps(view, indent=1, sort_keys=True).splitlines() for view in views)
        difference = "\n".join(difflib.unified_diff(*lines, "live", "reloaded", lineterm=""))
        assert not difference, f"{self.chat_id}: {self.texts}\n{difference}"

    @property
    def shown(self):
        """Whole messages, but for what a protocol has no way to say in a stream."""
        messages = json.loads(json.dumps(self.messages))
        for message in messages:
            for part in message.get("parts", ()):
                if part["type"] == "file" and message["role"] == "user":
                    del part["url"]  # The sender has the data, and everyone else its address.
                if self._pages.protocol == "ai6" and self.turn["status"] == "waiting":
                    part.get("approval", {}).pop("approved", None)
                    part.get("approval", {}).pop("reason", None)
                    if part.get("state") == "approval-responded":
                        part["state"] = "input-available"
                if self.turn["status"] == "waiting" and part.get("state") == "output-error":
                    part.pop("approval", None)
        return messages

    @property
    def turn(self):
        turns = (
            m["content"] if m.get("activityType") == "turn" else m.get("metadata", {}).get("turn")
            for m in reversed(self.messages)
        )
        return next(filter(None, turns), {"status": None, "gates": {}})

    @property
    def open_gates(self):
        return {id_: gate for id_, gate in self.turn["gates"].items() if gate["status"] == "open"}

    @property
    def texts(self):
        found = []
        for message in self.messages:
            if message["role"] in ("user", "assistant"):
                content = message.get("parts", message.get("content", []))
                parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
                found += [part["text"] for part in parts if part["type"] == "text"]
        return found

    async def answer(self, **answer):
        await self.do("answer", dict.fromkeys(self.open_gates, answer))

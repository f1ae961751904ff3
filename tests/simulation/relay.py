"""A relay that does the worst its contract allows: it delays messages and loses them."""

import asyncio
import contextvars
from collections import deque

from tests.simulation.loop import PROCESS


class LossyRelay:
    # Small, so that a draft is often split.
    max_message_bytes = 600

    def __init__(self, network, dice, on_send):
        self._network = network
        self._dice = dice
        self._on_send = on_send
        self._process = PROCESS.get()
        self._context = contextvars.copy_context()
        self._listeners = {}
        self._arriving = deque()
        network.append(self)

    async def start(self):
        pass

    async def aclose(self):
        self._network.remove(self)

    def listen(self, session_id, listener):
        self._listeners[session_id] = listener

    def has_audience(self, session_id):
        return bool(self._audience(session_id))

    def send(self, session_id, message):
        if not self._process.alive:
            return
        self._on_send(message)
        loop = asyncio.get_running_loop()
        for peer in self._audience(session_id):
            if not self._dice.strikes("lost relay message"):
                peer._arriving.append((session_id, message))
                loop.call_later(loop.latency(), peer._deliver, context=peer._context)

    def _audience(self, session_id):
        return [
            peer
            for peer in self._network
            if peer is not self and peer._process.alive and peer._listeners.get(session_id)
        ]

    def _deliver(self):
        session_id, message = self._arriving.popleft()
        if self._process.alive and (listener := self._listeners.get(session_id)):
            listener(message)

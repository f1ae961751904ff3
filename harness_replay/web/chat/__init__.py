"""The Vercel AI SDK's UI message stream. A chat is a session; a reply is a turn."""

from harness_replay.web.chat.routes import messages, resume, send

__all__ = ["messages", "resume", "send"]

"""Whether another harness listens to a session. PostgreSQL does not say, so harnesses ask.

A harness speaks when it begins to listen, and when it is asked. A writer asks with its first
message, and again from time to time, since a listener that dies says nothing.
"""

import math

ANSWER_SECONDS = 1.0
ASK_AGAIN_SECONDS = 5.0


class Audience:
    """What one harness knows of the others on one channel. Times are by a monotonic clock."""

    def __init__(self) -> None:
        self._present_until = math.inf
        self._next_question = -math.inf
        self._question_due = False
        self._ever_heard = False
        self._missed_something = False

    def wants_message(self, now: float) -> bool:
        if now >= self._next_question:
            self._next_question = now + ASK_AGAIN_SECONDS
            self._question_due = True
        elif now >= self._present_until:
            self._missed_something = True
            return False
        return True

    def take_question(self, now: float) -> bool:
        """Whether the notification that is about to be sent should ask for an answer."""
        due, self._question_due = self._question_due, False
        if due:
            self._present_until = min(self._present_until, now + ANSWER_SECONDS)
        return due

    def awaits_first_answer(self, now: float) -> bool:
        """Messages are held back meanwhile, so they are neither lost nor sent one by one."""
        return not self._ever_heard and now < self._present_until < math.inf

    def heard(self, *, answers_questions: bool) -> bool:
        """Another harness spoke. True if messages were left out since one last did."""
        self._ever_heard, self._present_until = True, math.inf
        if not answers_questions:
            self._next_question, self._question_due = math.inf, False
        missed, self._missed_something = self._missed_something, False
        return missed

"""Where a reply ends, for the samplers that see its tokens."""

import functools
import math

from larm.common.records import StopReason
from larm.data.interactions.sampler_protocol import SampleRequest
from larm.judge.extraction.answered import AnswerWatcher
from larm.models.chat import Chat

_MAX_TOKENS_HELD_BACK = 8


class StopRule:
    """A reply ends at a stop token or string, after its answer, or where it has no more room."""

    def __init__(self, chat: Chat, context_length: int | None) -> None:
        self.chat = chat
        self.context_length = context_length or math.inf
        self.may_close_fence = functools.cache(
            lambda token: not {"`", "~"}.isdisjoint(chat.tokenizer.decode([token]))
        )


class GrowingReply:
    """Takes a reply's tokens until `stop_reason` is set. No token is decoded again and again."""

    def __init__(self, rule: StopRule, request: SampleRequest) -> None:
        self.token_ids: list[int] = []
        room = rule.context_length - len(request.prompt_ids)
        self.limit = int(max(0, min(request.decoding.token_limit, room)))
        """The most tokens that it may have, which is 0 where the context is full."""
        self.stop_reason: StopReason | None = None
        self.stop_strings = request.stop_strings
        task = request.task if request.decoding.stop_at_code_end and not self.stop_strings else None
        self._watcher = AnswerWatcher(task) if task else None
        self.may_end_at_fence = task is not None
        self._rule, self._chat = rule, rule.chat
        self._decoded_tokens = 0
        self._tail = ""

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self._chat.stop_ids:
            self.stop_reason = "eos"
        elif self.stop_strings and self._has_stop_string():
            self.stop_reason = "stop_string"
        elif self._has_answered():
            self.stop_reason = "code_end"
        elif len(self.token_ids) == self.limit:
            self.stop_reason = "length"

    def text(self) -> str:
        if not self.stop_strings:
            return self._chat.decode_reply(self.token_ids)
        text = self._chat.decode_continuation(self.token_ids)
        end = min((text.find(stop) for stop in self.stop_strings if stop in text), default=None)
        return text[:end]

    def _has_stop_string(self) -> bool:
        pending = self.token_ids[self._decoded_tokens :]
        recent = self._tail + self._chat.decode_continuation(pending)
        # A character's bytes may be spread over several tokens.
        if not recent.endswith("\ufffd") or len(pending) == _MAX_TOKENS_HELD_BACK:
            self._decoded_tokens = len(self.token_ids)
            self._tail = recent[-max(map(len, self.stop_strings)) :]
        return any(stop in recent for stop in self.stop_strings)

    def _has_answered(self) -> bool:
        if not (self._watcher and self._rule.may_close_fence(self.token_ids[-1])):
            return False
        start, self._decoded_tokens = self._decoded_tokens, len(self.token_ids)
        decode = self._chat.decode_continuation if start else self._chat.decode_reply
        return self._watcher.has_answered(decode(self.token_ids[start:]))

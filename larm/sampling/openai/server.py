"""Makes chat-completions requests, reads the answers, and learns which fields a server refuses."""

import os
import re
import time
from typing import Any, NamedTuple

from larm.common.config import EVAL_MAX_NEW_TOKENS, SamplingConfig
from larm.common.errors import UserError
from larm.common.http import Connection, ServerError
from larm.common.logging import logger

KEY_VARIABLE = "OPENAI_API_KEY"

_RETRIES = 6
_ATTEMPTS = 4
_PAUSE_SECONDS = 0.5
_SLOWEST_TOKENS_PER_SECOND = 5
_LARGEST_SEED = 2**31 - 1
_LEAST_CAP = 1000  # A smaller number in a refusal is a status code or the like.
_BRIEF_TOKENS = 8192
_LEAST_CONTEXT_CHARS = 2000
_LIMITS = ("max_tokens", "max_completion_tokens")
_REFUSAL_STATUSES = (400, 413, 416, 422)
_CONTEXT_IS_FULL = re.compile(
    r"(?i)context.(length|size|window|limit)|max(imum)?.model.len|`inputs` (tokens|must)"
    r"|(prompt|input)\b.{0,30}too long"
)
# Where a refusal names several fields, the one that matters least gives way first.
_MENTIONS = {
    "top_k": r"top.?k\b",
    "top_p": r"top.?p\b",
    "seed": r"seed\b",
    "max_tokens": r"max(imum)?.?(completion|output|new)?.?tokens",
    "temperature": r"temperature",
}

# OpenAI's own names come first. The others are those of TGI, Together, Mistral and some gateways.
_ENDED = frozenset({"stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete"})
_CUT_OFF = frozenset({"length", "model_length", "max_tokens", "model_context_window_exceeded"})
_REFUSED = frozenset({"content_filter", "refusal"})
_TOKENS_OF_AN_END = 4

Fields = dict[str, Any]


class GreedyRefusedError(UserError):
    """A server cannot be asked for greedy replies."""


class NoReplyError(ServerError):
    """The server answered, but not with a reply. Asking again may help."""


class Answer(NamedTuple):
    """One reply as a server gives it."""

    content: str
    reasoning: str
    """Empty unless the server sends it apart from the content."""
    is_cut_off: bool
    tokens: int

    @property
    def may_be_lost(self) -> bool:
        """A model can end without a word, but only a count of its tokens shows that it did."""
        return not (self.content or self.is_cut_off or self.tokens)


def read_answer(body: Any, url: str) -> Answer:
    """Tells a reply from a fault of the server's, for which it raises."""
    match body:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            ending = str(choice.get("finish_reason")).lower()
        case _:
            raise NoReplyError(f"{url} answered with no reply: {body!s:.300}")
    if ending in _REFUSED or message.get("refusal"):
        raise ServerError(f"{url} refused a reply ({ending}).")
    if ending not in _ENDED | _CUT_OFF:
        raise NoReplyError(
            f"{url} gave a reply whose finish_reason is {choice.get('finish_reason')!r}, so it "
            "may not be whole."
        )
    content = message.get("content")
    reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
    if content is None and ending in _CUT_OFF:  # It never got beyond its reasoning.
        content = ""
    counted = usage.get("completion_tokens") if isinstance(usage := body.get("usage"), dict) else 0
    tokens = counted if isinstance(counted, int) else 0
    is_lost = content == "" and ending in _ENDED and (reasoning or tokens > _TOKENS_OF_AN_END)
    if is_lost or not isinstance(content, str):
        shown = {None: "null", "": "empty"}[content] if content in (None, "") else "not text"
        hint = " It holds reasoning, so check the server's reasoning parser." if reasoning else ""
        raise NoReplyError(f"{url} gave a reply whose content is {shown}.{hint}")
    return Answer(content, reasoning, ending in _CUT_OFF, tokens)


class ChatServer:
    """One model on one server. A default that it refuses gives way, but a user's setting never."""

    def __init__(self, model: str, options: Fields, config: SamplingConfig) -> None:
        """`options` are for the server's chat template."""
        for_template = {"chat_template_kwargs": options} if options else {}
        self._base: Fields = {"model": model, **for_template}
        key = os.environ.get(KEY_VARIABLE)
        self._connection = Connection(
            config.url[0], key, config.patience, config.batch_size, _RETRIES
        )
        self._replacements: Fields = {}
        """What is sent in place of a default that was refused. None leaves the field out."""
        self._limit_name = "max_tokens"
        self._accepted: set[str] = set()
        self._longest_answered = 0
        self._has_warned_of_context = False
        self.begins_in_reasoning: bool | None = None
        """Whether a reply with no mark is still reasoning. None until that has been found out."""

    def has_accepted(self, config: SamplingConfig) -> bool:
        return repr(config) in self._accepted

    def fields(self, config: SamplingConfig, seed: int = 0) -> Fields:
        """Returns what a request holds besides its messages."""
        # `top_p` and `top_k` are sent even when off, so that no default of the server's applies.
        own = config.model_dump(include={"temperature", "top_p", "top_k"})
        own |= {"seed": seed % _LARGEST_SEED, "max_tokens": config.token_limit}
        given = _given_fields(config)
        own |= {name: value for name, value in self._replacements.items() if name not in given}
        limit = own.pop("max_tokens")
        if not _has_own_limit(config):
            own[self._limit_name] = limit
        return _merged(_merged(self._base, own), config.extra_body)

    def departures(self, config: SamplingConfig) -> Fields:
        """Returns the settings that are not sent as `config` has them. None is "not sent"."""
        sent = self.fields(config)
        used = {name: sent.get(name) for name in ("temperature", "top_p", "top_k")}
        used["max_new_tokens"] = sent.get("max_completion_tokens") or sent.get("max_tokens")
        used["top_k"] = 0 if used["top_k"] == -1 else used["top_k"]
        wanted = config.model_dump() | {"max_new_tokens": config.token_limit}
        changed = {name: value for name, value in used.items() if value != wanted[name]}
        if "seed" not in sent or "seed" in config.extra_body:
            changed["seed"] = sent.get("seed")
        return changed | {"mode": "greedy" if used["temperature"] == 0 else "sampled"}

    def ask(self, config: SamplingConfig, messages: list[Fields], seed: int) -> Answer | None:
        """Returns None where the messages fill the server's context."""
        while True:
            fields = self.fields(config, seed)
            if not config.temperature and fields.get("temperature") != 0:
                raise GreedyRefusedError("sampling.extra_body rules out a temperature of 0.")
            try:
                return self._within_context(config, fields | {"messages": messages})
            except ServerError as error:
                if error.status in (401, 403):
                    raise ServerError(f"{error}\nPut the key in {KEY_VARIABLE}.") from None
                # Once replies have been drawn, what they were drawn with must not change.
                if error.status not in _REFUSAL_STATUSES or self.has_accepted(config):
                    raise
                self._give_way(config, fields, error)

    def ask_beyond_limit(self, config: SamplingConfig, messages: list[Fields]) -> Answer | None:
        """Asks for a reply that is not scored, and that a user's low limit must not cut off."""
        request = self.fields(config) | {"messages": messages}
        raised = {name: max(request[name], _BRIEF_TOKENS) for name in _LIMITS if name in request}
        try:
            return self._within_context(config, request | raised)
        except ServerError as error:
            if error.status not in _REFUSAL_STATUSES:
                raise
            return self._within_context(config, _merged(request, dict.fromkeys(_LIMITS)))

    def _within_context(self, config: SamplingConfig, request: Fields) -> Answer | None:
        """Many servers refuse a limit that their context has no room for, but need none."""
        unlimited = _merged(request, dict.fromkeys(_LIMITS))
        for body in [request] if request == unlimited else [request, unlimited]:
            try:
                answer = self._answer(body, _patience(config))
            except ServerError as error:
                if error.status in _REFUSAL_STATUSES and _CONTEXT_IS_FULL.search(str(error)):
                    if body == unlimited:
                        self._check_prompt_is_too_long(request["messages"], error)
                    continue
                raise
            is_default_limit = "max_tokens" not in _given_fields(config)
            if body != request and is_default_limit and not self._accepted:
                self._replace("max_tokens", None)
            self._accepted.add(repr(config))
            self._longest_answered = max(self._longest_answered, _length(request["messages"]))
            return answer
        return None

    def _check_prompt_is_too_long(self, messages: list[Fields], refusal: ServerError) -> None:
        """A server whose requests share one context says the same when it is merely busy."""
        is_later_turn = any(message["role"] == "assistant" for message in messages)
        shortest_believed = (
            0 if is_later_turn else max(self._longest_answered, _LEAST_CONTEXT_CHARS)
        )
        if _length(messages) <= shortest_believed:
            raise ServerError(
                f"{refusal}\nThat prompt is too short to fill a context, or no longer than one "
                "that was answered, so nothing is scored. Lower sampling.batch_size, or give the "
                "server a larger context. The same command continues."
            )
        if not (is_later_turn or self._has_warned_of_context):
            self._has_warned_of_context = True
            logger.warning("Prompts that fill the server's context count as cut off. %s", refusal)

    def _answer(self, request: Fields, seconds: float, attempt: int = 1) -> Answer:
        body = self._connection.ask("/chat/completions", request, seconds)
        try:
            answer = read_answer(body, self._connection.url)
            if not answer.may_be_lost or attempt == _ATTEMPTS:
                return answer
        except NoReplyError as error:
            if attempt == _ATTEMPTS:
                raise ServerError(
                    f"{error} It was asked {attempt} times. That is no wrong answer, so nothing "
                    "is scored. The same command continues."
                ) from None
        time.sleep(_PAUSE_SECONDS * attempt)
        return self._answer(request, seconds, attempt + 1)

    def _give_way(self, config: SamplingConfig, sent: Fields, refusal: ServerError) -> None:
        """Changes one field of the next request, or raises if none may change."""
        text = str(refusal).removeprefix(self._connection.url)
        sent = sent | {"max_tokens": sent.get(self._limit_name)}
        named = [
            name
            for name, mention in _MENTIONS.items()
            if sent.get(name) is not None and re.search(mention, text, re.IGNORECASE)
        ]
        too_large = re.search(r"(?i)too large|at most|exceed|less than|range|<=", text)
        renames = "max_completion_tokens" in text and self._limit_name == "max_tokens"
        # OpenAI's newer models take only the newer name, which many other servers ignore.
        if "max_tokens" in named and renames and not too_large and not _has_own_limit(config):
            self._limit_name = "max_completion_tokens"
            return
        # `top_k` is not in OpenAI's protocol, so it is the likely cause where none is named.
        suspects = named or [name for name in ["top_k"] if name in sent]
        given = _given_fields(config)
        if defaults := [name for name in suspects if name not in given]:
            self._replace(defaults[0], _next_try(defaults[0], sent[defaults[0]], text))
        elif "temperature" in named and not config.temperature:
            raise GreedyRefusedError(f"The server refuses a temperature of 0. {refusal}")
        elif named:
            raise UserError(f"The server refuses your setting of {named[0]}. {refusal}")
        else:
            raise refusal

    def _replace(self, name: str, value: int | None) -> None:
        self._replacements[name] = value
        instead = "its own applies" if value is None else f"{value} is tried"
        logger.info("The server refuses larm's default %s, so %s.", name, instead)


def _length(messages: list[Fields]) -> int:
    return sum(len(message["content"]) for message in messages)


def _patience(config: SamplingConfig) -> float:
    """No byte comes until the reply is whole, so by default a longer limit is waited for longer."""
    if "patience" in config.model_fields_set:
        return config.patience
    return max(config.patience, config.token_limit / _SLOWEST_TOKENS_PER_SECOND)


def _given_fields(config: SamplingConfig) -> set[str]:
    """Returns the fields whose values the user chose, or that make a reply greedy."""
    given = {*config.truncation, *config.extra_body}
    if "temperature" in config.model_fields_set:
        given.add("temperature")
    if _has_own_limit(config) or config.max_new_tokens not in (None, EVAL_MAX_NEW_TOKENS):
        given.add("max_tokens")
    return given


def _has_own_limit(config: SamplingConfig) -> bool:
    return "max_tokens" in config.extra_body or bool(config.extra_body.get("max_completion_tokens"))


def _next_try(name: str, refused: Any, refusal: str) -> int | None:
    if name == "top_k" and refused == 0 and re.search(r"(?<![\w-])-1\b", refusal):
        return -1  # That is how SGLang and older versions of vLLM write "off".
    if name == "max_tokens":
        # Without a limit some servers apply a low one, so the cap that they state is better.
        numbers = map(int, re.findall(r"(?<![\w.-])\d+\b", refusal))
        return max((number for number in numbers if _LEAST_CAP <= number < refused), default=None)
    return None


def _merged(fields: Fields, patch: Fields) -> Fields:
    """Merges as a JSON merge patch does: objects are merged in turn, and null removes a field."""
    merged = dict(fields)
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict):
            before = merged.get(name)
            merged[name] = _merged(before if isinstance(before, dict) else {}, value)
        else:
            merged[name] = value
    return merged

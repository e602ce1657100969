"""Text to token ids and back. Every stage goes through here, so all see the same ids."""

import datetime
import functools
import re
from collections.abc import Sequence

import jinja2
from transformers import PreTrainedTokenizerBase

from larm.common.config import ChatConfig
from larm.common.errors import UserError, first_line
from larm.common.records import Continuation, Message, Prompt
from larm.judge.extraction import reasoning

# These stand in for text while the template is rendered.
_SYSTEM, _PROMPT, _REPLY = "larm-system", "larm-prompt", "larm-reply"

# Some templates print today's date. On one fixed day, a prompt is the same whenever it is made.
_TODAY = datetime.datetime(2024, 7, 26)  # What Llama 3's templates print where they have no clock.
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdeFHIjmMpSTuwyY"]
_REPLACEMENTS = "".join(f" | replace('{code}', '{_TODAY.strftime(code)}')" for code in _DIRECTIVES)
# transformers gives a template no function of ours, so a macro takes the place of its clock.
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


def as_messages(system: str | None, prompt: Prompt) -> list[dict[str, str]]:
    """`system` takes the place of the prompt's own system message. An empty one removes that."""
    if isinstance(prompt, Continuation):
        prompt = prompt.text
    messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
    if system is not None:
        messages = [each for each in messages if each.role != "system"]
    if system:
        messages.insert(0, Message("system", system))
    return [each._asdict() for each in messages]


def _has_own_header(reply: str, header: str) -> bool:
    """Whether a reply is already in its model's form, as one is that the model itself wrote."""
    closing = re.search(reasoning.CLOSING, header)
    if closing and re.match(reasoning.OPENING, reply):
        return closing[0] in reply
    return header.strip() in reply


class Chat:
    """A model's tokenizer and chat template, and the tokens that end its reply."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        generation_eos: int | list[int] | None = None,
        settings: ChatConfig | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = settings or ChatConfig()
        added = tokenizer.added_tokens_decoder.values()
        self._special_texts = [token.content for token in added if token.special]
        listed = generation_eos if isinstance(generation_eos, list) else [generation_eos]
        known_stops = [each for each in (tokenizer.eos_token_id, *listed) if each is not None]
        self._reasoning_mark = self._reply_opening = self._answer_header = ""
        self._anchor = self._ids("a")
        self._anchor_chars = len(self._decode(self._anchor))
        self._end_of_reply = known_stops[:1]
        if tokenizer.chat_template:
            frame = self._render(as_messages(self.settings.system and _SYSTEM, _PROMPT))
            if self.settings.system and _SYSTEM not in frame:
                raise UserError("chat.system: this model's chat template leaves it out.")
            generation_prompt = frame.rpartition(_PROMPT)[2]
            if mark := reasoning.unclosed_mark(generation_prompt):
                self._reasoning_mark = mark[0]
                self._reply_opening = generation_prompt[mark.start() :]
                self._answer_header = f"{reasoning.closing_mark(mark[0])}\n\n"
            self._answer_header = self._header_in_template() or self._answer_header
            self._end_of_reply = self._end_of_turn(known_stops) or self._end_of_reply
        self.stop_ids = frozenset([*known_stops, *self._end_of_reply])

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode_prompt(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, Continuation):
            return self._plain_ids(prompt.text)
        messages = as_messages(self.settings.system, prompt)
        texts = [each["content"] for each in messages]
        if not self.has_template:
            return self._plain_ids("".join(f"{text}\n\n" for text in texts))
        if not any(special in text for special in self._special_texts for text in texts):
            return tuple(self._ids(self._render(messages)))
        # Text that spells out a special token must not be able to end its own turn.
        marked = [each | {"content": f"larm-text-{n}-"} for n, each in enumerate(messages)]
        ids = []
        for place, piece in enumerate(re.split(r"larm-text-(\d+)-", self._render(marked))):
            ids += self._text_ids(texts[int(piece)]) if place % 2 else self._ids(piece)
        return tuple(ids)

    def encode_reply(self, reply: str) -> tuple[int, ...]:
        """The ids that SFT teaches, up to and including the one that ends the turn."""
        reply = reasoning.with_opening_mark(reply)
        header, opening, text = self._answer_header, self._reasoning_mark, reply.lstrip()
        if opening and text.startswith(opening):  # The prompt has already opened it.
            opened = self._reply_opening if text.startswith(self._reply_opening) else opening
            header, reply = "", text.removeprefix(opened)
        elif header and not opening and _has_own_header(text, header):
            return (*self._ids(reply), *self._end_of_reply)
        has_marks = re.search(reasoning.CLOSING, reply)
        ids = self._ids(reply) if has_marks else self._text_ids(reply)
        return (*self._ids(header), *ids, *self._end_of_reply)

    def in_history(self, reply_ids: Sequence[int]) -> Sequence[int]:
        """Returns what a later turn reads of a reply.

        Some templates end only a dialogue's last reply with the token that a model stops at, as
        gpt-oss's does with `<|return|>`. No model has been trained to read on after that.
        """
        if self.has_template and [*reply_ids[-1:]] == self._end_of_reply:
            return (
                reply_ids if reply_ids[-1] in self._ids(self._between_turns[0]) else reply_ids[:-1]
            )
        return reply_ids

    def encode_observation(self, reply_ids: Sequence[int], text: str) -> tuple[int, ...]:
        """Returns the ids that close a reply's turn, give the text, and open the next turn."""
        before, after = self._between_turns
        closing, last_token = self._ids(before), reply_ids[-1]
        if last_token in self.stop_ids and last_token in closing:
            closing = closing[closing.index(last_token) + 1 :]
        return (*closing, *self._text_ids(self.without_marks(text)), *self._ids(after))

    @functools.cached_property
    def _between_turns(self) -> tuple[str, str]:
        """The template's text before and after a message that follows a reply."""
        if not self.has_template:
            return "\n\n", "\n\n"
        turns = (Message("user", "?"), Message("assistant", _REPLY), Message("user", _PROMPT))
        rest = self._render(as_messages(self.settings.system, turns)).partition(_REPLY)[2]
        if _PROMPT not in rest:
            raise UserError(
                "This model's chat template drops earlier replies, so it allows one turn only."
            )
        before, _, after = rest.partition(_PROMPT)
        return before, after

    def without_marks(self, text: str) -> str:
        """Puts a space into each mark of a turn that is no special token, such as `[INST]`."""
        added = self.tokenizer.added_tokens_decoder.values()
        frame = " ".join(self._between_turns)
        for token in added:
            frame = frame.replace(token.content, " ")
        marks = [token.content for token in added if not token.special] + frame.split()
        for mark in marks:
            if len(mark.strip()) > 1 and not mark.isalnum():
                text = text.replace(mark, f"{mark[0]} {mark[1:]}")
        return text

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Returns its text, after the mark of any reasoning that the template has opened."""
        return self._reply_opening.rstrip() + self._decode(self._without_stop(ids))

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Returns exactly the text that these ids add to whatever came before them."""
        # SentencePiece drops the space that a text begins with, so a word is put in front.
        return self._decode([*self._anchor, *self._without_stop(ids)])[self._anchor_chars :]

    def show(self, prompt: Prompt) -> str:
        """As the model will see it."""
        return str(self.tokenizer.decode(list(self.encode_prompt(prompt))))

    def unused_options(self) -> list[str]:
        """Those of `chat.options` that the template never mentions."""
        template = str(self.tokenizer.chat_template)
        return [name for name in self.settings.options if name not in re.findall(r"\w+", template)]

    def _header_in_template(self) -> str:
        """Returns what the template puts between its generation prompt and an answer."""
        question = Message("user", _PROMPT)
        asked, answered = (
            self._render(as_messages(None, turns)).rpartition(_PROMPT)[2]
            for turns in ((question,), (question, Message("assistant", _REPLY)))
        )
        header = re.match(f"{re.escape(asked)}(.*?){_REPLY}", answered, re.DOTALL)
        # A lone space is what a SentencePiece tokenizer puts in front by itself.
        return header[1] if header and header[1].strip() else ""

    def _end_of_turn(self, known_stops: list[int]) -> list[int]:
        """The token that the template ends a reply with, if any. It need not be a known stop."""
        dialogue = as_messages(None, (Message("user", "?"), Message("assistant", _REPLY)))
        closing = self._ids(self._render(dialogue).partition(_REPLY)[2])
        added = self.tokenizer.added_tokens_decoder
        marks = [each for each in closing if each in added and added[each].content.strip()]
        special = [each for each in marks if added[each].special]
        return ([each for each in closing if each in (*known_stops, *special)] or marks)[:1]

    def _render(self, messages: list[dict[str, str]]) -> str:
        try:
            template = self.tokenizer.get_chat_template()
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_CLOCK + template if "strftime_now" in template else template,
                tokenize=False,
                add_generation_prompt=messages[-1]["role"] != "assistant",
                **self.settings.options,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The model's chat template fails: {first_line(error)}\n"
                "Check chat.system and chat.options."
            ) from None

    def _without_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _plain_ids(self, text: str) -> tuple[int, ...]:
        ids, bos = self._text_ids(text), self.tokenizer.bos_token_id
        adds_bos = self.tokenizer(_PROMPT)["input_ids"][0] == bos
        return (bos, *ids) if adds_bos else tuple(ids)

    def _ids(self, text: str, **options: bool) -> list[int]:
        # A template writes its own BOS.
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"]

    def _text_ids(self, text: str) -> list[int]:
        return self._ids(text, split_special_tokens=True)

from importlib import resources

import pytest

from benchmarks.random_models import CHAT_TEMPLATE, make_tokenizer
from larm.common.config import ChatConfig
from larm.common.errors import UserError
from larm.judge.extraction.final_answer import extract_code
from larm.models.chat import Chat

BOS, END, STOP = 0, 1, 4


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_a_prompt_has_one_bos_and_a_reply_ends_its_turn(template):
    chat = Chat(make_tokenizer(template))
    prompt, reply = chat.encode_prompt("Add two numbers."), chat.encode_reply("x = 1")
    assert prompt[0] == BOS and (prompt + reply).count(BOS) == 1
    assert reply[-1] == END and chat.decode_reply(reply) == "x = 1"


def test_prompt_ids_are_the_templates():
    tokenizer = make_tokenizer()
    messages = [{"role": "user", "content": "Add two numbers."}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Chat(tokenizer).encode_prompt("Add two numbers.") == tuple(expected)


def test_a_reply_ends_with_the_token_that_the_template_uses():
    tokenizer = make_tokenizer(CHAT_TEMPLATE.replace("<|end|>", "<|stop|>"))
    assert Chat(tokenizer, [END, STOP]).encode_reply("x")[-1] == STOP


def test_text_that_spells_a_special_token_stays_text():
    chat = Chat(make_tokenizer())
    assert chat.encode_prompt("Strip <|end|> from it.").count(END) == 1
    assert chat.encode_reply("s.replace('<|end|>', '')").count(END) == 1


def test_a_template_that_opens_the_thinking():
    chat = Chat(make_tokenizer(CHAT_TEMPLATE.replace("<|assistant|>", "<|assistant|><think>\n")))
    for reply in ("<think>Hm.</think>x = 1", "x = 1"):
        text = chat.decode_reply(chat.encode_reply(reply))
        assert text.count("<think>") == text.count("</think>") == 1 and text.endswith("x = 1")


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_reasoning_that_its_writers_template_opened_is_taught_as_reasoning(opening):
    chat = Chat(make_tokenizer(CHAT_TEMPLATE.replace("<|assistant|>", f"<|assistant|>{opening}")))
    reply = "A draft:\n```python\nx = 0\n```\nNo.</think> ```python\nx = 1\n```"
    assert chat.decode_reply(chat.encode_reply(reply)) == f"<think>{reply}"
    code = "```python\nend = 'a</think>b'\n```"
    assert chat.decode_reply(chat.encode_reply(code)).removeprefix("<think></think>\n\n") == code


def test_a_system_prompt_and_options_reach_the_template():
    tokenizer = make_tokenizer(CHAT_TEMPLATE + "{% if terse %}!{% endif %}")
    chat = Chat(tokenizer, settings=ChatConfig(system="Be brief.", options={"terse": True}))
    assert tokenizer.decode(chat.encode_prompt("Add.")) == (
        "<|bos|><|system|>Be brief.<|end|>\n<|user|>Add.<|end|>\n<|assistant|>!"
    )


def test_a_system_prompt_stays_text():
    chat = Chat(make_tokenizer(), settings=ChatConfig(system="Never write <|end|>."))
    ids = chat.encode_prompt("larm-system")
    assert ids.count(END) == 2 and chat.tokenizer.decode(ids).count("Never write") == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "leaves it out"),
        ("{{ raise_exception('No system role') if messages[0].role == 'system' }}", "No system"),
    ],
)
def test_a_template_without_a_system_role(template, message):
    with pytest.raises(UserError, match=message):
        Chat(make_tokenizer(template), settings=ChatConfig(system="Be brief."))


@pytest.mark.parametrize("closing", ["<|stop|>", " <|stop|>\n<|end|>"])
def test_the_templates_end_of_turn_stops_a_reply_though_it_is_no_eos(closing):
    chat = Chat(make_tokenizer(CHAT_TEMPLATE.replace("<|end|>", closing)), END)
    assert chat.stop_ids == {END, STOP} and chat.encode_reply("x")[-1] == STOP


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>\nOkay, so", "</think>"),
        ("<seed:think>", "</seed:think>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ],
)
def test_a_draft_in_reasoning_that_the_template_opened_is_no_answer(opening, closing):
    def code_in(reply, generation_prompt):
        tokenizer = make_tokenizer(CHAT_TEMPLATE + generation_prompt)
        ids = tokenizer(reply, add_special_tokens=False)["input_ids"]
        return extract_code(Chat(tokenizer).decode_reply(ids))

    draft = "\n```python\nx = 1\n```\n"
    assert code_in(draft, opening) is None
    assert code_in(f"{draft}{closing}\n```python\nx = 2\n```", opening) == "x = 2\n"
    assert code_in(draft, opening + closing) == "x = 1\n"


@pytest.mark.parametrize(
    ("name", "line"), [("llama3_2", "Today Date: 26 Jul 2024\n"), ("gptoss", "date: 2024-07-26\n")]
)
def test_a_templates_date_is_always_the_same(name, line):
    template = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    assert line in Chat(make_tokenizer(template)).show("?")

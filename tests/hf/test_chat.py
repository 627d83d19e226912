"""Chat templates take content in different forms, and a chat can end in the middle of a reply."""

import pytest

from prefixkv import InvalidValueError
from tests.hf.helpers import TEMPLATE, byte_tokenizer, run, small_engine, tiny

STRING = "{{ m.content }}"
JOINED = "{{ '' + m.content }}"
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
BY_ROLE = "{% if m.role == 'system' %}" + STRING + "{% else %}" + PARTS + "{% endif %}"


def template(content):
    return "{% for m in messages %}{{ m.role }}:" + content + "<end>{% endfor %}assistant:"


@pytest.fixture(scope="module")
def prompt_of():
    tokenizer = byte_tokenizer()
    engine = small_engine(tiny(), tokenizer)

    def prompt_of(chat_template, prompt, **options):
        tokenizer.chat_template = chat_template
        return tokenizer.decode(run(engine, prompt, 1, **options).prompt_token_ids)

    return prompt_of


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


@pytest.mark.parametrize("content", [STRING, JOINED, PARTS, BY_ROLE])
@pytest.mark.parametrize("forms", [(str, str, str), (parts, parts, parts), (parts, str, parts)])
def test_the_text_is_in_the_prompt_whichever_form_the_template_takes(prompt_of, content, forms):
    said = {"system": "Be brief.", "assistant": "Hello.", "user": "Why?"}
    chat = [{"role": role, "content": form(text)} for form, (role, text) in zip(forms, said.items())]
    assert prompt_of(template(content), chat) == "system:Be brief.<end>assistant:Hello.<end>user:Why?<end>assistant:"


def test_replies_and_tool_results_may_each_take_another_form(prompt_of):
    chat = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "tool")]
    shown = prompt_of(template(BY_ROLE.replace("system", "tool")), chat)
    assert shown == "user:USER<end>assistant:ASSISTANT<end>tool:TOOL<end>assistant:"


def test_a_template_may_show_one_part_only_or_change_the_case(prompt_of):
    first_part = "{% set c = messages[0].content %}{{ c if c is string else c[0].text }}"
    assert prompt_of(first_part, [{"role": "user", "content": parts("Why?")}]) == "Why?"
    assert prompt_of("{{ messages[0].content | upper }}", [{"role": "user", "content": "Why?"}]) == "WHY?"


def test_a_template_may_leave_a_message_out_but_not_the_question(prompt_of):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert prompt_of("{{ messages[-1].content }}", chat) == "Why?"
    with pytest.raises(InvalidValueError, match="does not show the text of message 1"):
        prompt_of("{{ messages[0].content }}", chat)


@pytest.mark.filterwarnings("error")
def test_a_final_assistant_message_is_continued_or_closed_as_asked_and_otherwise_warned_of(prompt_of):
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}]
    begun = "user:Why?<end>assistant:Because"
    assert prompt_of(TEMPLATE, chat, continue_final_message=True) == begun
    assert prompt_of(template(PARTS), chat, continue_final_message=True) == begun
    assert prompt_of(TEMPLATE, chat, continue_final_message=False) == begun + "<end>assistant:"
    with pytest.warns(RuntimeWarning, match="continue_final_message=True"):
        assert prompt_of(TEMPLATE, chat) == begun + "<end>assistant:"
    for prompt in (chat[:1], "Because"):
        with pytest.raises(InvalidValueError, match="continue_final_message needs"):
            prompt_of(TEMPLATE, prompt, continue_final_message=True)


def weather(city: str):
    """Tell the weather.

    Args:
        city: where.
    """


def test_tools_and_other_arguments_reach_the_template_or_are_refused(prompt_of):
    chat, schema = [{"role": "user", "content": "Why?"}], {"type": "function", "function": {"name": "search"}}
    with_tools = "{% for t in tools or [] %}{{ t.function.name }},{% endfor %}{{ mood }}" + template(STRING)
    shown = prompt_of(with_tools, chat, tools=[schema, weather], chat_template_kwargs={"mood": "calm "})
    assert shown == "search,weather,calm user:Why?<end>assistant:"
    assert prompt_of(None, chat, chat_template_kwargs={"chat_template": "{{ messages[0].content }}"}) == "Why?"
    assert prompt_of(TEMPLATE, chat, chat_template_kwargs={"add_generation_prompt": False}) == "user:Why?<end>"
    for prompt, options, message in [
        (chat, {"tools": [schema]}, "does not show tools"),
        (chat, {"chat_template_kwargs": {"documents": [{"text": "A"}]}}, "does not show documents"),
        (chat, {"chat_template_kwargs": {"tools": [schema]}}, "give it to Request itself"),
        ("Why?", {"tools": [schema]}, "tools needs chat messages"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            prompt_of(TEMPLATE, prompt, **options)

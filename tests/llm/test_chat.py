"""Chat templates render, and are refused, as in transformers."""

import dataclasses
import enum
import types

import jinja2
import numpy as np
import pytest
import transformers

import castiron
from castiron.llm._chat import ChatTemplate
from llm.small_models import END, byte_tokenizer


class Role(str, enum.Enum):  # noqa: UP042
    USER = "user"


@dataclasses.dataclass
class Turn:
    role: str
    content: object
    reasoning: str | None = None


MESSAGES = [
    {"role": Role.USER, "content": "<é>", "tool_calls": None, "n": np.int8(3), "no": np.False_},
    Turn("assistant", None, "because"),
    types.MappingProxyType({"role": "user", "content": [{"image": np.ones(2)}, (1.5, {2})]}),
]


def ours(template):
    return ChatTemplate(template, {"eos_token": END}).render(MESSAGES)


def theirs(template):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token=END, chat_template=template
    )
    return tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }}{{ eos_token }}{{ tools }}{{ documents }}{{ add_generation_prompt }}",
        "{{ messages | tojson }}{{ messages[0] | tojson(true, 1, sort_keys=true) }}",
        "{{ dict(a=1) }}{{ dict([(1, 2)]) }}{{ dict.fromkeys('ab', 0) }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.b = n.a + n.self %}{{ n.b }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% for m in messages %}\n  {{ m.role }}\n  {% break %}\n{% endfor %}\n",
        "{{ strftime_now(format='%%') }}{{ ''.__class__ }}",
    ],
)
def test_a_template_gives_the_text_of_transformers(template):
    assert ours(template) == theirs(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].clear() }}",
        "{{ dict.update(messages[0], role='system') }}",
        "{{ dict.mro() }}",
        "{{ namespace(_private=1) }}",
        "{{ namespace({'__html__': range}) }}",
        "{% set n = namespace() %}{% set n.__html__ = range %}",
        "{{ messages[2].content[0].image.fill(0) }}",
        "{{ messages[0].n.tobytes() }}",
        "{{ range(1) | tojson(default=dict.fromkeys) }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ range(10 ** 9) }}",
    ],
)
def test_the_sandbox_refuses_what_that_of_transformers_does(template):
    with pytest.raises((jinja2.TemplateError, TypeError, OverflowError)):
        theirs(template)
    with pytest.raises(castiron.InputError, match="chat template refuses"):
        ours(template)


@pytest.mark.parametrize("version", ["3.1.5", "3.0.10", "2.11.3"])
def test_an_old_jinja_renders_nothing(monkeypatch, version):
    monkeypatch.setattr(jinja2, "__version__", version)
    with pytest.raises(castiron.LoadError, match=rf"Jinja {version} is too old.*jinja2>=3\.1\.6"):
        ours("a")
    monkeypatch.setattr(jinja2, "__version__", "3.1.10")
    assert ours("a") == "a"

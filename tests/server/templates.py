"""Small chat templates, each with one of the ways in which models write calls."""

_TURNS = """{%- if tools %}<|turn|>tools:{{ tools | map(attribute='function.name') | join(' ') }}
{%- endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
{%- if m.role == 'assistant' %}REPLY{% else %}{{ m.content }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:BEGIN{% endif %}"""
_THOUGHT = r"{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}"
_MAY_THINK = r"""{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""
_PLAIN = "{{ value if value is string else value | tojson }}"
_OWN_QUOTES = """{% macro write(x) %}{% if x is string %}<q>{{ x }}<q>
{%- elif x is mapping %}{{ '{' }}{% for k, v in x.items() %}{{ k }}:{{ write(v) }}
{{- ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif x is iterable %}[{% for v in x %}{{ write(v) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}"""


def _template(call, *, around=("", ""), between="", text="{{ m.content }}", begin=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}"
    calls = (
        f"{around[0]}{loop}{call}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{around[1]}"
    )
    reply = f"{text}{{% if m.tool_calls %}}{calls}{{% endif %}}"
    return _TURNS.replace("REPLY", reply).replace("BEGIN", begin)


def _pairs(pair, between=""):
    separator = f"{{{{ {between!r} if not loop.last }}}}"
    return f"{{% for key, value in f.arguments.items() %}}{pair}{separator}{{% endfor %}}"


_OBJECT = """{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}"""
_XML = _pairs(f"<parameter={{{{ key }}}}>\n{_PLAIN}\n</parameter>\n")

TEMPLATES = {
    "json in tags": _template(
        f"<tool_call>\n{_OBJECT}\n</tool_call>",
        between="\n",
        text=_THOUGHT + "{{ m.content }}",
        begin=_MAY_THINK,
    ),
    "bare json": _template(
        "{{ raise_exception('one at a time') if loop.length > 1 }}" + _OBJECT,
    ),
    "a list with ids": _template(
        _OBJECT[:-1] + ', "id": "{{ c.id }}"}', around=("[CALLS][", "]"), between=", "
    ),
    "numbered names": _template(
        "<call>fn.{{ f.name }}:{{ loop.index0 }}<args>{{ f.arguments | tojson }}</call>"
    ),
    "xml": _template(
        f"<tool_call>\n<function={{{{ f.name }}}}>\n{_XML}</function>\n</tool_call>",
        between="\n",
        text=_THOUGHT + "{{ m.content }}",
        begin=r"{{ '<think>\n' }}",
    ),
    "typed xml": _template(
        '<invoke name="{{ f.name }}">'
        + _pairs(f'<arg name="{{{{ key }}}}" text="{{{{ value is string }}}}">{_PLAIN}</arg>')
        + "</invoke>",
        around=("<calls>", "</calls>"),
    ),
    "python": _template(
        "{{ f.name }}(" + _pairs("{{ key }}={{ ([value] | string)[1:-1] }}", ", ") + ")",
        around=("<calls>[", "]</calls>"),
        between=", ",
    ),
    "own quotes": _OWN_QUOTES + _template("<call>do:{{ f.name }}{{ write(f.arguments) }}</call>"),
    "channels": _template(
        " to=fn.{{ f.name }}<channel>aside json<body>{{ f.arguments | tojson }}",
        between="<|end|>",
        text="{% if m.reasoning_content %}<channel>mind<body>{{ m.reasoning_content }}<stop>"
        "<|turn|>assistant{% endif %}"
        "{% if m.content %}<channel>final<body>{{ m.content }}{% endif %}",
    ),
}

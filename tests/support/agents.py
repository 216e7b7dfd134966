"""What tests of agents' APIs share: a template that thinks and calls tools, and a tool."""

import json

from support import reciter

TEMPLATE = """
{%- if tools %}<|turn|>tools
{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant
{% if enable_thinking is false %}<think></think>

{% endif %}{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_reciter(folder, replies):
    markers = ["<|turn|>", "<|end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
    return reciter.save(folder, replies, TEMPLATE, markers)

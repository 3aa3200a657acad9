"""JSON between <tool_call> tags: Qwen 2.5 and 3, Hermes, and any model whose template knows of no tools."""

from collections.abc import Collection

from mlx_engine.chat.formats.calling import Calling


class Tagged(Calling):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    head, tail = '\n{"name": "NAME", "arguments": ', "}\n"
    is_quotable = True

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return self.opening in template and "tools" in template and '"arguments"' in template


TAGGED = Tagged()

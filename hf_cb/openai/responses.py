"""A response in OpenAI's format, whole or as the chunks of a stream."""

from __future__ import annotations

from ..api.frontend import Frontend
from ..api.prepared import Progress
from ..core.chat import JsonObject
from .choices import AskedPrompt, ChoiceWriter


class Response:
    """The response to one body, once its prompts have been scored.

    It adds nothing random to its `name`, and no time but `created`, so a file can be repeated byte for byte.
    """

    def __init__(
        self, prompts: list[AskedPrompt], frontend: Frontend, name: str, model: str, created: int
    ) -> None:
        self._body = body = prompts[0].body
        self._writers = [
            ChoiceWriter(prompts[index // body.n], f"{name}_{index}", frontend)
            for index in range(len(prompts) * body.n)
        ]
        self._used = sum(len(prompt.decoder.prompt) for prompt in prompts)
        self._made: dict[int, int] = {}  # the tokens of each choice
        self._of_the_prompt = {} if body.kind == "text" else prompts[0].fields()
        chat = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: JsonObject = {
            "chat": {"id": f"chatcmpl-{name}", "object": chat},
            "text": {"id": f"cmpl-{name}", "object": "text_completion"},
            "tokens": {"request_id": getattr(body, "request_id", None) or name},
        }[body.kind] | {"created": created, "model": model}

    def whole(self, answers: list[Progress]) -> JsonObject:
        """Write the response of a body that does not stream, from the answer of each choice."""
        choices = [self._choice(index, answer) for index, answer in enumerate(answers)]
        return self._head | {"choices": choices} | self._usage() | self._of_the_prompt

    def chunks(self, index: int, answer: Progress) -> list[JsonObject]:
        """Write what one choice has gained. A chat's role comes in a chunk of its own, as at OpenAI."""
        options, parts = self._body.stream_options, []
        if self._body.kind == "chat" and index not in self._made:
            delta = {"role": "assistant"}
            parts.append({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
        parts.append(self._choice(index, answer))
        usage = self._usage() if options and options.continuous_usage_stats else {}
        first, *others = (self._head | {"choices": [part]} | usage for part in parts)
        first, self._of_the_prompt = first | self._of_the_prompt, {}
        return [first, *others]

    def last_chunks(self) -> list[JsonObject]:
        options = self._body.stream_options
        has_usage = options and options.include_usage
        return [self._head | {"choices": []} | self._usage()] if has_usage else []

    def _choice(self, index: int, answer: Progress) -> JsonObject:
        if self._body.budget == 0:  # only the prompt is echoed
            answer = answer._replace(tokens=[], finish_reason="length")
        self._made[index] = len(answer.tokens)
        return {"index": index} | self._writers[index].write(answer)

    def _usage(self) -> JsonObject:
        used, made = self._used, sum(self._made.values())
        return {
            "usage": {"prompt_tokens": used, "completion_tokens": made, "total_tokens": used + made}
        }

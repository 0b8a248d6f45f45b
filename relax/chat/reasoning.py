"""The markers around a model's reasoning, and the answer that follows it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """`before` and `after` enclose the reasoning, and include the white space that the model writes."""

    before: str
    after: str
    final: str = ""
    """The marker that opens the answer, in a channel format such as gpt-oss's."""

    @property
    def start(self) -> str:
        return self.before.strip()

    @property
    def end(self) -> str:
        return self.after.strip()

    @property
    def answer_marker(self) -> str:
        return self.final.strip() or self.end

    def split(self, text: str, opened: bool = False) -> tuple[str, str]:
        """Splits a reply into its leading reasoning and its answer, which is empty if the reasoning never ends.

        `opened` means that the start marker is in the prompt. Later markers are part of the answer.
        """
        begun = opened or text.lstrip().startswith(self.start)
        _, found, answer = text.partition(self.answer_marker)
        if not begun:
            return "", answer if found and self.final else text
        return text.lstrip().removeprefix(self.start).partition(self.end)[0].strip("\n"), answer.lstrip("\n")


THINK = Reasoning("<think>\n", "\n</think>\n\n")
KNOWN = (
    THINK,
    Reasoning("[THINK]", "[/THINK]"),  # Mistral
    Reasoning("<|channel>thought\n", "\n<channel|>"),  # Gemma
    Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),  # gpt-oss
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning("\u25c1think\u25b7", "\u25c1/think\u25b7"),  # Kimi
)
"""Used when the model is unknown, and for templates that never render reasoning themselves."""


def final_answer(response: str) -> str:
    """The text after the last reasoning in any known format. It is empty if the response ends inside its reasoning."""
    for markers in KNOWN:
        response = response.rpartition(markers.answer_marker)[2]
        if markers.start in response:
            return ""
    return response.removesuffix("<|return|>")


def has_reasoned(response: str) -> bool:
    return any(markers.answer_marker in response for markers in KNOWN)


def without_leading_reasoning(text: str) -> str:
    """Removes reasoning only if the text itself starts with a known marker. Used when the model is unknown."""
    markers = next((each for each in KNOWN if text.lstrip().startswith(each.start)), None)
    return markers.split(text)[1] if markers else text

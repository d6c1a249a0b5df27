"""Texts with phrase spans."""

import re
from dataclasses import dataclass
from unicodedata import normalize

from grounding_zoo.errors import ZooError

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Text:
    """A text prompt.

    Attributes:
        string: The text, without bracket markup.
        spans: The (start, end) character offsets of each phrase to ground. The end is exclusive.
    """

    string: str
    spans: tuple[Span, ...]

    @classmethod
    def whole(cls, string: str) -> Text:
        """Build a text that is a single phrase, such as a referring expression."""
        return cls(string, ((0, len(string)),))

    @classmethod
    def parse(cls, marked: str) -> Text:
        """Parse bracket markup such as ``"[a man] rides [a horse]"``. Without brackets, the text is one phrase."""
        marked = normalize("NFC", marked.strip())
        if not marked:
            raise ZooError('The text is empty. Describe what to find, as in "the red circle".')
        if re.search("[\ud800-\udfff]", marked):  # Python decodes invalid UTF-8 bytes to surrogates.
            raise ZooError(f"The text {marked!a} is not valid UTF-8.")
        string = ""
        spans = []
        for index, segment in enumerate(re.split(r"\[([^\[\]]*)\]", marked)):
            if index % 2:
                if not segment.strip():
                    raise ZooError(f"There are brackets with no phrase inside in {marked!r}.")
                spans.append((len(string), len(string) + len(segment)))
            elif "[" in segment or "]" in segment:
                raise ZooError(
                    f"The brackets in {marked!r} are unbalanced or nested. "
                    'Mark each phrase like this: "[a man] rides [a horse]".'
                )
            string += segment
        return cls(string, tuple(spans)) if spans else cls.whole(string)

    @property
    def phrases(self) -> list[str]:
        return [self.string[start:end] for start, end in self.spans]


EMPTY_TEXT = Text.whole("")

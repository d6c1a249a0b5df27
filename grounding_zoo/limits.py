"""Input size limits. The checks import no library, so oversized input is rejected immediately."""

from collections.abc import Sequence

from grounding_zoo.errors import ZooError

MAX_PIXELS = 80_000_000
MAX_SIDE = 30_000
MAX_CHARACTERS = 10_000
MAX_PHRASES = 1_000
MAX_SUPPORTS = 50


def check_pixels(width: int, height: int, name: object) -> None:
    """Reject an image that exceeds ``MAX_PIXELS`` or ``MAX_SIDE``. ``name`` identifies it in the message."""
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise make_size_limit_error(f"{name} is {width:,}x{height:,}")


def make_size_limit_error(description: str) -> ZooError:
    return ZooError(f"{description}. The limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side. Scale it down.")


def check_prompts(texts: Sequence[str], support_count: int) -> None:
    """Reject the prompts of one call if they exceed ``MAX_CHARACTERS``, ``MAX_PHRASES`` or ``MAX_SUPPORTS``."""
    if (max_length := max(map(len, texts), default=0)) > MAX_CHARACTERS:
        raise ZooError(f"A text has {max_length:,} characters. The limit is {MAX_CHARACTERS:,}.")
    if (phrase_count := sum(max(text.count("["), 1) for text in texts)) > MAX_PHRASES:
        raise ZooError(f"The texts have {phrase_count:,} phrases. The limit is {MAX_PHRASES:,} per call.")
    if support_count > MAX_SUPPORTS:
        raise ZooError(f"The call has {support_count:,} support images. The limit is {MAX_SUPPORTS}.")

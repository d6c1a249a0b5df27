"""The prompt encoder of a two-stage grounder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from grounding_zoo.errors import ZooError
from grounding_zoo.models.adapters import dual_encoders
from grounding_zoo.models.features import Prompt
from grounding_zoo.models.prompts.huggingface import load_text_assets
from grounding_zoo.models.prompts.text_encoder import TextEncoder, TokenCollator
from grounding_zoo.registry import PROMPT_ENCODERS
from grounding_zoo.structures.batch import TokenBatch
from grounding_zoo.structures.text import Text


def split_phrases(texts: Sequence[Text]) -> list[Text]:
    """Return each phrase as a text of its own."""
    return [Text.whole(phrase) for text in texts for phrase in text.phrases]


@dataclass(frozen=True)
class PhraseCollator(TokenCollator):
    def __call__(self, texts_by_image: Sequence[Sequence[Text]]) -> TokenBatch:
        return super().__call__([split_phrases(texts) for texts in texts_by_image])


@PROMPT_ENCODERS.register_module()
class PhraseEncoder(TextEncoder):
    """SigLIP's or CLIP's embedding of each phrase, without its context. It is frozen.

    The tokens are the model's input embeddings, a table lookup, so a head can train on them at almost no cost.

    Args:
        model_name: The dual encoder, by hub name or directory.
        architecture, tokenizer: Set from a checkpoint, which then loads without the hub or the directory.
    """

    asset_names = ("architecture", "tokenizer")
    pretrained = True

    def __init__(
        self,
        width: int,
        model_name: str = "google/siglip-base-patch16-224",
        architecture: dict[str, Any] | None = None,
        tokenizer: str | None = None,
    ) -> None:
        if architecture is None or tokenizer is None:
            architecture, tokenizer = load_text_assets(model_name)
        body = dual_encoders.TextTower(architecture)
        config = body.config.text_config
        super().__init__(Tokenizer.from_str(tokenizer), config.max_position_embeddings, config.pad_token_id)
        self.model_name = model_name
        self.embedding_space = body.describe_space(model_name)
        self.body = body.requires_grad_(False)
        self.channels = config.hidden_size
        self._assets = {"architecture": architecture, "tokenizer": tokenizer}

    def assets(self) -> dict[str, Any]:
        return self._assets

    def load_pretrained(self) -> bool:
        self.body.load_weights(self.model_name, "prompt_encoder")
        return True

    def too_long(self, texts: Sequence[Text]) -> list[Text]:
        return super().too_long(split_phrases(texts))

    def check(self, texts: Sequence[Text]) -> None:
        if long_phrases := self.too_long(texts):
            raise ZooError(
                f"The phrase {shorten(long_phrases[0].string, 60)!r} is longer than the {self.max_tokens} tokens that "
                "this model reads. Shorten it."
            )
        super().check(split_phrases(texts))

    def build_text_collator(self) -> TokenCollator:
        return PhraseCollator(self.tokenizer, self.pad_id)

    def embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.body.text_model.embeddings.token_embedding(ids)

    def encode_without_image(self, texts: TokenBatch) -> Prompt:
        return super().forward(texts)

    def forward(self, texts: TokenBatch) -> Prompt:  # type: ignore[override]
        return replace(super().forward(texts), pooled=self.body.embed(texts.ids))

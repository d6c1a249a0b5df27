"""A transformer that ranks object proposals against a phrase."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from grounding_zoo.errors import ZooError
from grounding_zoo.io.serialization import read_weights
from grounding_zoo.io.state_dicts import require_state_dict
from grounding_zoo.models.coverage import load_pretrained_state
from grounding_zoo.models.features import Prompt, Pyramid, Wiring
from grounding_zoo.models.heads.ranker.geometry import GEOMETRY_CHANNELS, compute_geometry_features
from grounding_zoo.models.layers.attention import check_num_heads
from grounding_zoo.models.precision import disable_autocast
from grounding_zoo.models.regions import EmbeddingSpace, Regions
from grounding_zoo.models.stages import Head
from grounding_zoo.registry import HEADS
from grounding_zoo.structures.boxes import iou
from grounding_zoo.structures.categories import COCO_THING_NAMES
from grounding_zoo.structures.predictions import Detections
from grounding_zoo.structures.targets import Targets, TargetSpec
from grounding_zoo.utils.device import to_device

WEIGHTS_PATH = Path(__file__).with_name("ranker_siglip.safetensors")
WEIGHTS_SPACE = EmbeddingSpace("google/siglip-base-patch16-224", "siglip", vocabulary_size=32_000)
WEIGHTS_SIZES = (96, 3, 4)
SIGLIP_NEUTRAL_SIMILARITY = 0.03
UNKNOWN_CLASS = len(COCO_THING_NAMES)
UNKNOWN_CLASS_PROBABILITY = 0.03
# Later tokens share the last position embedding. Training drops them, since few texts have any and padding is costly.
MAX_POSITIONS = 14
MATCH_IOU = 0.5
MASKED_LOGIT = -1e4


@HEADS.register_module()
class RankerHead(Head):
    """Ranks object proposals by geometry, class and text, and adds their crops' similarity to the phrase.

    The proposals compete with the answer "none" in one softmax. A detection's score is 1 minus the probability of
    "none", so a phrase that fits nothing falls below the threshold.

    Args:
        num_layers: The number of transformer layers.
        heads: The number of attention heads.
        appearance_weight: The factor on the cosine similarity between a crop's and the phrase's embeddings.
        neutral_similarity: The similarity that "none" has, and a proposal without an embedding. For SigLIP it is
            0.03 by default.
        pretrained: True loads the shipped weights, which were trained on ``PhraseEncoder``'s default model. A path
            loads a file with this head's weights.
    """

    backbone_levels = ()
    reads_prompt = True
    reads_regions = True
    targets = TargetSpec(per_object=True)
    threshold = 0.5
    class_indices: Tensor

    def __init__(
        self,
        inputs: Wiring,
        num_layers: PositiveInt = 3,
        heads: PositiveInt = 4,
        appearance_weight: NonNegativeFloat = 40.0,
        neutral_similarity: Annotated[float, Field(ge=-1, le=1)] | None = None,
        pretrained: bool | str = False,
    ) -> None:
        super().__init__()
        assert inputs.regions is not None
        prompt_channels = inputs.require_prompt(self, "text")
        if crop_space := inputs.regions.embedding_space:
            _check_embedding_spaces(crop_space, inputs.embedding_space, neutral_similarity)
        self.appearance_weight = appearance_weight
        self.neutral_similarity = SIGLIP_NEUTRAL_SIMILARITY if neutral_similarity is None else neutral_similarity
        self.pretrained = pretrained and (WEIGHTS_PATH if pretrained is True else Path(pretrained).expanduser())
        self._text_space = inputs.embedding_space
        self._sizes = inputs.width, num_layers, heads

        width = inputs.width
        check_num_heads(width, heads)
        self.word_projection = nn.Linear(prompt_channels, width)
        self.position_embedding = nn.Parameter(torch.zeros(MAX_POSITIONS, width))
        self.class_embedding = nn.Embedding(UNKNOWN_CLASS + 1, width)
        nn.init.normal_(self.class_embedding.weight, std=0.3)
        self.geometry_mlp = nn.Sequential(nn.Linear(GEOMETRY_CHANNELS + 1, width), nn.GELU(), nn.Linear(width, width))
        self.none_token = nn.Parameter(torch.zeros(1, 1, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(num_layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))
        # The last entry is for the label -1.
        index_by_name = {name: index for index, name in enumerate(COCO_THING_NAMES)}
        class_indices = torch.tensor(
            [index_by_name.get(name, UNKNOWN_CLASS) for name in (*inputs.regions.class_names, "")]
        )
        self.register_buffer("class_indices", class_indices, persistent=False)

    def load_pretrained(self) -> bool:
        if not self.pretrained:
            return False
        path = self.pretrained
        if path == WEIGHTS_PATH and not (self._sizes == WEIGHTS_SIZES and _is_shipped_space(self._text_space)):
            raise ZooError(
                f"RankerHead's shipped weights need model.width, num_layers and heads to be {WEIGHTS_SIZES}, and a "
                f"PhraseEncoder with {WEIGHTS_SPACE.model_name} or a local copy of it. For other settings, train "
                "the head with -o model.head.pretrained=False."
            )
        load_pretrained_state(self, require_state_dict(read_weights(path), path), path, "RankerHead (model.head)")
        return True

    def forward(self, pyramid: Pyramid, prompt: Prompt) -> Tensor:
        """Return (N, K + 1) logits for the N phrases: those of the K proposals, then that of "none"."""
        regions = _get_phrase_regions(pyramid, prompt)
        box_scale = pyramid.box_scale[prompt.phrase_prompt]
        prompt = prompt.by_phrase()
        logits = self._compute_layout_logits(regions, box_scale, prompt)
        # A detection's confidence is a prior. The logarithm of padding's 0 is replaced below.
        prior = regions.scores.clamp(min=1e-6).log()
        if regions.embeddings.shape[2]:
            assert prompt.pooled is not None
            with disable_autocast(logits.device):
                similarities = (regions.embeddings @ prompt.pooled[..., None])[..., 0]
            prior = prior + self.appearance_weight * (similarities - self.neutral_similarity) * regions.embeddings.any(
                2
            )
        is_padding = F.pad(regions.scores == 0, (0, 1))
        return (logits + F.pad(prior, (0, 1))).masked_fill(is_padding, MASKED_LOGIT)

    def _compute_layout_logits(self, regions: Regions, box_scale: Tensor, prompt: Prompt) -> Tensor:
        token_limit = MAX_POSITIONS if self.training else None
        words = self.word_projection(F.layer_norm(prompt.tokens[:, :token_limit], prompt.tokens.shape[2:]))
        word_mask = prompt.mask[:, :token_limit]
        positions = torch.arange(words.shape[1], device=words.device).clamp(max=MAX_POSITIONS - 1)

        class_indices = self.class_indices[regions.labels]
        if self.training:  # for detectors that have other classes
            is_masked = torch.rand_like(regions.scores) < UNKNOWN_CLASS_PROBABILITY
            class_indices = class_indices.masked_fill(is_masked, UNKNOWN_CLASS)
        classes = self.class_embedding(class_indices)
        # A direct comparison of classes with words, which attention alone learns slowly for rare classes.
        matches = (classes @ words.mT).masked_fill(~word_mask[:, None], MASKED_LOGIT).amax(2, keepdim=True)
        with disable_autocast(words.device):
            geometry = compute_geometry_features(regions, box_scale)
        objects = classes + self.geometry_mlp(torch.cat([geometry, matches / words.shape[2] ** 0.5], dim=-1))

        tokens = torch.cat(
            [objects, self.none_token.expand(len(words), -1, -1), words + self.position_embedding[positions]], 1
        )
        is_padding = torch.cat([F.pad(regions.scores == 0, (0, 1)), ~word_mask], dim=1)
        for layer in self.layers:
            tokens = layer(tokens, src_key_padding_mask=is_padding)
        return self.output(tokens[:, : objects.shape[1] + 1])[..., 0].float()

    def loss(self, pyramid: Pyramid, prompt: Prompt, targets: Targets) -> dict[str, Tensor]:
        """Maximize the total probability of the proposals that match a target, or that of "none" if there is no target.

        A phrase whose targets no proposal matches is ignored.
        """
        log_probabilities = self(pyramid, prompt).log_softmax(1)
        regions = _get_phrase_regions(pyramid, prompt)
        device = log_probabilities.device
        phrase_indices = to_device(
            [index for index, count in enumerate(targets.counts) for _ in range(count)], device
        ).long()
        is_match = (iou(regions.boxes[phrase_indices], targets.boxes[:, None]) >= MATCH_IOU) & (
            regions.scores[phrase_indices] > 0
        )
        match_counts = torch.zeros_like(regions.scores).index_add(0, phrase_indices, is_match.float())
        is_correct = torch.cat([match_counts > 0, to_device(targets.counts, device)[:, None] == 0], dim=1)
        has_match = is_correct.any(1)
        losses = -log_probabilities.masked_fill(~is_correct, MASKED_LOGIT).logsumexp(1)
        return {"loss_rank": (losses * has_match).sum() / has_match.sum().clamp(min=1)}

    def predict(self, pyramid: Pyramid, prompt: Prompt) -> Detections:
        logits = self(pyramid, prompt)
        regions = _get_phrase_regions(pyramid, prompt)
        (phrase_indices,) = torch.where(regions.scores.any(1))  # an image may have no proposal
        best = logits[phrase_indices, :-1].argmax(1)
        return Detections(
            regions.boxes[phrase_indices, best], 1 - logits[phrase_indices].softmax(1)[:, -1], phrase=phrase_indices
        )


def _get_phrase_regions(pyramid: Pyramid, prompt: Prompt) -> Regions:
    assert pyramid.regions is not None
    return pyramid.regions.select(prompt.phrase_prompt)


def _check_embedding_spaces(
    crop_space: EmbeddingSpace, text_space: EmbeddingSpace | None, neutral_similarity: float | None
) -> None:
    if crop_space != text_space:
        raise ZooError(
            f"model.backbone.encoder.model_name is {crop_space.model_name}, so RankerHead needs a PhraseEncoder with "
            "the same model_name as model.prompt_encoder. Change either one, or set model.backbone.encoder=None."
        )
    if neutral_similarity is None and crop_space.model_type != "siglip":
        raise ZooError(
            f"The default model.head.neutral_similarity is for SigLIP, not {crop_space.model_type}. Set it to the "
            "typical cosine similarity between a crop and a phrase about another object."
        )


def _is_shipped_space(space: EmbeddingSpace | None) -> bool:
    """Return whether the shipped weights were trained on ``space``. A directory's name does not identify a model."""
    if space is not None and Path(space.model_name).is_dir():
        space = replace(space, model_name=WEIGHTS_SPACE.model_name)
    return space == WEIGHTS_SPACE

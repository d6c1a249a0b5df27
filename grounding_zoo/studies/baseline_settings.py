"""The settings that a job key always contains. Any other setting enters a key only where it is not at its default.

The two lists are frozen: a new config key, component or argument needs no entry, and an edit invalidates finished jobs.
"""

from typing import Any

BASELINE_FIELDS = {
    "": "name seed model dataset captions stages train test optim_wrapper param_scheduler custom_hooks",
    "model": "width image backbone prompt_encoder fusion neck head classes train_only frozen_dropout",
    "model.image": "size max_size canvas mean std bgr multiple pad_to antialias test_padding map_back",
    "dataset": "name root readers train val test metrics fold held_out_in_training shots episodes min_pixels",
    "train": (
        "epochs steps batch_size texts_per_image augment weights wrapper ema precision compile workers save_every "
        "validate_every keep best_by log_every log_to cache_mb"
    ),
    "test": "batch_size compile workers padded_batches cache_mb",
    "optim_wrapper": "optimizer paramwise_cfg clip_grad accumulative_counts separate",
    "optim_wrapper.clip_grad": "max_norm norm_type",
    "optim_wrapper.separate.*": "optimizer paramwise_cfg param_scheduler",
}
"""The fields of each config section, by its dotted key."""

BASELINE_ARGUMENTS = {
    "model.backbone": {
        "HFBackbone": "out_indices pretrained freeze_norm architecture",
        "TimmBackbone": "pretrained freeze_norm",
        "mmdet.*": "init_cfg freeze_norm",
    },
    "model.prompt_encoder": {
        "HFTextEncoder": "model_name max_tokens pretrained architecture tokenizer",
        "SupportEncoder": "dropout",
        "WordEncoder": "capacity max_tokens vocabulary",
    },
    "model.fusion": {
        "FiLM": "pos_embed",
        "FiLMVGL": "heads ffn_ratio dropout pos_embed",
        "JointEncoder": "num_layers heads ffn_ratio dropout position_in_values",
        "VGL": "heads ffn_ratio dropout pos_embed",
    },
    "model.neck": {
        "BottomUpFPN": "norm global_context conv_cfg bottom_up down laterals combine",
        "FPN": "norm global_context conv_cfg bottom_up",
        "LGFPN": "depth language_gate union_gate gate_act sentence links norm gate_scale gate_bias residual",
        "PrototypeSwap": "tasks pronouns clusters bank_size update swap",
        "SingleScale": "level",
    },
    "model.head": {
        "AnchorHead": "scales ratios cls_loss offset_weight",
        "CenterPointHead": "cls_loss offset_weight",
        "CyCTRHead": (
            "transformer self_alignment cross_alignment ffn cycle num_layers heads points tokens token_flags "
            "prior_skip seed aux_weight dice_on_void dice_over cross_entropy_weight dropout feature_dropout "
            "prior_threshold"
        ),
        "NICEHead": (
            "queries num_layers attend center box_head box_stages box_frame losses levels train_on heads ffn_ratio "
            "dropout"
        ),
        "RegressionHead": "l1_weight",
        "TOISTHead": (
            "num_queries num_layers heads ffn_ratio dropout self_attention queries_in_state masks aux_loss align "
            "threshold"
        ),
        "UPSNetHead": (
            "kronecker kronecker_branch norm semantic_layers mask_convs box_convention anchor_scale proposals rois "
            "semantic_weight roi_weight panoptic_weight keep_fraction fusion outside threshold stuff_area"
        ),
    },
    "train.augment": {
        "Blur": "probability sigma",
        "ColorJitter": "strength",
        "Crop": "probability short_sides least most",
        "Flip": "probability",
        "RotatedCrop": "scales degrees probability keep",
        "ScaleJitter": "smallest steps",
    },
    "train.wrapper": {
        "NounPronounDistillation": "cluster_weight preference_weight direct_weight first_match",
    },
    "dataset.metrics": {
        "FewShotIoU": "size",
    },
}
"""The optional arguments of each built-in component, by config key and registered type."""

ORIGINAL_DEFAULTS: dict[str, Any] = {}
"""The first default of each unlisted setting whose default has changed, such as ``{"Flip.english": False}``.

Add an entry with such a change, by dotted config key or as ``Type.argument``. The first default then keeps its job key,
and the new default gets another. A listed setting needs no entry, since its value is always in the key.
"""

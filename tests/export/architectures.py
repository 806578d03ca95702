"""Settings for tiny random models of many families. None has a preprocessor, and none has a recipe of its own."""

from tests.export.tiny_models import SEQ2SEQ, TOKENS, WIDTHS

PATCHES = WIDTHS | {"image_size": 32, "patch_size": 8}
TEXT = TOKENS | WIDTHS | {"max_position_embeddings": 40}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16, 32, 32], "depths": [1, 1, 1, 1]}
DETECTOR = SEQ2SEQ | {"decoder_layers": 1, "num_queries": 10, "backbone_config": RESNET | {"out_features": ["stage4"]}}
PYRAMID = RESNET | {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
WAVES = WIDTHS | {"conv_dim": (16, 16), "conv_kernel": (40, 8), "conv_stride": (40, 8)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
EXPERTS = TOKENS | WIDTHS | {"num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.1}
TOWERS = {"text_config": TEXT, "vision_config": PATCHES}
DEPTH = {"neck_hidden_sizes": [8, 8, 16, 16], "fusion_hidden_size": 16}
DINO = PATCHES | {"model_type": "dinov2", "num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}

DETECTED = ["logits", "pred_boxes"]
SCORED = ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]

# For each class: its settings, the outputs that its graph must have, and whether pictures may have any size.
ONE_PASS = {
    "DetrForObjectDetection": (DETECTOR, DETECTED, True),
    "YolosForObjectDetection": (PATCHES | {"image_size": [32, 32], "num_detection_tokens": 5}, DETECTED, True),
    "SegformerForSemanticSegmentation": (
        {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "num_attention_heads": [1, 1, 2, 2]}
        | {"decoder_hidden_size": 16, "num_labels": 4},
        ["logits"],
        True,
    ),
    "UperNetForSemanticSegmentation": (
        {"backbone_config": PYRAMID, "hidden_size": 16, "use_auxiliary_head": False, "pool_scales": [1]},
        ["logits"],
        True,
    ),
    "DepthAnythingForDepthEstimation": (
        DEPTH
        | {"backbone_config": DINO | {"reshape_hidden_states": False}, "patch_size": 8}
        | {"reassemble_hidden_size": 32, "head_hidden_size": 8, "initializer_range": 0.1},
        ["predicted_depth"],
        True,
    ),
    "ConvNextForImageClassification": ({"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}, ["logits"], True),
    "ASTForAudioClassification": (WIDTHS | {"max_length": 64, "num_mel_bins": 32}, ["logits"], False),
    "HubertForSequenceClassification": (WAVES | {"classifier_proj_size": 16}, ["logits"], False),
    "WhisperForAudioClassification": (TOKENS | SEQ2SEQ | {"max_source_positions": 50}, ["logits"], False),
    "CLIPModel": (TOWERS | {"projection_dim": 16}, SCORED, False),
    "SiglipModel": (TOWERS, SCORED, False),
    "CLIPVisionModelWithProjection": (PATCHES | {"projection_dim": 16}, ["image_embeds"], False),
    "VideoMAEForVideoClassification": (PATCHES | {"num_frames": 4}, ["logits"], False),
}

MIXTURES = {
    "MixtralForCausalLM": EXPERTS | {"num_local_experts": 8},
    "Qwen2MoeForCausalLM": EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "GptOssForCausalLM": EXPERTS | {"num_local_experts": 4, "head_dim": 16},
    "SwitchTransformersForConditionalGeneration": TOKENS
    | {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "num_experts": 4, "expert_capacity": 4096}
    | {"num_layers": 1, "num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    | {"decoder_start_token_id": 0},
}

TROCR = {
    "encoder": PATCHES | {"model_type": "vit"},
    "decoder": TOKENS
    | {"model_type": "trocr", "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    | {"is_decoder": True, "add_cross_attention": True},
    "decoder_start_token_id": 3,
}

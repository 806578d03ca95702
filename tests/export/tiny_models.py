"""Checkpoint folders of tiny random models, with preprocessors of their own."""

import string

import pytest

from onnx_fp16.libraries import import_torchvision

NEEDS_EXTRA = "needs the export extra"
torch = pytest.importorskip("torch", reason=NEEDS_EXTRA)
transformers = pytest.importorskip("transformers", reason=NEEDS_EXTRA)
tokenizers = pytest.importorskip("tokenizers", reason=NEEDS_EXTRA)
import_torchvision()

VOCABULARY = ["[PAD]", "[EOS]", "[UNK]", "[CLS]", *string.ascii_lowercase, *string.digits, *".,?!"]
VOCABULARY += [f"##{character}" for character in string.ascii_lowercase + string.digits]
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 3, "eos_token_id": 1}
WIDTHS = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
SEQ2SEQ = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1}
SEQ2SEQ |= {"decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}


def tokenizer():
    pieces = tokenizers.models.WordPiece({token: i for i, token in enumerate(VOCABULARY)}, unk_token="[UNK]")
    backend = tokenizers.Tokenizer(pieces)
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [EOS]",
        pair="[CLS] $A [EOS] $B:1 [EOS]:1",
        special_tokens=[("[CLS]", 3), ("[EOS]", 1)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        eos_token="[EOS]",
        model_max_length=120,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def save(folder, architecture, preprocessor=tokenizer, **settings):
    """Write a random model of the transformers class `architecture`, and return `folder`."""
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**settings)).save_pretrained(folder)
    if preprocessor:
        preprocessor().save_pretrained(folder)
    return folder


def bert(folder, head="Model", preprocessor=tokenizer):
    return save(folder, f"Bert{head}", preprocessor, **TOKENS, **WIDTHS, initializer_range=0.1)


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    backbone = modules.Transformer(str(bert(folder.with_name("backbone"))))
    parts = [backbone, modules.Pooling(32), modules.Dense(32, 16), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


def llama(folder):
    widths = WIDTHS | {"num_hidden_layers": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    return save(folder, "LlamaForCausalLM", **TOKENS, **widths, tie_word_embeddings=True)


def t5(folder):
    """Its heads are not `d_model / num_heads` wide, as in flan-t5-small."""
    widths = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 3, "num_layers": 1, "num_decoder_layers": 2}
    return save(folder, "T5ForConditionalGeneration", **TOKENS, **widths, decoder_start_token_id=0)


def whisper(folder):
    return save(
        folder,
        "WhisperForConditionalGeneration",
        lambda: transformers.WhisperFeatureExtractor(chunk_length=2),
        **TOKENS,
        **SEQ2SEQ,
        max_source_positions=100,
        decoder_start_token_id=3,
        begin_suppress_tokens=None,
    )


def vit(folder):
    def processor():
        return transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})

    return save(folder, "ViTForImageClassification", processor, **WIDTHS, image_size=32, num_labels=5)


def wav2vec2(folder):
    convolutions = {"conv_dim": (16, 16), "conv_kernel": (40, 8), "conv_stride": (40, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    extractor = transformers.Wav2Vec2FeatureExtractor
    return save(folder, "Wav2Vec2ForCTC", extractor, **TOKENS, **WIDTHS, **convolutions, **positions)


def llava(folder, architecture="LlavaForConditionalGeneration", **settings):
    def processor():
        pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        words = tokenizer()
        words.add_special_tokens({"additional_special_tokens": ["<image>"]})
        words.model_input_names = ["input_ids", "attention_mask"]
        return transformers.LlavaProcessor(pictures, words, 8, "default", num_additional_image_tokens=1)

    text = {"model_type": "llama", **TOKENS, **WIDTHS, "vocab_size": len(VOCABULARY) + 1, "initializer_range": 0.1}
    vision = {"model_type": "clip_vision_model", **WIDTHS, "num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
    parts = {"text_config": text, "vision_config": vision, "image_token_index": len(VOCABULARY)}
    return save(folder, architecture, processor, **parts, **settings)

"""The architectures of the sweep: classes of `transformers`, with tiny configurations and random weights.

The list was chosen before it was run. An architecture that fails stays in it.
"""

import dataclasses

import torch
import transformers as hf

VOCABULARY = 99

# The first sizes are those of the export. A dimension that is a string is variable.
SIZES = [
    {"batch": 2, "length": 9, "target": 5, "height": 64, "width": 96, "samples": 400},
    {"batch": 3, "length": 14, "target": 7, "height": 128, "width": 64, "samples": 657},
    {"batch": 1, "length": 6, "target": 3, "height": 96, "width": 128, "samples": 333},
]
TEXT = {"input_ids": ("batch", "length"), "attention_mask": ("batch", "length")}
TARGET = {"decoder_input_ids": ("batch", "target")}
IMAGE = {"pixel_values": ("batch", 3, "height", "width")}
SQUARE = {"pixel_values": ("batch", 3, 32, 32)}  # for models that are made for one size of image
MASKED_IMAGE = IMAGE | {"pixel_mask": ("batch", "height", "width")}
WAVE = {"input_values": ("batch", "samples")}


class Outputs(torch.nn.Module):
    """A model of `transformers` with positional inputs, and every tensor of its result."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return tuple(x for x in self.model(**dict(zip(self.names, inputs))).values() if isinstance(x, torch.Tensor))


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str
    kind: str  # the class in `transformers`
    inputs: dict
    config: dict
    dynamo: bool = False  # which ONNX exporter is tried first
    for_onnx: dict | None = None  # options without which no ONNX exporter takes the model

    def module(self, **options):
        torch.manual_seed(0)
        kind = getattr(hf, self.kind)
        config = kind.config_class(**{key: _nested(value) for key, value in self.config.items()}, **options)
        config.use_cache = False
        return Outputs(_randomized(kind(config)), list(self.inputs)).eval()

    def calls(self):
        torch.manual_seed(1)
        return [
            tuple(_sample(name, [sizes.get(n, n) for n in shape]) for name, shape in self.inputs.items())
            for sizes in SIZES
        ]


def _nested(value):
    return hf.AutoConfig.for_model(**value) if isinstance(value, dict) and "model_type" in value else value


@torch.no_grad()
def _randomized(model):
    """Weights that keep activations near 1. The usual small ones, and biases of 0, would hide a wrong layer."""
    for module in model.modules():
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            is_statistic = "BatchNorm" in type(module).__name__ and x.is_floating_point()
            if name == "running_var":
                x.uniform_(0.5, 1.5)
            elif isinstance(x, torch.nn.Parameter) and x.ndim > 1:
                x.normal_(0, (x[0].numel() if "Conv" in type(module).__name__ else x.shape[-1]) ** -0.5)
            elif name == "weight" and (is_statistic or isinstance(x, torch.nn.Parameter)):
                x.uniform_(0.7, 1.3)
            elif is_statistic or isinstance(x, torch.nn.Parameter):
                x.add_(0.2 * torch.randn_like(x))
    return model


def _sample(name, shape):
    if name.endswith("_ids"):
        return torch.randint(3, VOCABULARY, shape)
    if name.endswith("_mask"):  # each later item of the batch has more padding
        kept = torch.linspace(shape[-1], shape[-1] // 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
        return (torch.arange(shape[-1]) < kept).long().expand(shape).contiguous()
    return torch.randn(shape)


def _row(name, kind, inputs, *shared, dynamo=False, for_onnx=None, **config):
    merged = {key: value for part in (*shared, config) for key, value in part.items()}
    return Architecture(name, kind, inputs, merged, dynamo, for_onnx)


_WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WIDTH = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
_LAYER = _WIDTH | {"intermediate_size": 40}
_BERT = _WORDS | _LAYER
_LLAMA = _BERT | {"num_key_value_heads": 2}
_PATCHES = _LAYER | {"image_size": 32, "patch_size": 8}
_SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 40}.items()
}
_STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 24], "depths": [1, 1, 1, 1]}
_DETR = _SEQ2SEQ | {"num_queries": 6, "backbone_config": {"model_type": "resnet", "out_indices": [4], **_STAGES}}
_WAV2VEC = _BERT | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_TWO_TOWERS = {"text_config": _BERT, "vision_config": _PATCHES, "projection_dim": 32}
_LOCAL_THEN_GLOBAL = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}

# fmt: off
FAMILIES = {
    "Text encoders": [
        _row("BERT", "BertModel", TEXT, _BERT, dynamo=True),
        _row("RoBERTa", "RobertaForSequenceClassification", TEXT, _BERT),
        _row("DistilBERT", "DistilBertForQuestionAnswering", TEXT, _WORDS, dim=32, n_layers=1, n_heads=4,
             hidden_dim=40),
        _row("ALBERT", "AlbertForMaskedLM", TEXT, _BERT, embedding_size=16),
        _row("DeBERTa-v2", "DebertaV2Model", TEXT, _BERT, relative_attention=True, position_buckets=8,
             pos_att_type=["p2c", "c2p"], norm_rel_ebd="layer_norm", max_position_embeddings=32),
        _row("MPNet", "MPNetModel", TEXT, _BERT),
        _row("ModernBERT", "ModernBertModel", TEXT, _BERT, _LOCAL_THEN_GLOBAL, local_attention=8, cls_token_id=1,
             sep_token_id=2),
        _row("RoFormer", "RoFormerModel", TEXT, _BERT, max_position_embeddings=32),
    ],
    "Decoders": [
        _row("GPT-2", "GPT2LMHeadModel", TEXT, _WORDS, n_embd=32, n_layer=1, n_head=4),
        _row("Llama", "LlamaForCausalLM", TEXT, _LLAMA, dynamo=True),
        _row("Qwen3", "Qwen3ForCausalLM", TEXT, _LLAMA, head_dim=8),
        _row("Gemma2", "Gemma2ForCausalLM", TEXT, _LLAMA, _LOCAL_THEN_GLOBAL, head_dim=8, sliding_window=4,
             query_pre_attn_scalar=8),
        _row("Phi-3", "Phi3ForCausalLM", TEXT, _LLAMA),
        _row("GPT-NeoX", "GPTNeoXForCausalLM", TEXT, _BERT),
        _row("BLOOM", "BloomForCausalLM", TEXT, _WORDS, hidden_size=32, n_layer=1, n_head=4),
        _row("OPT", "OPTForCausalLM", TEXT, _WORDS, _WIDTH, ffn_dim=40, word_embed_proj_dim=16),
        _row("Falcon", "FalconForCausalLM", TEXT, _WORDS, _WIDTH),
        _row("Mixtral", "MixtralForCausalLM", TEXT, _LLAMA, num_local_experts=4, dynamo=True,
             for_onnx={"experts_implementation": "batched_mm"}),
        _row("Mamba", "MambaForCausalLM", TEXT, _WORDS, hidden_size=16, state_size=4, num_hidden_layers=1),
    ],
    "Vision": [
        _row("ViT", "ViTForImageClassification", SQUARE, _PATCHES, num_labels=10),
        _row("ResNet", "ResNetModel", IMAGE, _STAGES),
        _row("ConvNeXt", "ConvNextModel", IMAGE, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], dynamo=True),
        _row("Swin", "SwinModel", SQUARE, image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4),
        _row("DINOv2", "Dinov2Model", IMAGE, _WIDTH, image_size=48, patch_size=16),
        _row("MobileNetV2", "MobileNetV2Model", IMAGE, depth_multiplier=0.1, finegrained_output=False),
        _row("SegFormer", "SegformerForSemanticSegmentation", IMAGE, num_encoder_blocks=2, depths=[1, 1],
             sr_ratios=[4, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2],
             mlp_ratios=[2, 2], decoder_hidden_size=16),
        _row("DepthAnything", "DepthAnythingForDepthEstimation", IMAGE, patch_size=16, reassemble_hidden_size=32,
             neck_hidden_sizes=[8, 16], reassemble_factors=[2, 1], fusion_hidden_size=16, head_hidden_size=8,
             backbone_config={"model_type": "dinov2", **_WIDTH, "num_hidden_layers": 2, "image_size": 48,
                              "patch_size": 16, "out_indices": [1, 2], "reshape_hidden_states": False}),
        _row("CLIP", "CLIPModel", TEXT | SQUARE, _TWO_TOWERS),
    ],
    "Detection": [
        _row("DETR", "DetrForObjectDetection", MASKED_IMAGE, _DETR),
        _row("RT-DETR", "RTDetrForObjectDetection", IMAGE, _SEQ2SEQ, num_queries=6, encoder_hidden_dim=32,
             encoder_in_channels=[16, 24], feat_strides=[16, 32], encode_proj_layers=[1], decoder_in_channels=[32, 32],
             num_feature_levels=2, backbone_config={"model_type": "rt_detr_resnet", "out_indices": [3, 4], **_STAGES}),
        _row("YOLOS", "YolosForObjectDetection", IMAGE, _LAYER, image_size=[48, 80], num_detection_tokens=6),
        _row("OWL-ViT", "OwlViTForObjectDetection", TEXT | SQUARE, _TWO_TOWERS),
    ],
    "Audio": [
        _row("Wav2Vec2", "Wav2Vec2ForCTC", WAVE, _WAV2VEC, dynamo=True),
        _row("HuBERT", "HubertModel", WAVE, _WAV2VEC, feat_extract_norm="layer", do_stable_layer_norm=True),
        _row("WavLM", "WavLMModel", WAVE, _WAV2VEC, num_buckets=16, max_bucket_distance=20),
        _row("AST", "ASTModel", {"input_values": ("batch", 46, 26)}, _LAYER, max_length=46, num_mel_bins=26),
        _row("Whisper", "WhisperForConditionalGeneration", {"input_features": ("batch", 8, 20)} | TARGET, _WORDS,
             _SEQ2SEQ, num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1),
    ],
    "Encoder-decoders": [
        _row("T5", "T5ForConditionalGeneration", TEXT | TARGET, _WORDS, d_model=32, d_kv=8, d_ff=40, num_layers=1,
             num_heads=4, relative_attention_num_buckets=8, feed_forward_proj="gated-gelu", dynamo=True),
        _row("BART", "BartForConditionalGeneration", TEXT | TARGET, _WORDS, _SEQ2SEQ),
        _row("Marian", "MarianMTModel", TEXT | TARGET, _WORDS, _SEQ2SEQ, decoder_start_token_id=0),
        _row("M2M100", "M2M100ForConditionalGeneration", TEXT | TARGET, _WORDS, _SEQ2SEQ),
    ],
}
# fmt: on
ARCHITECTURES = {it.name: it for family in FAMILIES.values() for it in family}

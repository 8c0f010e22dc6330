"""Detection, segmentation, speech and time series models, at published widths but with few layers."""

import torch
import transformers as hf

from bench.survey.export import Recipe


def _image(batch, height, width=None):
    return {"pixel_values": torch.randn(batch, 3, height, width or height)}


def _waveform(batch, samples):
    return {"input_values": torch.randn(batch, samples)}


def _encoder(width, heads, layers=2):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_attention_heads": heads, "num_hidden_layers": layers}


def _resnet(config, *stages):
    sizes = {"depths": [1, 1, 1, 1], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    return config(**sizes, out_indices=list(stages))


def yolos():
    return hf.YolosForObjectDetection(hf.YolosConfig(**_encoder(192, 3), num_labels=91))


def rt_detr():
    backbone = _resnet(hf.RTDetrResNetConfig, 2, 3, 4)
    sizes = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 2}
    return hf.RTDetrForObjectDetection(hf.RTDetrConfig(backbone_config=backbone, num_labels=80, **sizes))


def deformable_detr():
    backbone = _resnet(hf.ResNetConfig, 2, 3, 4)
    config = hf.DeformableDetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2)
    return hf.DeformableDetrForObjectDetection(config)


def owl_vit():
    text = _encoder(512, 8) | {"vocab_size": 4096, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.OwlViTConfig(text_config=text, vision_config=_encoder(768, 12) | {"image_size": 384})
    return hf.OwlViTForObjectDetection(config)


def _image_and_queries(batch, queries):
    ids = torch.randint(3, 4096, (batch * queries, 16))
    return _image(batch, 384) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def segformer():
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(depths=[1, 1, 1, 1], num_labels=150))


def mask2former():
    stages = ["stage1", "stage2", "stage3", "stage4"]
    backbone = hf.SwinConfig(depths=[2, 2, 1, 1], out_features=stages)
    config = hf.Mask2FormerConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=4, num_labels=80)
    return hf.Mask2FormerForUniversalSegmentation(config)


def upernet():
    backbone = hf.ConvNextConfig(
        depths=[1, 1, 1, 1], hidden_sizes=[96, 192, 384, 768], out_indices=[1, 2, 3, 4]
    )
    sizes = {"hidden_size": 128, "use_auxiliary_head": False, "num_labels": 21}
    return hf.UperNetForSemanticSegmentation(hf.UperNetConfig(backbone_config=backbone, **sizes))


def sam():
    vision = _encoder(384, 6) | {"image_size": 512, "global_attn_indexes": [1], "mlp_dim": 1536}
    vision |= {"initializer_range": 0.02}
    return hf.SamModel(hf.SamConfig(vision_config=vision, prompt_encoder_config={"image_size": 512}))


def _image_and_points(prompts, points):
    labels = torch.randint(0, 2, (1, prompts, points))
    return _image(1, 512) | {"input_points": torch.rand(1, prompts, points, 2) * 512, "input_labels": labels}


def hubert():
    return hf.HubertForCTC(hf.HubertConfig(**_encoder(768, 12)))


def conformer():
    config = hf.Wav2Vec2ConformerConfig(**_encoder(256, 4), conv_dim=[128] * 7, vocab_size=32)
    return hf.Wav2Vec2ConformerForCTC(config)


def encodec():
    model = hf.EncodecModel(hf.EncodecConfig(target_bandwidths=[3.0]))
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_(std=0.05)
    return model


def moonshine():
    layers = {"encoder_num_hidden_layers": 2, "decoder_num_hidden_layers": 2}
    return hf.MoonshineForConditionalGeneration(
        hf.MoonshineConfig(**layers, vocab_size=8192, use_cache=False)
    )


def _speech_and_tokens(batch, samples, tokens):
    return _waveform(batch, samples) | {"decoder_input_ids": torch.randint(0, 8192, (batch, tokens))}


def hifi_gan():
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(initializer_range=0.03))


_FORECAST = {"context_length": 512, "prediction_length": 96, "num_input_channels": 7, "patch_length": 16}


def patch_tst():
    return hf.PatchTSTForPrediction(hf.PatchTSTConfig(**_FORECAST, patch_stride=8))


def patch_ts_mixer():
    return hf.PatchTSMixerForPrediction(hf.PatchTSMixerConfig(**_FORECAST, patch_stride=16, d_model=48))


def _series(batch):
    return {"past_values": torch.randn(batch, 512, 7)}


def times_fm():
    sizes = {"hidden_size": 640, "intermediate_size": 640, "num_attention_heads": 8, "num_hidden_layers": 2}
    return hf.TimesFmModel(hf.TimesFmConfig(**sizes))


def _padded_series(batch):
    padding = (torch.arange(512) < torch.randint(0, 256, (batch, 1))).long()
    frequencies = torch.randint(0, 3, (batch, 1))
    return {"past_values": torch.randn(batch, 512), "past_values_padding": padding, "freq": frequencies}


_BOXES, _LOGITS, _FORECASTS = ("logits", "pred_boxes"), ("logits",), ("prediction_outputs",)
_MASKS = "class_queries_logits", "masks_queries_logits"
RECIPES = {
    "yolos": Recipe(yolos, _image, (1, 128, 160), (2, 512, 672), _BOXES, step=16),
    "rt_detr": Recipe(rt_detr, _image, (1, 256), (4, 256), _BOXES),
    "deformable_detr": Recipe(deformable_detr, _image, (1, 128, 160), (2, 384, 512), _BOXES),
    "owl_vit": Recipe(owl_vit, _image_and_queries, (1, 2), (4, 8), _BOXES, dynamo=True),
    "segformer": Recipe(segformer, _image, (1, 128), (2, 512), _LOGITS, dynamo=True, step=32),
    "mask2former": Recipe(mask2former, _image, (1, 224), (3, 224), _MASKS),
    "upernet": Recipe(upernet, _image, (1, 192), (4, 192), _LOGITS, dynamo=True),
    "sam": Recipe(sam, _image_and_points, (1, 1), (8, 3), ("iou_scores", "pred_masks")),
    "hubert": Recipe(hubert, _waveform, (1, 8000), (2, 64000), _LOGITS, dynamo=True),
    "conformer": Recipe(conformer, _waveform, (1, 8000), (2, 160000), _LOGITS),
    "encodec": Recipe(
        encodec, lambda b, n: {"input_values": torch.randn(b, 1, n)}, (1, 6400), (2, 48000), ("audio_values",)
    ),
    "moonshine": Recipe(moonshine, _speech_and_tokens, (1, 16000, 4), (2, 160000, 32), _LOGITS, dynamo=True),
    "hifi_gan": Recipe(hifi_gan, lambda b, n: {"spectrogram": torch.randn(b, n, 80)}, (1, 8), (2, 48)),
    "patch_tst": Recipe(patch_tst, _series, (1,), (32,), _FORECASTS, dynamo=True),
    "patch_ts_mixer": Recipe(patch_ts_mixer, _series, (1,), (64,), _FORECASTS, dynamo=True),
    "times_fm": Recipe(times_fm, _padded_series, (1,), (64,), ("last_hidden_state",)),
}

"""The networks of latent diffusion: a U-Net, the VAE's decoder, and a transformer with joint attention."""

import math

import torch
from torch import nn
from torch.nn import functional

from bench.survey.export import Recipe

TEXT_WIDTH = 768


def timestep_embedding(timestep, width):
    angles = timestep[:, None].float() * torch.exp(-math.log(10000) * torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.cos(), angles.sin()], -1)


def attend(q, k, v, heads):
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def norm_act_conv(inputs, outputs):
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


def upsample(width):
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, time_width=None):
        super().__init__()
        self.first, self.second = norm_act_conv(inputs, outputs), norm_act_conv(outputs, outputs)
        self.time = time_width and nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time=None):
        hidden = self.first(x)
        if self.time:
            hidden = hidden + self.time(time)[:, :, None, None]
        return self.skip(x) + self.second(hidden)


class Attention(nn.Module):
    def __init__(self, width, heads, context_width=None):
        super().__init__()
        self.heads, self.q, self.out = heads, nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(context_width or width, width, bias=False) for _ in "kv")

    def forward(self, x, context=None):
        context = x if context is None else context
        return self.out(attend(self.q(x), self.k(context), self.v(context), self.heads))


class SpatialTransformer(nn.Module):
    """Self-attention over pixels, cross-attention to the text, and a GEGLU."""

    def __init__(self, width):
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.pixels, self.text = Attention(width, 4), Attention(width, 4, TEXT_WIDTH)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image, text):
        batch, channels, height, width = image.shape
        x = self.enter(image).permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        x = x + self.pixels(self.norms[0](x))
        x = x + self.text(self.norms[1](x), text)
        value, gate = self.up(self.norms[2](x)).chunk(2, -1)
        x = x + self.down(value * functional.gelu(gate))
        return image + self.leave(x.reshape(batch, height, width, channels).permute(0, 3, 1, 2))


class UNet(nn.Module):
    """Two levels of Stable Diffusion 1's U-Net, at half its width and so with its head sizes, 40 and 80."""

    def __init__(self, width=160):
        super().__init__()
        self.width, wide, time = width, 2 * width, 4 * width
        self.time = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time))
        self.enter, self.leave = nn.Conv2d(4, width, 3, padding=1), norm_act_conv(width, 4)
        self.down, self.up = nn.Conv2d(width, width, 3, stride=2, padding=1), upsample(wide)
        sizes = (width, width), (width, wide), (wide + width, width)
        self.blocks = nn.ModuleList(Residual(*each, time) for each in sizes)
        self.transformers = nn.ModuleList(SpatialTransformer(outputs) for _, outputs in sizes)

    def forward(self, latents, timestep, text):
        time = self.time(timestep_embedding(timestep, self.width))

        def level(index, x):
            return self.transformers[index](self.blocks[index](x, time), text)

        skip = level(0, self.enter(latents))
        return self.leave(level(2, torch.cat([self.up(level(1, self.down(skip))), skip], 1)))


class VaeDecoder(nn.Module):
    """Its one attention head is as wide as the network."""

    def __init__(self, width=512):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(4, width, 3, padding=1), Residual(width, width))
        self.norm, self.attention = nn.GroupNorm(32, width), Attention(width, 1)
        levels = [(Residual(2 * each, each), upsample(each)) for each in (width // 2, width // 4, width // 8)]
        self.leave = nn.Sequential(*sum(levels, ()), norm_act_conv(width // 8, 3))

    def forward(self, latents):
        x = self.enter(latents)
        x = x + self.attention(self.norm(x).flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return (self.leave(x) / 2 + 0.5).clamp(0, 1)


class Stream(nn.Module):
    """The image's or the text's half of a joint block, with adaptive layer norms and normalized heads."""

    def __init__(self, width):
        super().__init__()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm, self.q_norm, self.k_norm = (
            nn.LayerNorm(width, elementwise_affine=False),
            *map(nn.RMSNorm, (64, 64)),
        )
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def project(self, x, time):
        shift, scale, *rest = self.modulation(time)[:, None].chunk(6, -1)
        q, k, v = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(-1, (3, -1, 64)).unbind(2)
        return (self.q_norm(q), self.k_norm(k), v), rest

    def update(self, x, attended, gate, shift, scale, mlp_gate):
        x = x + gate * self.out(attended)
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + scale) + shift)


class JointTransformer(nn.Module):
    """MMDiT, as in Stable Diffusion 3: image patches and text tokens attend to each other."""

    def __init__(self, width=384):
        super().__init__()
        self.patches, self.text = nn.Conv2d(4, width, 2, stride=2), nn.Linear(TEXT_WIDTH, width)
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(nn.ModuleList([Stream(width), Stream(width)]) for _ in range(2))
        self.leave = nn.Linear(width, 16)

    def forward(self, latents, timestep, text):
        time, patches = self.time(timestep_embedding(timestep, 256)), self.patches(latents)
        x, text = patches.flatten(2).transpose(1, 2), self.text(text)
        for for_image, for_text in self.blocks:
            (ours, our_gates), (theirs, their_gates) = (
                for_image.project(x, time),
                for_text.project(text, time),
            )
            q, k, v = (torch.cat(pair, 1).transpose(1, 2) for pair in zip(ours, theirs, strict=True))
            attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = for_image.update(x, attended[:, : x.shape[1]], *our_gates)
            text = for_text.update(text, attended[:, x.shape[1] :], *their_gates)
        x = self.leave(x).transpose(1, 2).unflatten(2, patches.shape[2:])
        return functional.pixel_shuffle(x, 2)


def _latents(batch, size):
    return {"latents": torch.randn(batch, 4, size, size)}


def _prompted(batch, size):
    timestep = torch.randint(0, 1000, (batch,))
    return _latents(batch, size) | {"timestep": timestep, "text": torch.randn(batch, 77, TEXT_WIDTH)}


RECIPES = {
    "unet": Recipe(UNet, _prompted, (1, 16), (2, 32), step=2),
    "vae_decoder": Recipe(VaeDecoder, _latents, (1, 8), (1, 24)),
    "mmdit": Recipe(JointTransformer, _prompted, (1, 16), (2, 48), dynamo=True, step=2),
}

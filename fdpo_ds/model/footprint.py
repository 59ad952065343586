"""A model's size and cost, from its shapes alone. It works on a meta model, and on one that ZeRO-3 has sharded."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fdpo_ds.data.planning import Cost
from fdpo_ds.model.families import causal_lm, decoder_layers


def whole_ndim(parameter: nn.Parameter) -> int:
    """ZeRO-3 empties a parameter, and keeps its real shape and size in attributes of its own."""
    return len(getattr(parameter, "ds_shape", parameter.shape))


def whole_numel(parameter: nn.Parameter) -> int:
    return getattr(parameter, "ds_numel", None) or parameter.numel()


@dataclass(frozen=True)
class Footprint:
    weights: int
    trainable: int
    decoder_weights: int
    layers: int
    hidden: int
    widest: int
    """The widest activation inside a layer."""
    vocabulary: int
    layer_outputs: int = 0
    """The widths of all of a layer's linear outputs, for one token."""

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        config = causal_lm(model).config.get_text_config()
        layers = decoder_layers(model)
        hidden = causal_lm(model).get_input_embeddings().embedding_dim
        linear = [module for layer in layers[-1:] for name, module in layer.named_modules() if "lora_" not in name]
        widths = [one.out_features if isinstance(one, nn.Linear) else getattr(one, "nf", 0) for one in linear]
        expert_width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 0
        widths.append((getattr(config, "num_experts_per_tok", None) or 0) * (2 * expert_width + 2 * hidden))
        return cls(
            weights=sum(map(whole_numel, model.parameters())),
            trainable=sum(whole_numel(parameter) for parameter in model.parameters() if parameter.requires_grad),
            decoder_weights=sum(whole_numel(parameter) for layer in layers for parameter in layer.parameters()),
            layers=len(layers),
            hidden=hidden,
            widest=max([4 * hidden, *widths]),
            vocabulary=config.vocab_size,
            layer_outputs=sum(widths),
        )

    @property
    def cost(self) -> Cost:
        per_token = self.decoder_weights or self.weights
        # Attention's two matmuls run at about half the speed of a linear layer's.
        return Cost(self.vocabulary * self.hidden / per_token, 4 * self.layers * self.hidden / per_token)

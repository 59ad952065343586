"""A model's size and work, from its shapes alone. Works on a weightless or a sharded model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fdpo_ds.data.planning import Cost
from fdpo_ds.model.families import causal_lm, decoder_layers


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

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        config = causal_lm(model).config.get_text_config()
        layers = decoder_layers(model)
        hidden = causal_lm(model).get_input_embeddings().embedding_dim
        widths = [getattr(module, "out_features", 0) for layer in layers[-1:] for module in layer.modules()]
        return cls(
            weights=sum(map(whole_numel, model.parameters())),
            trainable=sum(whole_numel(parameter) for parameter in model.parameters() if parameter.requires_grad),
            decoder_weights=sum(whole_numel(parameter) for layer in layers for parameter in layer.parameters()),
            layers=len(layers),
            hidden=hidden,
            widest=max([4 * hidden, *widths]),
            vocabulary=config.vocab_size,
        )

    @property
    def cost(self) -> Cost:
        per_token = self.decoder_weights or self.weights
        # Attention's two products run at about half the speed of a linear layer's.
        return Cost(self.vocabulary * self.hidden / per_token, 4 * self.layers * self.hidden / per_token)

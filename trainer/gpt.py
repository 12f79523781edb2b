"""A plain pre-norm GPT."""

from __future__ import annotations

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        batch, length, width = hidden.shape
        qkv = self.qkv(self.attention_norm(hidden)).view(batch, length, 3, self.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        attended: torch.Tensor = self.dropout(self.attention_out(mixed.transpose(1, 2).reshape(batch, length, width)))
        hidden = hidden + attended
        change: torch.Tensor = self.dropout(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(hidden)))))
        return hidden + change


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, dropout: float, vocabulary: int) -> None:
        super().__init__()
        self.config = SimpleNamespace(num_hidden_layers=layers, hidden_size=width)  # as transformers names them
        self._recompute = False
        self.token_embed = nn.Embedding(vocabulary, width)
        self.position_embed = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.token_embed

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def gradient_checkpointing_enable(self, **_: object) -> None:
        self._recompute = True

    def forward(self, tokens: torch.Tensor, position_ids: torch.Tensor | None = None, **_: object) -> torch.Tensor:
        """The logits of each next token. With `position_ids`, each 0 begins a record that sees no other."""
        if position_ids is None:
            places, mask = self.position_embed.weight[: tokens.shape[1]], None
        else:
            records = (position_ids == 0).cumsum(1)
            places, mask = self.position_embed(position_ids), (records[:, :, None] == records[:, None]).tril()[:, None]
        hidden = self.dropout(self.token_embed(tokens) + places)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, mask, use_reentrant=False) if self._recompute else block(hidden, mask)
        logits: torch.Tensor = self.lm_head(self.norm(hidden))
        return logits

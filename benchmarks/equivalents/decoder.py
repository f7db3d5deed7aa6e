"""The prediction network of an RNN transducer: an embedding, two LSTM layers and a projection."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from benchmarks.equivalents.lstm import advance


def dense(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return layer


class Decoder(nn.Module):
    """Float32 arithmetic on the fp16 weights. The state is rounded to fp16 on the way in, and all results are."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        w = {name.removesuffix("_to_fp16"): value.float() for name, value in values.items()}
        self.embedding = nn.Embedding.from_pretrained(w["p_embedding_weight"])
        self.from_input = nn.ModuleList(dense(w[f"{name}_weight_0"], w[f"{name}_bias_0"]) for name in ("add", "add_4"))
        self.from_state = nn.ModuleList(
            dense(w[f"b_weight_hh_l{layer}"], w[f"b_bias_hh_l{layer}"] + w["matmul_bias_0"]) for layer in range(2)
        )
        self.projector = dense(w["p_projector_weight"], w["p_projector_bias"])

    def forward(self, c: Tensor, h: Tensor, token: Tensor) -> tuple[Tensor, ...]:
        token = token.to(torch.int16).long()
        x = self.embedding(torch.where(token < 0, token + self.embedding.num_embeddings, token))[:, 0]
        h, c = h.half().float(), c.half().float()
        hs, cs = [], []
        for layer, (from_input, from_state) in enumerate(zip(self.from_input, self.from_state)):
            x, cell = advance(from_input(x) + from_state(h[layer]), c[layer])
            hs.append(x)
            cs.append(cell)
        return self.projector(x).half(), torch.stack(hs).half(), torch.stack(cs).half()

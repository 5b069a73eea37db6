"""A training script that keeps its packed documents apart with a dense mask. It knows nothing of attnbench.

attnbench run -- python benchmarks/packed.py
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
ROWS, TOKENS, WIDTH, LAYERS = (4, 4096, 768, 12) if on_gpu else (2, 128, 64, 1)
DOCUMENTS_A_ROW = 8  # about


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


torch.manual_seed(0)
embedding, blocks, head = nn.Embedding(256, WIDTH), nn.ModuleList(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, 256)
model = nn.ModuleList([embedding, blocks, head]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_gpu)

for _ in range(100_000):
    ids = torch.randint(256, (ROWS, TOKENS + 1), device=device)
    documents = (torch.rand(ROWS, TOKENS, device=device) < DOCUMENTS_A_ROW / TOKENS).cumsum(1)
    mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        x = embedding(ids[:, :-1])
        for block in blocks:
            x = block(x, mask)
        loss = functional.cross_entropy(head(x).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

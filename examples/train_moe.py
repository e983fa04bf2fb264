"""Trains a small mixture-of-experts language model, in bf16 or under a recipe.

    python examples/train_moe.py run bf16 curves/
    python examples/train_moe.py run nvfp4 curves/
    python examples/train_moe.py plot curves/ curves.svg

It reads bytes of the Python standard library's source. Runs with one seed start from the same
weights and see the same batches, so only their arithmetic differs.
"""

import json
import math
import sysconfig
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import narrowgemm as ng

VOCABULARY, CONTEXT = 256, 64
HEAD_WIDTH, INNER, EXPERTS, CHOICES = 32, 256, 8, 2
PEAK_RATE, BALANCE_WEIGHT = 1e-3, 0.01
HELD_OUT_EVERY = 10  # files

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None)


class Experts(nn.Module):
    """Laid out as transformers' fused experts are, which `convert_for_training` recognises."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(EXPERTS, 2 * INNER, width))
        self.down_proj = nn.Parameter(torch.empty(EXPERTS, width, INNER))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(
            zip(self.gate_up_proj, self.down_proj, strict=True)
        ):
            tokens, choices = torch.where(ids == expert)
            gate, up = F.linear(x[tokens], gate_up).chunk(2, -1)
            rows = F.linear(F.silu(gate) * up, down) * weights[tokens, choices, None]
            total.index_add_(0, tokens, rows.to(x.dtype))
        return total


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.experts_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = Experts(width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The new hidden states, and a loss that is least when the experts share the tokens."""
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        tokens = self.experts_norm(x).flatten(0, 1)
        odds = self.router(tokens).float().softmax(-1)
        weights, ids = odds.topk(CHOICES)
        shares = F.one_hot(ids, EXPERTS).float().mean((0, 1))
        y = self.experts(tokens, ids, weights / weights.sum(-1, keepdim=True))
        return x + y.view_as(x), EXPERTS * (shares * odds.mean(0)).sum()


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.empty(CONTEXT, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each next byte, and the routers' imbalance."""
        with torch.autocast(text.device.type, torch.bfloat16):
            x, imbalances = self.embedding(text[:, :-1]) + self.positions, []
            for block in self.blocks:
                x, imbalance = block(x)
                imbalances.append(imbalance)
            logits = self.lm_head(self.norm(x))
        loss = F.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())
        return loss, torch.stack(imbalances).mean()


def read_text() -> tuple[Tensor, Tensor]:
    """Bytes to train on, and those of other files to measure on."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = files[::HELD_OUT_EVERY]

    def joined(paths: list[Path]) -> Tensor:
        return torch.frombuffer(bytearray().join(map(Path.read_bytes, paths)), dtype=torch.uint8)

    return joined([path for path in files if path not in held_out]), joined(held_out)


def draw_batches(text: Tensor, count: int, size: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (count, size, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


@torch.no_grad()
def held_out_loss(model: LanguageModel, batches: Tensor) -> float:
    return torch.stack([model(batch)[0] for batch in batches]).mean().item()


@app.command()
def run(
    recipe: str,
    folder: Path,
    steps: int = 1000,
    batch: int = 8,
    width: int = 256,
    layers: int = 3,
    held_out_batches: int = 8,
    seed: int = 0,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    """Trains under RECIPE, or "bf16", and writes the curve to FOLDER/RECIPE.json."""
    torch.manual_seed(seed)
    model = LanguageModel(width, layers).to(device)
    if recipe != "bf16":
        print(ng.convert_for_training(model, recipe=recipe, skip="router"))
    folder.mkdir(parents=True, exist_ok=True)
    training_text, held_out_text = read_text()
    batches = draw_batches(training_text, steps, batch, seed).to(device)
    held_out = draw_batches(held_out_text, held_out_batches, 32, seed=0).to(device)

    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (0.1 * steps), (1 + math.cos(math.pi * step / steps)) / 2),
    )
    curve, start = {0: held_out_loss(model, held_out)}, time.perf_counter()
    for step, text in enumerate(batches, 1):
        loss, imbalance = model(text)
        (loss + BALANCE_WEIGHT * imbalance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0 or step == steps:
            curve[step] = held_out_loss(model, held_out)
            seconds = time.perf_counter() - start
            print(f"step {step}: held-out loss {curve[step]:.4f}, {seconds:.0f} s", flush=True)

    result = {
        "recipe": recipe,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "steps": list(curve),
        "held_out_loss": list(curve.values()),
    }
    (folder / f"{recipe}.json").write_text(json.dumps(result))


@app.command()
def plot(folder: Path, picture: Path) -> None:
    """Prints the final losses in FOLDER, and draws its curves. It needs matplotlib."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    runs = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    if "bf16" not in runs:
        raise typer.BadParameter(f"{folder} holds no bf16.json; run bf16 first, to compare with")
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, excesses = figure.subplots(1, 2)
    baseline = torch.tensor(runs["bf16"]["held_out_loss"])
    for recipe, result in runs.items():
        if result["steps"] != runs["bf16"]["steps"]:
            raise typer.BadParameter(f"{recipe} and bf16 ran for different numbers of steps")
        loss = torch.tensor(result["held_out_loss"])
        excess = 100 * (loss / baseline - 1)
        losses.plot(result["steps"], loss, label=recipe, linewidth=1.2)
        excesses.plot(result["steps"], excess, linewidth=1.2)
        print(f"{recipe:12} {loss[0]:.3f} -> {loss[-1]:.3f}  {excess[-1]:+.2f}%")
    losses.set(xlabel="step", ylabel="held-out loss, nats per byte")
    excesses.set(xlabel="step", ylabel="above bf16, %")
    losses.legend(frameon=False, ncols=2)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture)


if __name__ == "__main__":
    app()

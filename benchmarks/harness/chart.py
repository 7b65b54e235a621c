"""The README's chart: at default settings, our speed over the fastest peer's in each subject's worst case."""

import html
import math
import re
from collections.abc import Sequence

import numpy as np

from benchmarks.harness.case import speedup

# A label, the suite, and a pattern for "group: name" of its rows.
SUBJECTS = [
    ("xt.accelerate's step, flax GPT-2 and ViT", "accelerate", ": (gpt2|vit)$"),
    ("xt.accelerate's step, other models", "accelerate", ": (?!gpt2|vit)"),
    ("Training step of our own models", "train_step", "^Training step:"),
    ("Causal attention with gradients", "attention", "^Causal"),
    ("Attention on packed documents, with gradients", "attention", "packed documents"),
    ("Score and mask functions, with gradients", "programmable_attention", "^Programmed"),
    ("Head and loss", "loss", ""),
    ("Clipping and AdamW", "adamw", ": [^,]*$"),
    ("bfloat16 GEMMs of three models", "matmul", ""),
    ("float32 GEMM, by the wall clock", "matmul_float32", ": float32 .* data$"),
    ("Grouped GEMM", "moe", "^Grouped GEMMs"),
    ("int4 GEMM, 1 and 16 rows", "quantized", "few rows.*: [^,]*$"),
    ("Decoding in bfloat16", "decode", ": (llama-1b|smol-135m), bfloat16$"),
]
LEFT, BARS, RIGHT, LINE = 350, 300, 130, 24  # pixels


def _peers(row: dict) -> list[str]:
    """Our own model is none."""
    return [name for name in row["us"] if not name.startswith("our")]


def worst_case(rows: Sequence[dict]) -> tuple[float, str]:
    """The least speed-up and its text. One that is not known gets no bar."""
    if not all(row["correct"] for row in rows):
        return 0, "failed"
    speedups = [speedup(row, *_peers(row)) for row in rows]
    if math.isnan(least := float(np.min(speedups))):
        return 0, "not measured"
    row = rows[speedups.index(least)]
    return least, f"{least:.2f}× {min(_peers(row), key=row['us'].get)}"


def svg(runs: Sequence[dict]) -> str:
    suites, bars = {run["suite"]: run["rows"] for run in runs}, {}
    for label, suite, pattern in SUBJECTS:
        rows = [row for row in suites[suite] if re.search(pattern, f"{row['group']}: {row['name']}")]
        bars[label + f", worst of {len(rows)}" * (len(rows) > 1)] = worst_case(rows)
    unit, height = BARS / max(bars.values())[0], (len(bars) + 2) * LINE
    title = f"Speed over the fastest peer at default settings, on an {runs[0]['card']}"
    marks = [f'<text x="10" y="20" font-weight="bold">{title}</text>']
    for i, (label, (speed, text)) in enumerate(bars.items()):
        y, width = (i + 2) * LINE, round(unit * speed)
        after = max(width, round(unit)) if speed else 0  # clear of the line at 1×
        marks += [
            f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{html.escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y - 13}" width="{width}" height="17" fill="#3b7dd8"/>',
            f'<text x="{LEFT + after + 6}" y="{y}">{html.escape(text)}</text>',
        ]
    marks.append(f'<path d="M{LEFT + round(unit)} 30V{height - 14}" stroke="#222" stroke-dasharray="3"/>')
    size = f'width="{LEFT + BARS + RIGHT}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *marks, "</svg>"]) + "\n"

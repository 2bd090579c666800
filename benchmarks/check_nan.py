"""What --check-nan costs: a transformer's training step with it, as a multiple of one without.

python benchmarks/check_nan.py [cpu|cuda]
"""

import statistics
import sys

import nbdist

SIZES = {"width 64, 128 tokens": (64, 4, 32), "width 512, 1,024 tokens": (512, 8, 128)}
ROUNDS = 5

SETUP = """
import time
clock = time.process_time if device.type == "cpu" else time.perf_counter  # others may use the cores
layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
net = torch.nn.TransformerEncoder(layer, 4).to(device)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
x = torch.randn(batch, length, width, device=device)
mask = torch.nn.Transformer.generate_square_subsequent_mask(length, device=device)
"""
STEPS = """
began = clock()
for _ in range(3):
    optimizer.zero_grad()
    loss = model(x, mask).square().mean()
    loss.backward()
    optimizer.step()
next(model.parameters()).sum().item()
seconds = (clock() - began) / 3
"""


def step_seconds(cluster: nbdist.Cluster, check_nan: bool) -> float:
    cluster.run(STEPS, check_nan=check_nan)
    return float(cluster.pull("seconds")[0])


def main(device: str = "cpu") -> None:
    with nbdist.start(nproc=1, device=device) as cluster:
        for name, size in SIZES.items():
            cluster.run(f"width, batch, length = {size}\n{SETUP}{STEPS}")
            pairs = [[step_seconds(cluster, on) for on in (False, True)] for _ in range(ROUNDS)]
            ratio = statistics.median(checked / plain for plain, checked in pairs)
            plain = statistics.median(each for each, _ in pairs)
            print(f"{name}: {ratio:.1f} times a step of {plain * 1000:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What ranks would tell `show`, for more of them than can be started."""

from nbdist.values.look import Flaw, Inventory, Look, ParameterRow, ShardPlace
from nbdist.values.names import fold_names
from nbdist.values.summary import Summary

PARTS = ("attn.wq", "attn.wk", "attn.wv", "attn.wo", "mlp.w1", "mlp.w2", "mlp.w3", "norm")


def dtensor(mesh, dims, nan_on=()):
    """Of shape (1024, 512). Each dimension of the mesh shards one of `dims`, or none."""
    looks, shape = {}, (1024, 512)
    placements = tuple("Replicate()" if dim is None else f"Shard({dim})" for dim in dims)
    for rank in range(mesh[0] * mesh[1]):
        box = [(0, size) for size in shape]
        for at, count, dim in zip(divmod(rank, mesh[1]), mesh, dims, strict=True):
            if dim is not None:
                step = (box[dim][1] - box[dim][0]) // count
                box[dim] = box[dim][0] + at * step, box[dim][0] + (at + 1) * step
        own = tuple(end - start for start, end in box)
        where = own, f"cuda:{rank % 8}", 4 * own[0] * own[1]
        value = Summary("DTensor", "", shape, "float32", placements, mesh, *where)
        value = value._replace(checksum=hash(tuple(box)), nans=int(rank in nan_on))
        value = value._replace(minimum=-1.0, mean=0.01, maximum=1.0, norm=52.3)
        looks[rank] = Look(value, piece=ShardPlace(("dp", "tp"), tuple(box)))
    return looks


def model(ranks, layers, stages=1, nan_on=()):
    looks, shards = {}, ranks // stages
    for rank in range(ranks):
        own = [f"layers.{i}" for i in range(layers) if i * stages // layers == rank // shards]
        names = fold_names(f"{layer}.{part}.weight" for layer in own for part in PARTS)
        size, placement = 2**25 // shards, f"Shard(0) on (dp={shards})"
        layout = (4096, 4096), "bfloat16", placement, (4096 // shards, 4096), size
        total = size * len(own) * len(PARTS)
        nbytes = {"parameter": total, "gradient": total, "state": 4 * total}
        rows = tuple(ParameterRow(each, *layout) for each in names)
        held = Inventory(rows, 0, tuple(fold_names(own)), nbytes, (f"cuda:{rank % 8}",), True)
        flaws = (Flaw(fold_names([f"{own[0]}.norm.weight.grad"])[0], True, False),)
        value = Summary("Transformer", nbytes=6 * total, checksum=rank, nans=int(rank in nan_on))
        looks[rank] = Look(value, holdings=held, flaws=flaws * (rank in nan_on))
    return looks

"""The environment variables that ranks get, and those that must not reach them."""

from collections.abc import Mapping

from nbdist.errors import OptionError


def torchrun_environment(
    *,
    rank: int = 0,
    world_size: int = 1,
    local_rank: int = 0,
    local_world_size: int = 1,
    node_rank: int = 0,
    nodes: int = 1,
    store: tuple[str, int] = ("", 0),
    run_id: str = "",
) -> dict[str, str]:
    """What torchrun would tell this rank."""
    told = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_world_size,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": store[0],
        "MASTER_PORT": store[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # With this, a user's own init_process_group joins our store instead of opening one.
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in told.items()}


TORCHRUN_VARIABLES = frozenset(torchrun_environment())
SOCKET_NAMES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
NATIVE = "NBDIST_NATIVE"

# These describe the kernel, or a launcher that started it.
_NOT_INHERITED = TORCHRUN_VARIABLES | {"MPLBACKEND", "NODE_RANK"}
_NOT_INHERITED_PREFIXES = (
    "IPP_",
    "JPY_",
    "MPI_LOCAL",
    "MV2_COMM_WORLD_",
    "OMPI_COMM_WORLD_",
    "PET_",
    "PMI_",
    "PMIX_",
    "TORCHELASTIC_",
)


def inheritable(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment without what would mislead a rank."""
    kept = {
        name: value
        for name, value in environ.items()
        if name not in _NOT_INHERITED and not name.startswith(_NOT_INHERITED_PREFIXES)
    }
    # torchrun's default, by which an NCCL error ends the rank. It passes on any other value.
    if "TORCHELASTIC_RUN_ID" in environ and kept.get(_ERROR_HANDLING) == "1":
        del kept[_ERROR_HANDLING]
    return kept


def native_mode(environ: Mapping[str, str]) -> str:
    """Whether ranks may touch torch's C++ memory: auto, off or self-test."""
    mode = environ.get(NATIVE, "").strip().lower() or "auto"
    if mode not in ("auto", "off", "self-test"):
        raise OptionError(
            f"{NATIVE} is {environ[NATIVE]!r}, but it takes auto, off or self-test.\n"
            f"To keep nbdist out of torch's C++ memory, use --env {NATIVE}=off."
        )
    return mode

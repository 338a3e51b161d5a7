"""The labels by which GKE finds a slice's nodes."""

from tpuinput import SpecError, Topology
from tpuinput._console import tell
from tpuinput._launch.gke.options import JobSetOptions, pairs
from tpuinput._spec.checks import quoted
from tpuinput._spec.grids import chip_grids
from tpuinput._spec.topology import parse_tpu

SPOT = "cloud.google.com/gke-spot"
_ACCELERATOR = "cloud.google.com/gke-tpu-accelerator"
_TOPOLOGY = "cloud.google.com/gke-tpu-topology"
_RESERVATION = "cloud.google.com/reservation-name"
_PLACEMENT = "cloud.google.com/placement-policy-name"
_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}


def node_selector(tpu: str, num_hosts: int, options: JobSetOptions) -> dict[str, str]:
    kind, grids = parse_tpu(tpu)[0].name, chip_grids(tpu)
    if kind not in _ACCELERATORS:
        raise SpecError(
            f"--jobset is for {quoted(_ACCELERATORS)}. Launch {tpu} on a TPU VM, with --tpu_name."
        )
    if options.topology and options.topology not in grids:
        raise SpecError(
            f'{tpu} has no topology "{options.topology}". Give --topology={grids[0]}, or the --tpu '
            "of that many chips."
        )
    selector = {_ACCELERATOR: _ACCELERATORS[kind], _TOPOLOGY: options.topology or grids[0]}
    more = pairs(options.node_selector)
    if taken := sorted(selector.keys() & more.keys()):
        raise SpecError(f"--tpu and --topology set {taken[0]}. Leave it out of --node_selector.")
    if options.spot:
        selector[SPOT] = "true"
    if options.reservation:
        selector[_RESERVATION] = options.reservation
    if kind == "tpu7x" and num_hosts > 1 and _PLACEMENT not in more:
        tell(
            f"warning: GKE makes nodes for {tpu} only from a workload policy. If the node pool "
            f"does not exist yet, add --node_selector={_PLACEMENT}=POLICY."
        )
    return selector | more


def chips_per_host(tpu: str, num_hosts: int) -> int:
    """Returns what a pod asks for, which must be all of its node's chips."""
    chips, usual = parse_tpu(tpu)[1], Topology.from_name(tpu).num_hosts
    if num_hosts != usual and chips != 4 * num_hosts:
        raise SpecError(f"GKE has no {tpu} of {num_hosts} hosts. Take num_hosts out of the config.")
    return chips // num_hosts

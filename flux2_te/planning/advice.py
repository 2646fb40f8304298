"""What `inspect` says would make a plan faster."""

from flux2_te.planning.hardware import Machine
from flux2_te.planning.plan import Plan


def int8_advice(plan: Plan, in_int8: Plan, machine: Machine) -> str | None:
    """Says what INT8 would gain over `plan`, where that is much."""
    gain = None
    if plan.device == "cpu":
        gain = "be about twice as fast as fp32" if plan.precision == "fp32" else "halve the weights"
    elif machine.gpu and machine.gpu.amd_architecture:
        gain = None  # nothing is known of its speed there
    elif plan.streamed_layers and not in_int8.streamed_layers:
        gain = "keep every layer on the GPU"
    elif plan.streamed_layers and not plan.packed and plan.precision != "fp8":
        gain = "halve the bytes that are streamed"
    elif machine.gpu and "GeForce" in machine.gpu.name and in_int8.backend == "triton":
        gain = "use this card's INT8 units, which are rated faster (`flux2-te bench` times them)"
    return gain and f"--precision int8 would {gain}, at nearly bf16's accuracy"


def ways_to_be_faster(plan: Plan, machine: Machine) -> list[str]:
    gpu = machine.gpu if plan.device.startswith("cuda") else None
    ways = [machine.unseen_gpu, plan.fallback if gpu else None]
    if plan.precision == "fp8" and plan.backend != "triton":
        ways.append("FP8 is emulated here, so leave out --precision fp8")
    if plan.streamed_layers and plan.device != "cpu":
        smaller = ", or a quantised file," if gpu and not plan.packed else ""
        ways.append(f"more free GPU memory{smaller} would keep more layers on the GPU")
    if gpu and plan.pinned_layers < plan.streamed_layers:
        ways.append("more main memory would save reading layers from their files for each batch")
    return list(filter(None, ways))

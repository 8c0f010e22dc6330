"""The CPU provider: it calls each primitive's numpy reference implementation, in the order of the plan."""

from gpurt.backends.cpu.provider import CpuFactory


def create_ep_factories() -> list[CpuFactory]:
    return [CpuFactory()]

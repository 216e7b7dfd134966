"""Where memory goes when one process has cores on several NUMA nodes."""

import ctypes
import logging
import os
import platform
from collections.abc import Collection

log = logging.getLogger(__name__)

_SYSTEM_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}  # get_mempolicy, set_mempolicy
_DEFAULT, _INTERLEAVE = 0, 3
_MOST_NODES = 1024


def interleave_memory(nodes: Collection[int]) -> None:
    """For this thread and those that it starts, unless `numactl` has chosen already.

    Else the weights lie on whichever node read them first, and only its memory's bandwidth counts.
    """
    if len(nodes) < 2 or not (numbers := _SYSTEM_CALLS.get(platform.machine())):
        return
    get_policy, set_policy = numbers
    call, word = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long
    policy, mask = ctypes.c_int(), sum(1 << n for n in nodes).to_bytes(_MOST_NODES // 8, "little")
    if call(get_policy, ctypes.byref(policy), None, word(0), None, word(0)) or (
        policy.value == _DEFAULT and call(set_policy, word(_INTERLEAVE), mask, word(_MOST_NODES))
    ):
        log.warning(
            "Cannot spread the weights over the NUMA nodes (%s). A container needs CAP_SYS_NICE "
            "for that; or run a replica on each node",
            os.strerror(ctypes.get_errno()),
        )
